"""Writing CSV files that a spreadsheet opens without running anything in them."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠].", re.DOTALL)


def write_csv(
    target: Path | str | TextIO, header: Sequence[Any], rows: Iterable[Sequence[Any]]
) -> None:
    """Write a table. Text that would be taken for a formula gets a leading apostrophe."""
    if isinstance(target, Path | str):
        with Path(target).open("w", encoding="utf-8", newline="") as stream:
            write_csv(stream, header, rows)
        return
    writer = csv.writer(target)
    writer.writerow(map(_inert, header))
    writer.writerows(map(_inert, row) for row in rows)


def _inert(cell: Any) -> Any:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell

"""Writing CSV files that a spreadsheet opens without running anything in them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

_BLOCK_CELLS = 2**18
_LINE_END = csv.excel.lineterminator
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠].", re.DOTALL)


def write_csv(stream: TextIO, header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    """Write a table. Text that would be taken for a formula gets a leading apostrophe."""
    csv.writer(stream).writerows(map(_inert, row) for row in (header, *rows))


def write_predictions(stream: TextIO, classes: Sequence[Any], shares: NDArray[np.float32]) -> None:
    """For each row of probabilities (rows, classes), its likeliest class and then the row."""
    import pyarrow as pa
    import pyarrow.compute as pc

    write_csv(stream, ["prediction", *(f"p_{label}" for label in classes)], [])
    labels, step = pa.array([_as_cell(label) for label in classes]), _BLOCK_CELLS // len(classes)
    for start in range(0, len(shares), step):
        block = shares[start : start + step]
        numbers = [pa.array(column).cast(pa.string()) for column in block.T.astype(float).round(7)]
        lines = pc.binary_join_element_wise(labels.take(block.argmax(axis=1)), *numbers, ",")
        stream.write(_LINE_END.join(lines.to_pylist()) + _LINE_END)


def _as_cell(value: Any) -> str:
    write_csv(stream := io.StringIO(newline=""), [value], [])
    return stream.getvalue().removesuffix(_LINE_END)


def _inert(cell: Any) -> Any:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell

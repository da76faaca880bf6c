"""Where a table starts in a file, and whether its first row names the columns."""

import itertools
import re
from collections.abc import Collection, Iterable

from fedens.data.tabular.columns import MISSING, PLACEHOLDERS, key_of
from fedens.data.wording import listed
from fedens.errors import InputError

_LONGEST_CHANCE_COUNT = 5
_NUMBER = re.compile(r"[-+−($€£¥\s]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[)%$€£¥\s]*")


def find_header(
    sample: list[list[str]], where: str, stated: bool | None, expected: Collection[str]
) -> tuple[int, bool]:
    """How many of the rows in `sample` are titles, and whether the next one is a header."""
    rows = [[cell.strip() for cell in row] for row in sample]
    filled = [sum(map(bool, row)) for row in rows]
    keys = {key_of(name) for name in expected if not _NUMBER.fullmatch(name)}
    start = next(k for k, count in enumerate(filled) if count > max(filled) / 2)
    has_header = stated
    if has_header is None:
        has_header = _is_header(rows[start], rows[start + 1 :], keys, where)
    if has_header:
        return start, True
    # Without a header below them, sparse rows may well be data.
    titles = itertools.takewhile(lambda k: _is_title(rows[k], len(rows[start])), range(start))
    return len(list(titles)), False


def _is_title(row: list[str], width: int) -> bool:
    cells = [cell for cell in row if cell]
    return not any(map(_NUMBER.fullmatch, cells)) and (len(cells) == 1 or len(row) != width)


def _is_header(row: list[str], below: list[list[str]], keys: set[str], where: str) -> bool:
    columns = itertools.zip_longest(*below, fillvalue="")
    pairs = [pair for pair in itertools.zip_longest(row, columns) if _is_value(pair[0])]
    if any(key_of(cell) in keys and cell not in (column or ()) for cell, column in pairs):
        return True
    numbers = [cell for cell, _ in pairs if _NUMBER.fullmatch(cell)]
    # pandas heads columns that have no names 0, 1, 2, ..., which a short row of data may also do.
    counts_off = len(numbers) > 2 and numbers == [str(k) for k in range(len(numbers))]
    if counts_off and len(numbers) > _LONGEST_CHANCE_COUNT:
        return True
    text_above_numbers = any(
        not _NUMBER.fullmatch(cell) and _is_mostly_numbers(column or ()) for cell, column in pairs
    )
    if counts_off or (numbers and text_above_numbers):
        raise InputError(
            f"The first row of {where}, {listed(row, 6)}, may be a header or data. Set "
            "data.header to true or false."
        )
    if numbers or text_above_numbers:
        return not numbers
    return not any(cell in (column or ()) for cell, column in pairs)


def _is_mostly_numbers(column: Iterable[str]) -> bool:
    values = list(filter(_is_value, column))
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in values) > len(values) / 2


def _is_value(cell: str | None) -> bool:
    return cell is not None and cell.lower() not in MISSING and cell.lower() not in PLACEHOLDERS

"""Text files and workbooks as numbered lines of cells."""

import csv
import gzip
import io
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from fedens.data.limits import MAX_TEXT_BYTES, MAX_WORKBOOK_BYTES, require_size
from fedens.data.readers.files import unpacked_size
from fedens.data.wording import listed
from fedens.errors import InputError, unknown

Line = tuple[int, list[str]]  # its number in the file, and its cells

SAMPLE_LINES = 200
# A comma comes last because it also occurs in numbers, as in "1,5;2,5".
_SEPARATORS = "\t;|,"


def workbook_lines(path: Path, title: str | None) -> Iterator[Line]:
    """The rows of the sheet `title`, or else of the only visible sheet that holds anything."""
    import openpyxl

    require_size(f"{path.name}, unpacked,", unpacked_size(path), MAX_WORKBOOK_BYTES)
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        for sheet in sheets.values():
            sheet.reset_dimensions()  # which some programs record wrongly
        if title is not None and title not in sheets:
            raise unknown("sheet", title, sheets)
        visible = (sheet for sheet in sheets.values() if sheet.sheet_state == "visible")
        titles = [title] if title else [s.title for s in visible if any(map(any, s.values))]
        if len(titles) > 1:
            raise InputError(
                f"{path.name} has the sheets {listed(titles)}. Name one in data.sheet."
            )
        for number, row in enumerate(sheets[titles[0]].values if titles else (), start=1):
            yield number, ["" if cell is None else str(cell) for cell in row]


def find_separator(path: Path, encoding: str | None) -> str:
    """The separator that cuts the most lines into the same number of cells, else a space."""
    sample = list(itertools.islice(_text(path, encoding), SAMPLE_LINES))

    def agreement(separator: str) -> float:
        try:
            rows = csv.reader(sample, delimiter=separator, skipinitialspace=True)
            widths = Counter(len(row) for row in rows if "".join(row).strip())
        except csv.Error:
            return 0
        return max((n / widths.total() for width, n in widths.items() if width > 1), default=0)

    best = max(_SEPARATORS, key=agreement)
    return best if agreement(best) > 0 else " "


def text_lines(path: Path, encoding: str | None, separator: str) -> Iterator[Line]:
    text = map(str.strip, _text(path, encoding)) if separator == " " else _text(path, encoding)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for row in reader:
            yield start, row
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path.name}, line {start} has a quotation mark out of place ({error}). Put the "
            "whole cell in quotation marks, and double those inside it."
        ) from None


def _text(path: Path, encoding: str | None) -> Iterator[str]:
    require_size(path.name, path.stat().st_size, MAX_TEXT_BYTES)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            encoding = encoding or json.detect_encoding(raw.peek(4))
            file = io.TextIOWrapper(raw, encoding)
            first, size = file.readline(MAX_TEXT_BYTES + 1).removeprefix("\ufeff"), 0
            if "\0" in first:
                raise UnicodeError
            for line in itertools.chain([first], file):
                if (size := size + len(line)) > MAX_TEXT_BYTES:
                    require_size(f"{path.name}, unpacked,", size, MAX_TEXT_BYTES)
                yield line
    except UnicodeError:
        raise InputError(
            f"{path.name} is not text in the encoding {encoding}. Save it as UTF-8, or set "
            'data.encoding, for example to "cp1252".'
        ) from None

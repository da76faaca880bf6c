"""Text files and workbooks as numbered lines of cells."""

import csv
import gzip
import io
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedens.data.limits import MAX_TEXT_BYTES, MAX_WORKBOOK_BYTES, require_size
from fedens.data.readers.files import unpacked_size
from fedens.data.wording import listed
from fedens.errors import InputError, unknown

Line = tuple[int, list[str]]  # its number in the file, and its cells

SAMPLE_LINES = 200
# A comma comes last because it also occurs in numbers, as in "1,5;2,5".
_SEPARATORS = "\t;|,"
_PIECE_CHARACTERS = 2**17
_BLOCK_BYTES = 2**24  # Arrow's default would cut a wide table into very short pieces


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


@dataclass(frozen=True)
class Text:
    """A text file of cells."""

    where: str
    content: bytes  # in UTF-8, with \n for every line ending
    separator: str

    @classmethod
    def read(cls, path: Path, encoding: str | None) -> Self:
        content = _as_utf8(path, encoding)
        sample = [line.decode() for line in itertools.islice(io.BytesIO(content), SAMPLE_LINES)]
        return cls(path.name, content, _find_separator(sample))

    def lines(self) -> Iterator[Line]:
        text = map(bytes.decode, io.BytesIO(self.content))
        text = map(str.strip, text) if self.separator == " " else text
        reader = csv.reader(text, delimiter=self.separator, skipinitialspace=True, strict=True)
        start = 1
        try:
            for row in reader:
                yield start, row
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.where}, line {start} has a quotation mark out of place ({error}). Put the "
                "whole cell in quotation marks, and double those inside it."
            ) from None

    def columns(self, first_line: int, width: int) -> list[pa.ChunkedArray] | None:
        """The rest of the file at once, if each line is empty or a row of `width` cells.

        Arrow's parser is several times faster than `lines`. But it counts no lines, forgives a
        stray quotation mark, and knows neither runs of spaces nor a space before a quotation mark.
        """
        start = sum(map(len, itertools.islice(io.BytesIO(self.content), first_line - 1)))
        body = pa.py_buffer(self.content)[start:]
        if self.separator == " " or (b'"' in self.content and not self._is_plainly_quoted(body)):
            return None
        names = list(map(str, range(width)))
        try:
            table = pa.csv.read_csv(
                body,
                pa.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
                pa.csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:  # a row of another length
            return None
        return list(table.columns)

    def _is_plainly_quoted(self, body: pa.Buffer) -> bool:
        end = f"{self.separator}\n"
        cell = f'(?:"(?:[^"\n]|"")*"| *(?:[^" {end}][^{end}]*)?)'
        whole = pa.array([memoryview(body)], pa.binary())
        return bool(pc.match_substring_regex(whole, f"^(?:{cell}[{end}])*{cell}$")[0].as_py())


def _find_separator(sample: list[str]) -> str:
    """The separator that cuts the most lines into the same number of cells, else a space."""

    def agreement(separator: str) -> float:
        try:
            rows = csv.reader(sample, delimiter=separator, skipinitialspace=True)
            widths = Counter(len(row) for row in rows if "".join(row).strip())
        except csv.Error:
            return 0
        return max((n / widths.total() for width, n in widths.items() if width > 1), default=0)

    text = "".join(sample)
    scores = {" ": 0.0} | {mark: agreement(mark) for mark in _SEPARATORS if mark in text}
    return max(scores, key=scores.__getitem__)


def _as_utf8(path: Path, encoding: str | None) -> bytes:
    require_size(path.name, path.stat().st_size, MAX_TEXT_BYTES)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    content = io.BytesIO()
    try:
        with opener(path, "rb") as raw:
            encoding = encoding or json.detect_encoding(raw.peek(4))
            file = io.TextIOWrapper(raw, encoding)
            piece = file.readline(_PIECE_CHARACTERS).removeprefix("\ufeff")
            if "\0" in piece:
                raise UnicodeError
            while piece:
                content.write(piece.encode())
                require_size(f"{path.name}, unpacked,", content.tell(), MAX_TEXT_BYTES)
                piece = file.read(_PIECE_CHARACTERS)
    except UnicodeError:
        raise InputError(
            f"{path.name} is not text in the encoding {encoding}. Save it as UTF-8, or set "
            'data.encoding, for example to "cp1252".'
        ) from None
    return content.getvalue()

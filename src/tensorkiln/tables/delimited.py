"""CSV as input, as spreadsheets and programs write it. Every cell is text until an input needs it as numbers."""

from __future__ import annotations

import csv
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from tensorkiln.errors import InputError
from tensorkiln.tables.numerals import is_list, is_numeric
from tensorkiln.tables.records import Record, open_text

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 50
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True)
class Heading:
    """`line` is where it ends. `evenness` is the share of the first rows that have as many cells."""

    delimiter: str
    cells: Sequence[str]
    line: int
    titles: int
    evenness: float

    @property
    def names(self) -> list[str]:
        return [cell.strip() or unnamed(at) for at, cell in enumerate(self.cells)]

    @property
    def is_data(self) -> bool:
        """pandas names columns that have no names 0, 1, 2 and so on."""
        numeric = [name for name in self.names if is_numeric(name)]
        is_numbering = numeric == list(map(str, range(len(numeric))))
        return any(map(is_list, numeric)) or (len(numeric) > len(self.cells) / 2 and not is_numbering)


def unnamed(position: int) -> str:
    return f"Unnamed: {position}"


def _trimmed(row: Sequence[str]) -> Sequence[str]:
    return row[: next((at for at in range(len(row), 0, -1) if row[at - 1].strip()), 0)]


def _reader(file: IO[str], delimiter: str, **options: Any) -> Any:
    csv.field_size_limit(_LONGEST_CELL)
    file.seek(0)
    return csv.reader(file, delimiter=delimiter, **options)


def _heading_by(file: IO[str], delimiter: str) -> Heading | None:
    """The first row that is as wide as most. Narrower ones above it are titles."""
    reader = _reader(file, delimiter, skipinitialspace=True)
    rows = list(itertools.islice(((reader.line_num, row) for row in reader if _trimmed(row)), _SAMPLE_ROWS))
    if not rows:
        return None
    width = max(statistics.multimode(len(_trimmed(row)) for _, row in rows))
    titles, (line, heading) = next(item for item in enumerate(rows) if len(_trimmed(item[1][1])) >= width)
    evenness = statistics.mean(len(row) == len(heading) for _, row in rows)
    return Heading(delimiter, _trimmed(heading), line, titles, evenness)


def find_heading(file: IO[str], path: str) -> Heading:
    delimiters = "\t" if path.lower().endswith(".tsv") else _DELIMITERS
    found = [heading for delimiter in delimiters if (heading := _heading_by(file, delimiter))]
    if len(found) < len(delimiters):
        raise InputError("it is empty")
    # Below a heading of one cell, commas may be those of a list or of a decimal.
    likely = [heading for heading in found if not (heading.titles and heading.is_data)] or found
    best = max(likely, key=lambda heading: (len(heading.cells) > 1, heading.evenness, len(heading.cells)))
    if best.is_data:
        raise InputError(f"line {best.line} holds numbers, where a heading that names every column is expected")
    return best


def read_records(path: str) -> Iterator[Record]:
    with open_text(path) as file:
        yield from records_below(file, find_heading(file, path))


def records_below(file: IO[str], heading: Heading) -> Iterator[Record]:
    """A quote that is never closed would take all later rows with it, so it is an error of the whole file."""
    file.seek(0)
    is_spaced = f"{heading.delimiter} " in next(itertools.islice(file, heading.line - 1, None))
    reader, names = _reader(file, heading.delimiter, skipinitialspace=is_spaced, strict=True), heading.names
    for _ in range(heading.line):
        next(file)
    line = heading.line + 1
    try:
        for row in reader:
            if _trimmed(row) or row == [""] * len(names) == [""]:
                fits = len(_trimmed(row)) <= len(names) <= len(row)
                misfit = f"line {line} has {len(row)} cells, where the heading has {len(names)}"
                yield dict(zip(names, row, strict=False)) if fits else misfit
            line = heading.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"the row at line {line} is not CSV, as its quotes do not pair up: {error}") from None

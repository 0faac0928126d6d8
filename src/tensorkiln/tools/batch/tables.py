"""Tables of any kind as input: what they hold, and their rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from tensorkiln.errors import Error, InputError
from tensorkiln.tables.delimited import read_records as read_delimited
from tensorkiln.tables.json_lines import read_records as read_json_lines
from tensorkiln.tools.batch import delimited, json_lines, lines, parquet
from tensorkiln.tools.batch.listing import InputFile, Span, row_kind, share_out, stamp
from tensorkiln.tools.batch.records import RecordCursor
from tensorkiln.tools.batch.shards import READ_ERRORS, Contents, Cursor, Rows

_KINDS: dict[str | None, tuple[Callable[[str], Contents], Callable[[str], Cursor]]] = {
    "parquet": (parquet.scan, parquet.ParquetCursor),
    "csv": (delimited.scan, partial(RecordCursor, read_delimited)),
    "json": (json_lines.scan, partial(RecordCursor, read_json_lines)),
    "lines": (lines.scan, partial(RecordCursor, lines.read_records)),
}
_ROWS_AT_A_TIME = 256


def scan_tables(files: Sequence[InputFile]) -> tuple[list[InputFile], list[tuple[InputFile, pa.Schema]]]:
    """Counts their rows, and gives the columns of those that open. Any other stays a single item, which will fail."""
    counted, schemas, reasons = [], [], []
    for file in files:
        try:
            contents = _KINDS[row_kind(file.name)][0](file.path)
        except READ_ERRORS as error:
            counted.append(file)
            reasons.append(f"cannot read {file.path}: {error}")
            continue
        counted.append(replace(file, rows=contents.rows, has_decimal_commas=contents.has_decimal_commas))
        schemas.append((counted[-1], contents.schema))
    if not schemas:
        raise InputError(reasons[0])
    return counted, schemas


class TableReader:
    """For one thread."""

    def __init__(self, fed: Collection[str], kept: Sequence[pa.Field]) -> None:
        self._fed, self._kept = fed, kept
        self._open: tuple[InputFile, Cursor] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return TableReader, (self._fed, self._kept)

    def read(self, span: Span) -> list[Rows]:
        file, (scan, open_cursor) = span.file, _KINDS[row_kind(span.file.name)]
        if file.rows is None:
            try:
                scan(file.path)
            except READ_ERRORS as error:
                return [Rows.failed([None], self._kept, f"cannot read {file.name}: {error}")]
        else:
            if not self._open or self._open[0] != file:
                self._open = file, open_cursor(file.path)
            pieces = list(self._open[1].read(span, self._fed, self._kept))
            if stamp(file.path) == file.stamp:
                return pieces
        raise Error(f"{file.path} changed while it was being read")


def read_column(file: InputFile, field: pa.Field) -> Iterator[pa.Array]:
    reader = TableReader((), [field])
    for [span] in share_out([file], np.ones(file.items, bool), _ROWS_AT_A_TIME):
        yield from (rows.kept[0] for rows in reader.read(span))

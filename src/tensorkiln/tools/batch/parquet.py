"""Parquet as input, with what pandas and Ray keep in its metadata."""

from __future__ import annotations

import bisect
import itertools
import json
import os
import pickletools
import re
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from tensorkiln.errors import InputError
from tensorkiln.tables.records import check_regular
from tensorkiln.tools.batch import shards
from tensorkiln.tools.batch.listing import Span
from tensorkiln.tools.batch.shards import Contents, Rows

_PIECE_BYTES, _MOST_PIECE_ROWS = 4 << 20, 4096
_UNNAMED_INDEX = "__index_level_0__"  # as pandas stores an index that is no range
_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_VARIABLE_TENSOR = "arrow.variable_shape_tensor"


def open_parquet(path: str) -> pq.ParquetFile:
    check_regular(path)
    return pq.ParquetFile(pa.OSFile(os.fsencode(path)), buffer_size=1 << 20, pre_buffer=False)


def scan(path: str) -> Contents:
    table = open_parquet(path)
    fields = [pa.field(field.name, _with_shapes(field, pa.nulls(0, field.type)).type) for field in table.schema_arrow]
    for name, labels in _range_index(table).items():
        says_nothing = name == _UNNAMED_INDEX and labels == range(len(labels))
        role = shards.ROW_NUMBERS if says_nothing else shards.INDEX
        fields.append(pa.field(name, pa.int64(), metadata={shards.ROLE: role}))
    return Contents(table.metadata.num_rows, pa.schema(fields))


def _range_index(table: pq.ParquetFile) -> dict[str, range]:
    """pandas stores evenly spaced labels as no column, but as three numbers. Other tools leave those stale."""
    schema = table.schema_arrow
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"kind": "range", "name": name, "start": int(start), "stop": int(stop), "step": int(step)}] if step:
            if len(labels := range(start, stop, step)) == table.metadata.num_rows:
                names = [_UNNAMED_INDEX] if name is None else [str(name), _UNNAMED_INDEX]
                return next(({free: labels} for free in names if free not in schema.names), {})
    return {}


def _with_shapes(field: pa.Field, values: pa.Array) -> pa.Array:
    """Tensors whose form is only in the column's metadata become structs that carry it."""
    metadata = field.metadata or {}
    kind = getattr(field.type, "extension_name", metadata.get(b"ARROW:extension:name", b"").decode())
    stored, storage = metadata.get(b"ARROW:extension:metadata", b""), getattr(values, "storage", values)
    if kind in _RAY_TENSORS:
        members, name, numbers = {"data": storage}, "shape", getattr(field.type, "shape", None) or _ray_shape(stored)
    elif kind == _VARIABLE_TENSOR and (found := re.search(r"permutation\W+([\d, ]+)]", f"{field.type} {stored!r}")):
        members = dict(zip(("data", "shape"), storage.flatten(), strict=True))
        name, numbers = "permutation", json.loads(f"[{found[1]}]")
    else:
        return values
    members[name] = pa.array([numbers] * len(values), pa.list_(pa.int64()))
    return pa.StructArray.from_arrays(list(members.values()), list(members), mask=storage.is_null())


def _ray_shape(stored: bytes) -> list[int]:
    """Ray 2.49 to 2.54 wrote a pickle, whose numbers are read without running it."""
    if stored.startswith(b"\x80"):
        return [int(number or 0) for code, number, _ in pickletools.genops(stored) if code.name.startswith("BININT")]
    return list(json.loads(stored or b"[]"))


class ParquetCursor:
    """Holds a part of one row group at a time."""

    def __init__(self, path: str) -> None:
        self._table = open_parquet(path)
        self._index = _range_index(self._table)
        groups = map(self._table.metadata.row_group, range(self._table.num_row_groups))
        self._starts = [0, *itertools.accumulate(group.num_rows for group in groups)]
        self._group: int | None = None
        self._pieces: Iterator[pa.RecordBatch] = iter(())
        self._piece, self._piece_start = pa.record_batch([]), 0
        self._failure: str | None = None

    def read(self, span: Span, fed: Collection[str], kept: Sequence[pa.Field]) -> Iterator[Rows]:
        row = span.start
        while row < span.stop:
            group = bisect.bisect_right(self._starts, row) - 1
            if group != self._group or row < self._piece_start:
                self._pieces = self._read_group(group, fed, [field.name for field in kept])
                self._group, self._failure = group, None
                self._piece, self._piece_start = pa.record_batch([]), self._starts[group]
            self._advance(row)
            end = self._starts[group + 1] if self._failure else self._piece_start + len(self._piece)
            numbers = range(row, min(end, span.stop))
            yield Rows.failed(numbers, kept, self._failure) if self._failure else self._rows(numbers, fed, kept)
            row = numbers.stop

    def _rows(self, numbers: range, fed: Collection[str], kept: Sequence[pa.Field]) -> Rows:
        rows = self._piece.slice(numbers.start - self._piece_start, len(numbers))
        columns = {field.name: _with_shapes(field, rows[field.name]) for field in rows.schema}
        for name, labels in self._index.items():
            columns[name] = pa.array(labels[numbers.start : numbers.stop], pa.int64())
        copies = [shards.converted(columns.get(field.name, pa.nulls(len(numbers))), field.type) for field in kept]
        return Rows(numbers, copies, {name: columns[name] for name in fed}, [None] * len(numbers))

    def _advance(self, row: int) -> None:
        try:
            while not self._failure and row >= self._piece_start + len(self._piece):
                self._piece_start += len(self._piece)
                self._piece = next(self._pieces)
        except shards.READ_ERRORS as error:
            self._failure = f"cannot read the row: {error}"

    def _read_group(self, group: int, fed: Collection[str], kept: Collection[str]) -> Iterator[pa.RecordBatch]:
        present = self._table.schema_arrow.names
        if missing := [name for name in fed if name not in present and name not in self._index]:
            raise InputError(f"its file has no column {missing[0]!r}")
        described = self._table.metadata.row_group(group)
        size = min(1 + _PIECE_BYTES * described.num_rows // (1 + described.total_byte_size), _MOST_PIECE_ROWS)
        names = [name for name in present if name in fed or name in kept]
        yield from self._table.iter_batches(size, [group], names, use_threads=False)
        raise InputError("its row group is shorter than the file says")

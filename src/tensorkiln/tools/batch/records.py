"""Tables that are text, and are read one record at a time."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from tensorkiln.tables.records import Record, storable
from tensorkiln.tools.batch.listing import Span
from tensorkiln.tools.batch.shards import Rows, converted


class RecordCursor:
    def __init__(self, read_records: Callable[[str], Iterator[Record]], path: str) -> None:
        self._read_records, self._path = read_records, path
        self._records, self._next = read_records(path), 0

    def read(self, span: Span, fed: Collection[str], kept: Sequence[pa.Field]) -> Iterator[Rows]:
        if span.start < self._next:
            self._records, self._next = self._read_records(self._path), 0
        records = list(itertools.islice(self._records, span.start - self._next, span.stop - self._next))
        self._next = span.stop

        def column(name: str) -> list[Any]:
            return [record.get(name) if isinstance(record, dict) else None for record in records]

        copies = [_array(column(field.name), field.type) for field in kept]
        failures = [record if isinstance(record, str) else None for record in records]
        yield Rows(range(span.start, span.start + len(records)), copies, {name: column(name) for name in fed}, failures)


def _array(values: list[Any], type: pa.DataType) -> pa.Array:
    if not pa.types.is_string(type) and not pa.types.is_large_string(type):
        return converted(pa.array(values), type)
    texts = (value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False) for value in values)
    return pa.array([text and storable(text) for text in texts], type)

"""What a file of JSON Lines holds."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import pyarrow as pa

from tensorkiln.errors import InputError
from tensorkiln.tables.json_lines import read_records
from tensorkiln.tools.batch.shards import LISTS, ROLE, Contents

_TYPES = [
    (set(), pa.null()),
    ({"bool"}, pa.bool_()),
    ({"int", "long"}, pa.int64()),
    ({"int", "float"}, pa.float64()),
]
"""The first that holds all of a column's kinds of value is its type. Failing those, it is text."""


def scan(path: str) -> Contents:
    kinds: dict[str, set[str]] = {}
    rows, failure = 0, None
    for record in read_records(path):
        rows += 1
        if isinstance(record, str):
            failure = failure or record
            continue
        for name, value in record.items():
            kinds.setdefault(name, set()).update([] if value is None else [_kind(value)])
    if failure and not kinds:
        raise InputError(f"JSON Lines has an object on each line, but {failure}")
    return Contents(rows, pa.schema([_field(*item) for item in kinds.items()]))


def _kind(value: Any) -> str:
    """A float holds every "int", and 64 bits hold every "long"."""
    if type(value) is int and abs(value) > 2**53:
        return "long" if -(2**63) <= value < 2**63 else "huge"
    return type(value).__name__


def _field(name: str, kinds: Collection[str]) -> pa.Field:
    type = next((type for held, type in _TYPES if held.issuperset(kinds)), pa.string())
    return pa.field(name, type, metadata={ROLE: LISTS} if "list" in kinds or "dict" in kinds else None)

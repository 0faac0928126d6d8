"""What the kinds of table have in common."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import pyarrow as pa

from tensorkiln.errors import InputError
from tensorkiln.tools.batch.listing import Span

READ_ERRORS = (pa.ArrowException, OSError, ValueError, InputError)
ROLE = b"tensorkiln.role"
"""In a field's metadata, with one of the next."""
LISTS, INDEX, ROW_NUMBERS = b"lists as text", b"index", b"row numbers"

Cells: TypeAlias = pa.Array | list[Any]


@dataclass(frozen=True)
class Contents:
    """Of one file."""

    rows: int
    schema: pa.Schema
    has_decimal_commas: bool = False


@dataclass(frozen=True)
class Rows:
    """Consecutive rows. `cells` are by column. A row that has a reason among the `failures` cannot be run."""

    numbers: Sequence[int | None]
    kept: Sequence[pa.Array]
    cells: Mapping[str, Cells]
    failures: Sequence[str | None]

    @staticmethod
    def failed(numbers: Sequence[int | None], kept: Sequence[pa.Field], reason: str) -> Rows:
        return Rows(numbers, [pa.nulls(len(numbers), field.type) for field in kept], {}, [reason] * len(numbers))


class Cursor(Protocol):
    """Reads forward through a file, which may be far larger than memory."""

    def read(self, span: Span, fed: Collection[str], kept: Sequence[pa.Field]) -> Iterator[Rows]:
        """The `kept` columns come in the types of those fields. Every call must name the same columns."""


def role(field: pa.Field) -> bytes | None:
    found: bytes | None = (field.metadata or {}).get(ROLE)
    return found


def converted(values: pa.Array, type: pa.DataType) -> pa.Array:
    """Nulls fit any type, even one that their own has no cast to."""
    return pa.nulls(len(values), type) if values.null_count == len(values) else values.cast(type)

"""Unpacks a file by the declared schema, and checks every offset in it. Vectors of numbers stay views of the file."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.formats.mnn.schema import ENUMERATIONS, TABLES, WIDE_ENUMERATIONS

_SCALARS = {"b1": "?", "i1": "b", "u1": "B", "i4": "i", "u4": "I", "i8": "q", "f2": "e", "f4": "f"}
_WORD = 4


class Field(NamedTuple):
    name: str
    type: str
    default: Any


class Table(dict[str, Any]):
    """The declared fields by name, with the members of enumerations as strings. A table that is absent is None."""

    def __init__(self, kind: str) -> None:
        super().__init__((field.name, field.default) for field in fields(kind) if field)
        self.kind = kind


@functools.cache
def enumeration(name: str) -> Mapping[int, str]:
    members, code = {}, -1
    for member, _, given in (word.partition("=") for word in ENUMERATIONS[name].split()):
        members[code := int(given or code + 1)] = member
    return members


@functools.cache
def fields(kind: str) -> tuple[Field | None, ...]:
    """None for one that is not read."""
    return tuple(None if word == "_" else _field(word) for word in TABLES.get(kind, "").split())


def _field(declaration: str) -> Field:
    name, _, rest = declaration.partition(":")
    type, _, number = rest.partition("=")
    if type in _SCALARS:
        return Field(name, type, np.array(float(number or 0)).astype(type).item())
    if type.startswith("["):
        return Field(name, type, np.zeros(0, type[1:-1]) if type[1:-1] in _SCALARS else ())
    if type in ENUMERATIONS and type != "union":
        return Field(name, type, enumeration(type)[int(number or 0)])
    return Field(name, type, "" if type == "str" else None)


class Unpacker:
    """Raises ValueError for what is damaged."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._budget = data, 2 * len(data)
        self.unknown: list[str] = []
        """What the file has and the declared schema lacks."""

    def root(self) -> Table:
        return self._table(self._target(0), "Net")

    def _spend(self, size: int) -> None:
        """Lists may share their items, so that unpacking a small file would take a power of its size."""
        self._budget -= size
        if self._budget < 0:
            raise ValueError(f"{len(self._data)} bytes cannot hold all that its lists name")

    def _span(self, start: int, size: int) -> memoryview:
        if start < 0 or start + size > len(self._data):
            raise ValueError(f"{size} bytes at {start} lie outside its {len(self._data)} bytes")
        return self._data[start : start + size]

    def _numbers(self, start: int, code: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{code}", self._span(start, struct.calcsize(f"<{code}")))

    def _target(self, start: int) -> int:
        return start + int(self._numbers(start, "I")[0])

    def _table(self, start: int, kind: str) -> Table:
        directory = start - self._numbers(start, "i")[0]
        length, size = self._numbers(directory, "HH")
        places = self._numbers(directory + _WORD, f"{max(length - _WORD, 0) // 2}H")
        self._spend(_WORD + max(len(places) - len(declared := fields(kind)), 0))
        if length < _WORD or any(place and not _WORD <= place < size for place in places):
            raise ValueError(f"the fields of the table at {start} lie outside it")
        table = Table(kind)
        for field, place in zip(declared, places, strict=False):
            if field and place and field.type != "union":
                table[field.name] = self._read(start + place, field.type)
            elif field and place and (code := table["kind"]):
                table[field.name] = self._read(start + place, enumeration("union").get(code, f"number {code}"))
        if kind in TABLES:
            self.unknown += (f"field {at} of {kind}" for at in range(len(declared), len(places)) if places[at])
        return table

    def _read(self, start: int, type: str) -> Any:
        if type in _SCALARS:
            return self._numbers(start, _SCALARS[type])[0]
        if type in ENUMERATIONS:
            [code] = self._numbers(start, "i" if type in WIDE_ENUMERATIONS else "b")
            return enumeration(type).get(code, f"number {code}")
        start = self._target(start)
        if type != "str" and not type.startswith("["):
            return self._table(start, type)
        [count], first, item = self._numbers(start, "I"), start + _WORD, type[1:-1]
        if type == "str":
            self._spend(count)
            if (text := bytes(self._span(first, count + 1))).find(0) != count:
                raise ValueError(f"the name {text[:40]!r} does not end where it should")
            return text[:-1].decode(errors="replace")
        content = self._span(first, count * (int(item[1]) if item in _SCALARS else _WORD))
        self._spend(len(content))
        if item in _SCALARS:
            return np.frombuffer(content, item)
        return tuple(self._read(first + _WORD * position, item) for position in range(count))

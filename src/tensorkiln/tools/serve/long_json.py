"""JSON of many megabytes. One call of the parser would hold the interpreter for seconds, and take 30 times the text."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterator
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from tensorkiln.errors import InputError
from tensorkiln.system.deadlines import check_interpreter_deadline
from tensorkiln.system.documents import typed, without_nulls

LONG_BYTES = 128 << 10
_MOST_OTHER_BYTES, _MOST_OTHER_VALUES = 16 << 20, 1 << 19
_MOST_DEPTH = 64
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_ITEM = rb'(?:[^"{}:,]++|%b)*+' % _STRING
_DATA = re.compile(rb'"(?<!\\")data"\s*+:\s*+(?=\[)')
_ITEMS, _LAST_ITEM = re.compile(rb"(?:%b,){1,8192}+" % _ITEM), re.compile(rb"%b(?=})" % _ITEM)
_STRINGS = re.compile(rb"(%b)" % _STRING)
_NOT_STRUCTURE = bytes(set(range(256)).difference(b"[],"))
_WITHOUT_BRACKETS = bytes.maketrans(b"[]", b"  ")
_Request = TypeVar("_Request")


class LongList:
    """A tensor's data, still as text. It is the only item of the list that `parse_object` gives in its place."""

    def __init__(self, text: bytearray, cuts: list[int]) -> None:
        """The pieces lie between the `cuts`, each but for its last byte."""
        self._text, self._cuts = text, cuts

    def _texts(self) -> Iterator[list[bytes]]:
        """Of each piece: what lies outside strings and the strings, in turn."""
        for start, stop in zip(self._cuts, self._cuts[1:], strict=False):
            check_interpreter_deadline()
            piece = bytes(memoryview(self._text)[start : stop - 1])
            yield _STRINGS.split(piece) if b'"' in piece else [piece]

    def count(self) -> int | None:
        """Of its elements, or None unless its lists at each depth are of one length."""
        structure = b",".join(b"".join(parts[::2]).translate(None, _NOT_STRUCTURE) for parts in self._texts())
        depth, unit, count = _MOST_DEPTH - len(structure[:_MOST_DEPTH].ljust(_MOST_DEPTH).lstrip(b"[")), b"", 1
        for level in range(1, depth + 1):
            length = max((structure.find(b"]" * level) + 2 * level - depth - 1) // (len(unit) + 1), 1)
            unit, count = b"[%b%b]" % ((unit + b",") * (length - 1), unit), count * length
        return count if unit == structure else None

    def pieces(self) -> Iterator[list[Any]]:
        """Its elements in order, in flat lists."""
        for parts in self._texts():
            parts[::2] = (part.translate(_WITHOUT_BRACKETS) for part in parts[::2])
            if not (elements := _parse(b"[%b]" % b"".join(parts))):
                raise InputError("the request is not valid JSON: an element is missing")
            yield elements


def parse_object(
    text: bytearray, length: int, *, has_tensors: bool = False, keeps_nulls: bool = False
) -> dict[str, Any]:
    """Of the first `length` bytes. Unless it `keeps_nulls`, a field that is null counts as absent."""
    mark, kept, start = secrets.token_hex(8) if length > LONG_BYTES else "", [], 0
    lists: dict[str, LongList] = {}
    for cuts in _long_lists(text, length) if has_tensors and mark else ():
        lists[key := f"{mark}{len(lists)}"] = LongList(text, cuts)
        kept += [memoryview(text)[start : cuts[0]], memoryview(f'"{key}"'.encode())]
        start = cuts[-1] - 1
    kept.append(memoryview(text)[start:length])
    if sum(map(len, kept)) > _MOST_OTHER_BYTES:
        raise HTTPException(413, f"the JSON has over {_MOST_OTHER_BYTES} bytes beside tensors' data")
    rest = b"".join(kept)
    if mark and sum(map(rest.count, b",[{")) > _MOST_OTHER_VALUES:
        raise HTTPException(413, f"the JSON has over {_MOST_OTHER_VALUES} commas and brackets beside tensors' data")

    def with_lists(fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(key := fields.get("data"), str) and key in lists:
            fields["data"] = [lists[key]]
        return fields if keeps_nulls else without_nulls(fields)

    return read_as(dict[str, Any], _parse(rest, object_hook=with_lists))


def read_as(kind: type[_Request], document: object) -> _Request:
    try:
        return typed(document, kind)
    except ValueError as error:
        raise InputError(f"the request is refused: {error}") from None


def _parse(text: bytes, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None


def _long_lists(text: bytearray, length: int) -> Iterator[list[int]]:
    """For each long value of a "data": where it starts, and the place after each of some commas and after its end."""
    at = skipped = 0
    while skipped <= _MOST_OTHER_VALUES and (key := _DATA.search(text, at, length)):
        cuts = [at := key.end()]
        while stop := _after_some_items(text, at, length):
            check_interpreter_deadline()
            cuts.append(at := stop)
        if last := _LAST_ITEM.match(text, at, length):
            cuts.append(at := last.end() + 1)
        if at - cuts[0] > LONG_BYTES // 8:
            yield cuts
        else:
            skipped += 1


def _after_some_items(text: bytearray, start: int, length: int) -> int:
    """0 if no item that ends in a comma starts there. A key, which has a colon after it, is no item."""
    stop = min(start + LONG_BYTES, length)
    is_plain = text.find(b'"', start, stop) < 0 and text.find(b"}", start, stop) < 0
    if is_plain and (comma := text.rfind(b",", start, stop)) >= 0:
        return comma + 1
    return items.end() if (items := _ITEMS.match(text, start, length)) else 0

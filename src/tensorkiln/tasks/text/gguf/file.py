"""Reads the header of a GGUF file, and of its other parts if it is split. Tensors stay views of the files."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats import GGUF_MAGIC
from tensorkiln.formats.source import Source
from tensorkiln.ir.types import UINT8, named_dtype
from tensorkiln.ops.ggml import LAYOUTS
from tensorkiln.tasks.text.checkpoint import Stored

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_AXES, _MOST_ITEMS, _MOST_ENTRIES = 4, 1 << 22, 1 << 16
_TYPE_NAMES = """
    f32 f16 q4_0 q4_1 - - q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq2_xxs iq2_xs iq3_xxs iq1_s iq4_nl iq3_s
    iq2_s iq4_xs i8 i16 i32 i64 f64 iq1_m bf16 q4_0_4_4 q4_0_4_8 q4_0_8_8 tq1_0 tq2_0 - - - mxfp4 nvfp4 q1_0 q2_0
"""
_TYPES = {number: name for number, name in enumerate(_TYPE_NAMES.split()) if name != "-"}
_FLOATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """The fastest axis last, where the file lists it first."""
    type: str
    data: memoryview
    """From its first byte to the file's end."""

    def stored(self) -> Stored:
        layout = LAYOUTS.get(self.type)
        if not layout and self.type not in _FLOATS:
            known = ", ".join(name for name in _TYPES.values() if name in (*_FLOATS, *LAYOUTS)).upper()
            raise UnsupportedError(f"the tensor {self.name} is of type {self.type.upper()}; these are read: {known}")
        if layout and self.shape[-1] % layout.elements:
            raise ModelError(f"the tensor {self.name} of shape {self.shape} has no whole {self.type.upper()} blocks")
        shape = (*self.shape[:-1], self.shape[-1] // layout.elements * layout.size) if layout else self.shape
        dtype = UINT8 if layout else named_dtype(_FLOATS[self.type])
        if math.prod(shape) * dtype.itemsize > len(self.data):
            raise ModelError(f"the file is cut short: it ends within the tensor {self.name}")
        return Stored(np.frombuffer(self.data, dtype, math.prod(shape)).reshape(shape), self.type if layout else None)


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.data, self.position = data, len(GGUF_MAGIC)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        form = struct.Struct(f"<{self.counted(count)}{code}")
        self.position += form.size
        return form.unpack_from(self.data, self.position - form.size)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def counted(self, count: int) -> int:
        if count > min(len(self.data) - self.position, _MOST_ITEMS):
            raise ValueError(f"it counts {count} items at byte {self.position}")
        return count

    def strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands."""
        data, position, read_length, found = self.data, self.position, _LENGTH.unpack_from, []
        for _ in range(self.counted(count)):
            start = position + _LENGTH.size
            position = start + read_length(data, position)[0]
            if position > len(data):
                raise ValueError(f"the text at byte {start} runs past the end")
            found.append(str(data[start:position], "utf-8", "replace"))
        self.position = position
        return found

    def value(self) -> Any:
        is_list = (kind := self.number("I")) == _ARRAY
        kind, count = (self.number("I"), self.number("Q")) if is_list else (kind, 1)
        if kind != _STRING and kind not in _NUMBERS:
            raise ValueError(f"a value before byte {self.position} is of the unknown type {kind}")
        items = self.strings(count) if kind == _STRING else list(self.numbers(_NUMBERS[kind], count))
        return items if is_list else items[0]


def _read_part(source: Source) -> tuple[dict[str, Any], list[Tensor]]:
    if source.data[: len(GGUF_MAGIC)] != GGUF_MAGIC:
        raise ModelError(f"{source.name} is not a GGUF file")
    reader, listed = _Reader(source.data), []
    try:
        if (version := reader.number("I")) not in (2, 3):
            found = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise UnsupportedError(f"{source.name} is {found}: little-endian GGUF of versions 2 and 3 is read")
        tensor_count, key_count = reader.numbers("Q", 2)
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise ValueError(f"it counts {tensor_count} tensors and {key_count} keys")
        metadata = {reader.strings(1)[0]: reader.value() for _ in range(key_count)}
        for _ in range(tensor_count):
            [name], rank = reader.strings(1), reader.number("I")
            if not 0 < rank <= _MOST_AXES or not all(shape := reader.numbers("Q", rank)[::-1]):
                raise ValueError(f"the tensor {name[:100]!r} has no elements, or {rank} axes")
            listed.append((name, shape, reader.number("I"), reader.number("Q")))
        if not isinstance(alignment := metadata.get("general.alignment", 32), int) or alignment < 1 or alignment % 4:
            raise ValueError(f"general.alignment is {alignment!r:.40}")
        if misplaced := [name for name, *_, at in listed if at % alignment]:
            raise ValueError(f"the tensor {misplaced[0][:100]!r} is not aligned")
    except (struct.error, ValueError) as error:
        raise ModelError(f"{source.name} is damaged or cut short: {error}") from None
    body = source.data[reader.position + -reader.position % alignment :]
    return metadata, [
        Tensor(name, shape, _TYPES.get(kind, f"number {kind}"), body[at:]) for name, shape, kind, at in listed
    ]


class GgufFile:
    def __init__(self, source: Source) -> None:
        """Any part of a split file stands for all, which lie beside it under the names that llama.cpp gives them."""
        parts, self.sources = [_read_part(source)], [source]
        if (count := parts[0][0].get("split.count", 1)) not in (0, 1):
            if not (match := _PART.search(source.name)) or not isinstance(count, int) or int(match[2]) != count:
                raise ModelError(f"{source.name} is one of {count!r:.20} parts, but its name does not end as theirs do")
            names = (_PART.sub(rf"-{number + 1:05}-of-\2\3", source.name) for number in range(count))
            self.sources = [source if name == source.name else Source(name) for name in names]
            parts = list(map(_read_part, self.sources))
            if [metadata.get("split.no") for metadata, _ in parts] != list(range(count)):
                raise ModelError(f"the parts of {source.name} are not numbered as they are named")
        self.name, self.metadata = source.name, parts[0][0]
        self.tensors = {tensor.name: tensor for _, tensors in parts for tensor in tensors}
        if len(self.tensors) < sum(len(tensors) for _, tensors in parts):
            raise ModelError(f"{source.name} has two tensors of one name")

    def check_tensors(self) -> None:
        """Tensors that shared their bytes could make a small file stand for a network of any size."""
        needed = sum(tensor.stored().array.nbytes for tensor in self.tensors.values())
        if needed > sum(len(source.data) for source in self.sources):
            raise ModelError(f"{self.name} is damaged: its tensors overlap")

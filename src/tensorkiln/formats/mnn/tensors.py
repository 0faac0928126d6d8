"""Constants and declared types, and the numbers that a model keeps in a file beside it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.mnn.flatbuffer import Table
from tensorkiln.formats.source import Source
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT16, FLOAT32, INT8, INT32, UINT8, Array, DType

DTYPES = {
    **dict.fromkeys(("FLOAT", "DOUBLE", "HALF"), FLOAT32),
    **dict.fromkeys(("INT32", "INT64", "BOOL", "QINT32"), INT32),
    **dict.fromkeys(("UINT8", "QUINT8"), UINT8),
    **dict.fromkeys(("INT8", "QINT8"), INT8),
}
"""What MNN computes in, for each type that a file may name."""
_MOST_AXES = 32


def dtype_of(name: str) -> DType:
    if name not in DTYPES:
        raise UnsupportedError(f"the type {name}")
    return DTYPES[name]


@dataclass(frozen=True)
class External:
    """A node's place for numbers that the model's own file does not hold."""

    source: Source
    path: str
    """As the node names it. By default it is the model's own name and `.weight`."""

    def parts(self, places: Array, count: int) -> list[memoryview]:
        """`places` is an offset and then the sizes of parts that follow each other. Those beyond them are empty."""
        start, *sizes = places.tolist()
        data = self.source.beside(self.path or f"{self.source.file_name}.weight")
        if min(start, *sizes, 0) < 0 or start + sum(sizes) > len(data):
            raise ModelError(f"{sizes} bytes at {start} lie outside the {len(data)} bytes of its weights' file")
        if any(sizes[count:]):
            raise UnsupportedError(f"external weights in {len(sizes)} parts")
        ends = np.cumsum([start, *sizes, *[0] * count]).tolist()
        return [data[ends[at] : ends[at + 1]] for at in range(count)]


def numbers(content: memoryview | Array, dtype: DType) -> Array:
    if content.nbytes % dtype.itemsize:
        raise ModelError(f"{content.nbytes} bytes are no whole number of {dtype}")
    array = np.frombuffer(content, dtype)
    return array if array.flags.aligned else array.copy()


def shaped(array: Array, shape: Sequence[int]) -> Array:
    if min(shape, default=0) < 0 or len(shape) > _MOST_AXES or math.prod(shape) != array.size:
        raise ModelError(f"{array.size} numbers cannot have the shape {tuple(shape)}")
    if math.prod(size or 1 for size in shape) >= 2**60:
        raise ModelError(f"no tensor can have the shape {tuple(shape)}")
    return array.reshape(shape)


def constant(blob: Table, external: External) -> Array:
    """Float16 stays so."""
    dtype = FLOAT16 if blob["dtype"] == "HALF" else dtype_of(blob["dtype"])
    if blob["layout"] == "NC4HW4" and len(blob["dims"]) > 1:
        raise UnsupportedError("a constant in the layout NC4HW4")
    if len(blob["external"]):
        [content] = external.parts(blob["external"], 1)
    elif len(blob["int64"]):
        content = blob["int64"].clip(-(2**31), 2**31 - 1).astype(INT32).data
    else:
        content = blob["uint8" if dtype == FLOAT16 else dtype.name]
    return shaped(numbers(content, dtype), blob["dims"].tolist())


def input_port(name: str, declared: Table) -> Port:
    """A file writes a scalar and an open rank alike. Integers are taken for the first, floats for the second."""
    dtype = dtype_of(declared["dtype"])
    shape = tuple(size if size > 0 else f"{name}_{axis}" for axis, size in enumerate(declared["dims"].tolist()))
    return Port(name, dtype, shape if shape or dtype == INT32 else None)

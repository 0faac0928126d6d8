"""Lays out narrow weights in panels for products in float32, and reads them back inside a kernel.

A panel holds all that some columns need, so that one row's product reads memory in order: the scales, the zeros
unless one serves all, and then for each step along the depth a word of codes, or a float, for each column.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.llvm.code import Index, Pointer
from tensorkiln.backends.cpu.llvm.vectors import Vectors
from tensorkiln.backends.cpu.lowering import Lowering
from tensorkiln.codegen.plan.memory import aligned
from tensorkiln.codegen.plan.views import View
from tensorkiln.codegen.scalar.conversions import cast
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.ir.narrow_types import BFLOAT16
from tensorkiln.ir.types import FLOAT16, FLOAT32, INT32, UINT8, Array, DType
from tensorkiln.ops.packed import BlockMatMul, PackedMatMul

_WHOLE_FLOATS = 2.0**23  # the lowest bits of this float count in ones


@dataclass(frozen=True)
class Plane:
    """[rows, a panel's columns], at an offset in bytes."""

    offset: int
    dtype: DType


@dataclass(frozen=True)
class PackedWeights:
    view: View
    """[matrices, panels, bytes]."""
    width: int
    bits: int
    blocks: int
    steps: int
    """In each block."""
    words: Plane
    scales: Plane | None = None
    zeros: Plane | None = None
    zero: int = 0
    """What is taken from every code, where there are no `zeros`."""
    table: tuple[float, ...] | None = None
    """What the codes stand for, if not for themselves."""

    @property
    def per_step(self) -> int:
        return 8 * self.words.dtype.itemsize // self.bits

    def at(self, panel: Pointer, plane: Plane, row: Index) -> Pointer:
        return (panel + plane.offset).to(plane.dtype) + row * self.width

    def factors(self, vectors: Vectors, panel: Pointer, plane: Plane | None, block: Index) -> list[Number]:
        columns = range(0, self.width, vectors.lanes) if plane else ()
        return [cast(vectors.load(self.at(panel, plane, block) + at), FLOAT32) for at in columns if plane]

    def levels(self, vectors: Vectors, loaded: Number, zeros: Sequence[Number], place: int) -> Iterator[Number]:
        """One step's weights as floats, but for their scale."""
        if not self.scales:
            yield cast(loaded, FLOAT32)
            return
        for shift in range(0, 32, self.bits):
            code = (loaded >> shift if shift else loaded) & (2**self.bits - 1)
            if self.table:
                yield vectors.look_up_floats(self.table, code)
            elif zeros:
                yield code.to(FLOAT32) - zeros[place]
            else:
                yield (code | int(np.float32(_WHOLE_FLOATS).view(INT32))).bits_as(FLOAT32) - (_WHOLE_FLOATS + self.zero)


def pack_weights(lowering: Lowering, product: PackedMatMul, stored: Sequence[Array], width: int) -> PackedWeights:
    weights, *factors = stored
    if not isinstance(product, BlockMatMul):
        view, [words] = _lay_out(lowering, [weights], width)
        return PackedWeights(view, width, 8 * weights.itemsize, 1, weights.shape[-1], words)
    (scales, zeros), codes = factors, np.ascontiguousarray(weights).reshape(*weights.shape[:2], -1).view(INT32)
    zero, blocks = common_zero(zeros), scales.shape[-1]
    planes = [scales] if zero is not None else [scales, np.broadcast_to(zeros, scales.shape)]
    view, (*places, words) = _lay_out(lowering, [*map(narrowest, planes), codes], width)
    own_zeros = places[1] if zero is None else None
    steps = codes.shape[-1] // blocks
    return PackedWeights(
        view, width, product.bits, blocks, steps, words, places[0], own_zeros, zero or 0, product.levels
    )


def common_zero(zeros: Array) -> int | None:
    return int(zeros.flat[0]) if zeros.min() == zeros.max() and zeros.flat[0] in range(-128, 256) else None


def narrowest(factors: Array) -> Array:
    """The scales of a 16-bit checkpoint often need no more bits than it has."""
    with np.errstate(all="ignore"):
        narrowed = (factors.astype(dtype) for dtype in (BFLOAT16, FLOAT16))
        return next((each for each in narrowed if np.array_equal(each.astype(FLOAT32), factors)), factors)


def _lay_out(lowering: Lowering, stacks: Sequence[Array], width: int) -> tuple[View, list[Plane]]:
    """Of stacks of matrices with a row for each column of the product."""
    sizes = [stack.shape[-1] * width * stack.itemsize for stack in stacks]
    offsets = [sum(map(aligned, sizes[:count])) for count in range(len(sizes) + 1)]
    matrices, columns, _ = stacks[0].shape
    view, panels = lowering.constants.blank((matrices, -(-columns // width), offsets[-1]), UINT8)
    for stack, offset, size in zip(stacks, offsets, sizes, strict=False):
        bits = stack.view(f"uint{8 * stack.itemsize}")
        for matrix, number in np.ndindex(panels.shape[:2]):
            rows = bits[matrix, number * width : (number + 1) * width]
            panels[matrix, number, offset : offset + size].view(bits.dtype).reshape(-1, width)[:, : len(rows)] = rows.T
    return view, [Plane(offset, stack.dtype) for offset, stack in zip(offsets, stacks, strict=False)]

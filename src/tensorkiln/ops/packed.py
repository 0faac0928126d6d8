"""Products of float32 rows with weights that stay narrow in memory. Each row of the weights gives one column."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.ir.operator import Operator, Requirements
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT32, INT64, UINT8, Array, TensorType
from tensorkiln.ops.ggml import LAYOUTS

LARGEST_ROUNDED = 127
SMALLEST_BLOCK = 16


@dataclass(frozen=True)
class PackedMatMul(Operator):
    widens_floats: ClassVar[bool] = False

    def multiply_adds(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Size:
        return outputs[0].count * inputs[0].shape[-1]


def _product_type(x: TensorType, columns: Size, depth: Size, require: Requirements) -> list[TensorType]:
    if x.dtype != FLOAT32 or not x.rank:
        raise ModelError(f"{x} is not rows of float32")
    require.equal(x.shape[-1], depth, "the inner sizes of a matrix product")
    return [x.with_shape((*x.shape[:-1], columns))]


def _rounded(x: Array, size: int) -> Array:
    """Each block of so many elements to whole multiples of its largest magnitude over 127."""
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
    steps = np.abs(blocks).max(-1, keepdims=True) / LARGEST_ROUNDED
    return np.asarray(np.rint(blocks / np.where(steps == 0, 1, steps)) * steps).reshape(x.shape)


@dataclass(frozen=True)
class NarrowMatMul(PackedMatMul):
    """Takes [..., depth], and floats of at most 32 bits as [columns, depth]."""

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        x, weights = inputs
        columns, depth = weights.shape
        return _product_type(x, columns, depth, require)

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return [inputs[0] @ inputs[1].astype(FLOAT32).T]


@dataclass(frozen=True)
class BlockMatMul(PackedMatMul):
    """A weight is `(code - zero) * scale`. A byte holds its first code in its lowest bits.

    It takes [..., depth], codes as [columns, blocks, bytes], and float32 scales and zeros as [columns, blocks].
    One zero may serve all blocks, as [1, 1].
    """

    bits: int
    rounds_input: bool
    """The input is first rounded to bytes, in the same blocks."""
    levels: tuple[float, ...] | None = None
    """What codes of four bits stand for, if not for themselves. The zeros are then 0, and the input is not rounded."""

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        x, codes, scales, zeros = inputs
        columns, blocks, size = codes.shape
        if codes.dtype != UINT8 or size * 8 // self.bits % SMALLEST_BLOCK != 0:
            raise ModelError(f"{codes} is not blocks of whole sixteens of packed codes")
        require.same_dtype(x, scales, zeros)
        for factors in (scales, zeros) if zeros.shape != (1, 1) else (scales,):
            require.same_shape(factors.shape, (columns, blocks), "the blocks and their scales or zero points")
        return _product_type(x, columns, blocks * size * (8 // self.bits), require)

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, codes, scales, zeros = inputs
        levels = (codes[..., None] >> np.arange(0, 8, self.bits, dtype=UINT8)) & (2**self.bits - 1)
        levels = np.array(self.levels, FLOAT32)[levels] if self.levels else levels
        size = codes.shape[-1] * 8 // self.bits
        weights = (levels.reshape(*scales.shape, size) - zeros[..., None]) * scales[..., None]
        return [(_rounded(x, size) if self.rounds_input else x) @ weights.reshape(len(weights), x.shape[-1]).T]


@dataclass(frozen=True)
class GgmlMatMul(PackedMatMul):
    """Takes [..., depth], which it rounds to bytes in the format's blocks, and the weights as [columns, bytes]."""

    format: str

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        (x, payload), layout = inputs, LAYOUTS[self.format]
        columns, size = payload.shape
        if payload.dtype != UINT8 or size % layout.size != 0:
            raise ModelError(f"{payload} is not rows of whole {self.format} blocks")
        return _product_type(x, columns, size // layout.size * layout.elements, require)

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        layout = LAYOUTS[self.format]
        return [_rounded(inputs[0], layout.elements) @ layout.decode(inputs[1]).T]


@dataclass(frozen=True)
class GroupedMatMul(Operator):
    """Takes [rows, depth], a stack of the product's weights, and the row at which each matrix begins to apply.

    Those rows rise from 0, and one more ends the last matrix's. A matrix with no rows is not read. Stacks of the
    product's other operands follow, where a stack of one serves all matrices.
    """

    product: NarrowMatMul | BlockMatMul | GgmlMatMul
    widens_floats: ClassVar[bool] = False

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        x, weights, bounds, *factors = inputs
        is_stacked = weights.rank > 2 and all(each.shape[0] in (1, weights.shape[0]) for each in factors)
        if not is_stacked or (x.rank, bounds) != (2, TensorType(INT64, (weights.shape[0] + 1,))):
            raise ModelError(f"{x}, {weights} and {bounds} are not rows, matrices and their bounds")
        return self.product.infer([x, *(each.with_shape(each.shape[1:]) for each in (weights, *factors))], require)

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, weights, bounds, *factors = inputs
        result = np.zeros((len(x), weights.shape[1]), FLOAT32)
        for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
            if start < stop:
                own = (stack[number % len(stack)] for stack in (weights, *factors))
                [result[start:stop]] = self.product.evaluate([x[start:stop], *own])
        return [result]

    def multiply_adds(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Size:
        return self.product.multiply_adds(inputs, outputs)

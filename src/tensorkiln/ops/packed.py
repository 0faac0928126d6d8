"""Products of float32 rows with weights that stay narrow in memory. Each row of the weights gives one column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.ir.operator import Operator, Requirements
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT32, UINT8, Array, TensorType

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


@dataclass(frozen=True)
class NarrowMatMul(PackedMatMul):
    """Takes [..., depth], and 16-bit floats as [columns, depth]."""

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
    """Each block of the input is first rounded to whole multiples of its largest magnitude over 127."""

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
        size = codes.shape[-1] * 8 // self.bits
        weights = (levels.reshape(*scales.shape, size) - zeros[..., None]) * scales[..., None]
        if self.rounds_input:
            blocks = x.reshape(*x.shape[:-1], *weights.shape[1:])
            steps = np.abs(blocks).max(-1, keepdims=True) / LARGEST_ROUNDED
            x = (np.rint(blocks / np.where(steps == 0, 1, steps)) * steps).reshape(x.shape)
        return [x @ weights.reshape(len(weights), x.shape[-1]).T]

"""Constants that are quantised in blocks, whose scales and zero points are other tensors of the file."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensorkiln import builder
from tensorkiln.composites.weights import packed
from tensorkiln.errors import ModelError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, Array


@dataclass(frozen=True, eq=False)
class Blocks:
    """Of a constant that is held as rows of bytes. The arrays are [*rows, blocks]."""

    bits: int
    is_signed: bool
    scales: Array
    zero_points: Array | None

    @property
    def _sign_bits(self) -> int:
        """Inverting them adds half the range to each code of a byte."""
        return sum(self.is_signed << top for top in range(self.bits - 1, 8, self.bits))

    def _operands(self, unsigned: Value, take: Callable[[Value], Value]) -> tuple[Value, Value, Value]:
        scales, middle = builder.cast(take(Value.of(self.scales)), FLOAT32), self.is_signed << (self.bits - 1)
        zeros = builder.full((1,) * scales.rank, middle, FLOAT32)
        if self.zero_points is not None:
            zeros = builder.cast(take(Value.of(self.zero_points)), FLOAT32) + middle
        return builder.reshape(unsigned, (*scales.shape, unsigned.shape[-1] // scales.shape[-1])), scales, zeros

    def decoded(self, rows: Value, take: Callable[[Value], Value]) -> Value:
        """`take` chooses among the rows, before any is decoded."""
        return packed.decoded(*self._operands(take(rows) ^ self._sign_bits, take), self.bits)

    def linear(self, x: Value, rows: Value) -> Value:
        unsigned = rows ^ self._sign_bits if rows.constant is None else Value.of(rows.constant ^ self._sign_bits)
        return packed.block_linear(x, *self._operands(unsigned, lambda whole: whole), self.bits, may_round=False)


def block_counts(shape: tuple[int, ...], block_shape: tuple[int, ...], scales: Array) -> tuple[int, ...]:
    """The number of blocks along each axis, to each of which the scales must give one."""
    if len(block_shape) != len(shape) or min(block_shape, default=0) < 1:
        raise ModelError(f"blocks of {block_shape} do not fit the shape {shape}")
    counts = tuple(-(-size // block) for size, block in zip(shape, block_shape, strict=True))
    if scales.size != math.prod(counts):
        raise ModelError(f"it has {scales.size} scales for {math.prod(counts)} blocks")
    return counts


def dequantized(codes: Array, block_shape: tuple[int, ...], scales: Array, zero_points: Array | None) -> Array:
    """For blocks of any shape."""
    places = np.ix_(*(np.arange(size) // block for size, block in zip(codes.shape, block_shape, strict=True)))
    levels = codes.astype(FLOAT32) - (0 if zero_points is None else zero_points.astype(FLOAT32)[places])
    return np.asarray(levels * scales.astype(FLOAT32)[places])

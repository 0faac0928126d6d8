"""Weights of a few bits, and products with them."""

from __future__ import annotations

import numpy as np

from tensorkiln import builder
from tensorkiln.errors import ModelError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.narrow_types import BFLOAT16
from tensorkiln.ir.symbols import Size, ceiling_quotient
from tensorkiln.ir.types import FLOAT16, FLOAT32, INT32, UINT8
from tensorkiln.ops.packed import SMALLEST_BLOCK, BlockMatMul, GroupedMatMul, NarrowMatMul

Levels = tuple[float, ...] | None


def unpacked(packed: Value, count: Size, bits: int) -> Value:
    """The first `count` codes along the last axis, where each byte holds its first code in its lowest bits."""
    if packed.dtype != UINT8:
        raise ModelError(f"packed codes cannot be {packed.dtype}")
    length = builder.active().equal(packed.shape[-1], ceiling_quotient(count * bits, 8), "the bytes given and needed")
    codes = (builder.unsqueeze(packed, -1) >> builder.tensor(list(range(0, 8, bits)), UINT8)) & (2**bits - 1)
    return builder.narrow(builder.reshape(codes, (*packed.shape[:-1], length * (8 // bits))), -1, 0, count)


def linear(x: Value, weights: Value) -> Value:
    """Rows times the transpose of the weights. Constant ones of 16 bits are widened only as they are used."""
    if weights.rank != 2:
        raise ModelError(f"{weights.type} is not a matrix")
    is_stored = weights.constant is not None and weights.constant.size > 0
    if is_stored and x.dtype == FLOAT32 and weights.dtype in (FLOAT16, BFLOAT16):
        return builder.apply(NarrowMatMul(), x, weights)
    return builder.matmul(x, builder.transpose(builder.cast(weights, x.dtype), (1, 0)))


def _has_kernel(x: Value, size: int, *stored: Value) -> bool:
    is_stored = all(each.constant is not None and each.constant.size for each in stored)
    return x.dtype == FLOAT32 and size % SMALLEST_BLOCK == 0 and is_stored


def block_linear(
    x: Value, codes: Value, scales: Value, zeros: Value, bits: int, *, may_round: bool, levels: Levels = None
) -> Value:
    """As `BlockMatMul`, but the rows may end within the last block."""
    _, blocks, width = builder.fixed(codes.shape)
    size, depth = width * 8 // bits, x.shape[-1]
    if _has_kernel(x, size, codes, scales, zeros):
        whole = builder.pad(x, (0,) * x.rank, (*(0,) * (x.rank - 1), blocks * size - depth))
        return builder.apply(BlockMatMul(bits, may_round, levels), whole, codes, scales, zeros)
    return linear(x, builder.narrow(decoded(codes, scales, zeros, bits, levels), 1, 0, depth))


def grouped_block_linear(
    x: Value, bounds: Value, codes: Value, scales: Value, zeros: Value, bits: int, *, may_round: bool
) -> Value:
    """As `GroupedMatMul`, with stacks of what `BlockMatMul` takes."""
    if _has_kernel(x, builder.fixed(codes.shape)[-1] * 8 // bits, codes, scales, zeros):
        return builder.apply(GroupedMatMul(BlockMatMul(bits, may_round)), x, codes, bounds, scales, zeros)
    return builder.apply(GroupedMatMul(NarrowMatMul()), x, decoded(codes, scales, zeros, bits), bounds)


def decoded(codes: Value, scales: Value, zeros: Value, bits: int, levels: Levels = None) -> Value:
    """Rows of weights, from codes [..., blocks, bytes] with a scale and a zero for each block."""
    *rows, blocks, width = codes.shape
    numbers = unpacked(codes, size := width * 8 // bits, bits)
    if levels:
        numbers = builder.gather(Value.of(np.array(levels, FLOAT32)), builder.cast(numbers, INT32))
    centred = builder.cast(numbers, scales.dtype) - builder.unsqueeze(zeros, -1)
    return builder.reshape(centred * builder.unsqueeze(scales, -1), (*rows, blocks * size))

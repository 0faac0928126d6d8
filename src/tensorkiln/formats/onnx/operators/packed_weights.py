"""Products and look-ups whose weights are stored in few bits."""

import math
from typing import Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites.weights import packed
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.onnx.table import MICROSOFT, OWN, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT64, UINT8
from tensorkiln.ops.movement import replace_axis

_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


@imports("Linear", domain=OWN)
def linear(x: Value, weights: Value) -> Value:
    return packed.linear(x, weights)


def _sorted_by_block(x: Value, codes: Value, groups: Value, bits: int) -> tuple[Value, Value]:
    """GPTQ's reordering names a block for each input. Both sides are arranged so that a block's inputs are together."""
    if groups.constant is None or codes.constant is None:
        raise UnsupportedError("g_idx, where it or the weights are not constants")
    (columns, blocks, _), [depth] = codes.constant.shape, builder.fixed(x.shape[-1])
    named = groups.constant.ravel()[:depth]
    if len(named) != depth or named.min() < 0 or named.max() >= blocks:
        raise ModelError(f"g_idx does not name one of {blocks} blocks for each of {depth} inputs")
    counts, order = np.bincount(named, minlength=blocks), np.argsort(named, kind="stable")
    size = -(-int(counts.max()) // 8) * 8
    builder.active().spend_folding(columns * blocks * size)
    places = np.full((blocks, size), depth)  # what fills a block up meets a zero
    places[np.arange(size) < counts[:, None]] = order
    shifts, taken = np.arange(0, 8, bits, dtype=UINT8), places.clip(max=depth - 1).reshape(blocks, -1, 8 // bits)
    numbers = (codes.constant.reshape(columns, -1)[:, taken * bits // 8] >> shifts[taken % len(shifts)]) & 2**bits - 1
    padded = builder.pad(x, (0,) * x.rank, replace_axis((0,) * x.rank, x.rank - 1, 1))
    return builder.gather(padded, Value.of(places.ravel()), -1), Value.of(np.bitwise_or.reduce(numbers << shifts, -1))


@imports("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    group_indices: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """Level 4 permits rounding `a` to bytes; the levels that permit 16-bit floats are not made use of."""
    if min(K, N, block_size) < 1 or block_size * bits % 8:
        raise ModelError(f"weights of {K} by {N} cannot be in blocks of {block_size}")
    if b.tensor.count == 0:
        raise UnsupportedError("weights that are empty")
    blocks = -(-K // block_size)
    codes, scales = builder.reshape(b, (N, blocks, block_size * bits // 8)), builder.reshape(scales, (N, blocks))
    if zero_points and zero_points.dtype == UINT8:
        zero_points = packed.unpacked(builder.reshape(zero_points, (N, -1)), blocks, bits)
    zeros = builder.reshape(zero_points, (N, blocks)) if zero_points else builder.full((1, 1), 2 ** (bits - 1), INT64)
    depth = builder.active().equal(a.shape[builder.axis_of(a, -1)], K, "the inner sizes of a matrix product")
    x = builder.widened(builder.reshape(a, (*a.shape[:-1], depth)))
    scales, zeros = builder.cast(scales, x.dtype), builder.cast(zeros, x.dtype)
    if group_indices:
        x, codes = _sorted_by_block(x, codes, group_indices, bits)
    product = packed.block_linear(x, codes, scales, zeros, bits, may_round=accuracy_level == 4)
    return builder.narrowed(product + builder.widened(bias) if bias else product, a.dtype)


@imports("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: Literal[0, 1] = 1,
    training_mode: int = 0,
) -> Value:
    """Blocks run on from one row into the next, and a byte has its first code in its highest bits."""
    if min(K, N, block_size) < 1 or block_size % 2 or b.dtype != UINT8:
        raise ModelError(f"{b.type} cannot hold weights of {K} by {N} in blocks of {block_size}")
    x, levels, blocks = builder.widened(a), _NF4 if quant_type else _FP4, -(-N * K // block_size)
    codes, scales = builder.reshape(b, (-(-N * K // 2),)), builder.cast(builder.reshape(absmax, (blocks, 1)), x.dtype)
    codes, zeros = (codes >> 4) | (codes << 4), builder.full((1, 1), 0, x.dtype)
    if transB and (size := math.gcd(K, block_size)) % 2 == 0:
        builder.active().equal(x.shape[builder.axis_of(x, -1)], K, "the inner sizes of a matrix product")
        repeated = builder.reshape(builder.expand(scales, (blocks, block_size // size)), (-1,))
        scales = builder.reshape(builder.narrow(repeated, 0, 0, N * K // size), (N, K // size))
        codes = builder.reshape(codes, (N, K // size, size // 2))
        return builder.narrowed(
            packed.block_linear(x, codes, scales, zeros, 4, may_round=False, levels=levels), a.dtype
        )
    whole = builder.reshape(builder.pad(codes, (0,), (blocks * block_size // 2 - codes.shape[0],)), (blocks, 1, -1))
    flat = builder.reshape(packed.decoded(whole, scales, zeros, 4, levels), (-1,))
    weights = builder.reshape(builder.narrow(flat, 0, 0, N * K), (N, K))
    return builder.narrowed(packed.linear(x, weights) if transB else builder.matmul(x, weights), a.dtype)


@imports("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only what is gathered is decoded. An index that is out of range is an error, as it is for Gather."""
    gathered, blocked = builder.axis_of(data, gather_axis), builder.axis_of(data, quantize_axis)
    if data.dtype != UINT8:
        bits = 8
    if block_size < 0 or scales.rank != data.rank or (bits < 8 and gathered == data.rank - 1):
        raise ModelError(f"{data.type} cannot be gathered from with {scales.type} for blocks of {block_size}")
    shape = (*data.shape[:-1], data.shape[-1] * (8 // bits))
    size = block_size or shape[blocked]
    blocks = symbols.ceiling_quotient(shape[blocked], size)
    builder.active().equal(scales.shape[blocked], blocks, "the numbers of scales and of blocks")
    rows = builder.reshape(builder.cast(indices, INT64), (indices.tensor.count,))

    def taken(x: Value, places: Value, count: symbols.Size) -> Value:
        result = builder.gather(x, places, gathered)
        return packed.unpacked(result, count, bits) if bits < 8 and x.dtype == UINT8 else result

    def factors(x: Value) -> Value:
        """One for each gathered element."""
        if blocked == gathered:
            return builder.cast(taken(x, (rows % shape[blocked]) / size, scales.shape[-1]), FLOAT32)
        x = builder.cast(x if x.shape[gathered] == 1 != shape[gathered] else taken(x, rows, scales.shape[-1]), FLOAT32)
        spread = builder.expand(builder.unsqueeze(x, blocked + 1), replace_axis(x.shape, blocked, blocks, size))
        whole = builder.reshape(spread, replace_axis(x.shape, blocked, blocks * size))
        return builder.narrow(whole, blocked, 0, shape[blocked])

    zeros = factors(zero_points) if zero_points else 2 ** (bits - 1) if data.dtype == UINT8 else 0
    weights = (builder.cast(taken(data, rows, shape[-1]), FLOAT32) - zeros) * factors(scales)
    return builder.narrowed(builder.reshape(weights, replace_axis(shape, gathered, *indices.shape)), scales.dtype)

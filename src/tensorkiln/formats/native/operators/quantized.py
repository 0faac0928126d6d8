"""Operators on integer codes. Blocks are as `rounding.quantize_rows` gives them."""

from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import quantization
from tensorkiln.composites.weights import ggml, packed
from tensorkiln.formats.native.table import entry
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, UINT8, named_dtype

Bits = Literal[4, 8]
Ggml = Literal[
    "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q8_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "kiln4"
]


@entry(role="quantized")
def quantize(x: Value, scale: Value, zero_point: Value) -> Value:
    """The parameters broadcast, and the zero point has the result's type."""
    return builder.quantize(builder.cast(x, FLOAT32), scale, zero_point)


@entry(role="quantized")
def dequantize(codes: Value, scale: Value, zero_point: Value, *, dtype: str = "float32") -> Value:
    """The parameters broadcast."""
    return builder.narrowed(builder.dequantize(codes, scale, zero_point), named_dtype(dtype))


@entry(role="quantized")
def quantize_dynamically(x: Value) -> list[Value]:
    return quantization.quantize_dynamically(builder.cast(x, FLOAT32))


@entry(role="quantized")
def integer_matmul(left: Value, right: Value, left_zero_point: Value) -> Value:
    return quantization.integer_matmul(left, right, left_zero_point)


@entry(role="quantized")
def dequantize_blocks(
    codes: Value, scales: Value, *, bits: Bits, block_size: int, extent: int, axis: int, dtype: str = "float32"
) -> Value:
    """The first `extent` weights of each row, whose axis then moves to `axis`."""
    levels = builder.reshape(packed.unpacked(codes, block_size, bits), (*codes.shape[:-2], -1))
    levels, scales = (builder.move_axis(x, -1, axis) for x in (builder.narrow(levels, -1, 0, extent), scales))
    parameters = scales, builder.tensor(2 ** (bits - 1), UINT8)
    weights = quantization.by_granularity(builder.dequantize, levels, parameters, axis, block_size)
    return builder.narrowed(weights, named_dtype(dtype))


@entry(role="quantized")
def block_linear(x: Value, codes: Value, scales: Value, *, bits: Bits, may_round: bool = False) -> Value:
    """As `linear`. With `may_round`, the data may be rounded to bytes."""
    zeros = builder.full((1, 1), 2 ** (bits - 1), FLOAT32)
    return builder.narrowed(
        packed.block_linear(builder.widened(x), codes, scales, zeros, bits, may_round=may_round), x.dtype
    )


@entry(role="quantized")
def block_gather(codes: Value, scales: Value, indices: Value, *, bits: Bits, extent: int) -> Value:
    """The first `extent` weights of the chosen rows, of which no other is decoded."""
    zeros = builder.tensor([2 ** (bits - 1)], FLOAT32)
    rows = packed.decoded(builder.gather(codes, indices), builder.gather(scales, indices), zeros, bits)
    return builder.narrow(rows, -1, 0, extent)


@entry(role="quantized")
def ggml_linear(x: Value, payload: Value, *, format: Ggml) -> Value:
    """As `linear`, with a row of whole blocks for each output. The data is rounded to bytes, in the same blocks."""
    return ggml.ggml_linear(x, payload, format)


@entry(role="quantized")
def ggml_gather(payload: Value, indices: Value, *, format: Ggml, extent: int) -> Value:
    """As `block_gather`."""
    return builder.narrow(ggml.decode_rows(builder.gather(payload, indices), format), -1, 0, extent)

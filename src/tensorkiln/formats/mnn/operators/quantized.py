"""Between floats and int8 codes."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites import quantization
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.mnn.operators.functions import by_channel
from tensorkiln.formats.mnn.table import Layout, imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT8, INT32, UINT8

Floats = tuple[float, ...]
_SHIFT = 128  # from signed codes to unsigned ones


@imports("dequantize", role="quantized")
def dequantize(codes: Value, scale: Value, zero_point: Value) -> Value:
    if codes.dtype != zero_point.dtype:
        raise UnsupportedError(f"data of {codes.dtype} in the place of codes: MNN's converter has lost a scale")
    return builder.dequantize(codes, scale, zero_point)


@imports("affine", role="quantized")
def affine(codes: Value, scale: Value, offset: Value) -> Value:
    """For weights among whose codes none stands for zero."""
    return builder.cast(codes, FLOAT32) * scale + offset


@imports("quantize", role="quantized")
def quantize(x: Value, *, scale: float, zero_point: int, lowest: int, highest: int) -> Value:
    x = x if lowest == -128 else builder.maximum(x, (lowest - zero_point) * scale)
    x = x if highest == 127 else builder.minimum(x, (highest - zero_point) * scale)
    return builder.quantize(x, builder.tensor(scale, FLOAT32), builder.tensor(zero_point, INT8))


@imports("round", role="quantized")
def round_(x: Value, *, scale: float, zero_point: int, lowest: int, highest: int) -> Value:
    """Data that comes as codes is only dequantised. Sizes and indices stay as they are."""
    if x.dtype == INT32:
        return x
    codes = quantize(x, scale=scale, zero_point=zero_point, lowest=lowest, highest=highest) if x.dtype == FLOAT32 else x
    return dequantize(codes, builder.tensor(scale, FLOAT32), builder.tensor(zero_point, INT8))


def _factors(numbers: Floats, x: Value, layout: Layout) -> Value:
    """One for the tensor, or one for each channel."""
    if len(set(numbers)) == 1:
        return builder.tensor(numbers[0], FLOAT32)
    return by_channel(builder.tensor(np.array(numbers, FLOAT32)), x, layout)


@imports("FloatToInt8", role="quantized")
def float_to_int8(
    x: Value,
    *,
    tensor_scale: Floats,
    zero_point: int,
    float_zeros: Floats,
    clamp_min: int,
    clamp_max: int,
    layout: Layout,
) -> Value:
    """Its scales multiply."""
    bounds, zeros = {"lowest": clamp_min, "highest": clamp_max}, float_zeros or (zero_point,)
    if len(set(tensor_scale)) == len(set(zeros)) == 1 and tensor_scale[0] > 0 and zeros[0] in range(-128, 128):
        return quantize(x, scale=1 / tensor_scale[0], zero_point=int(zeros[0]), **bounds)
    steps = x * _factors(tensor_scale, x, layout) + _factors(zeros, x, layout)
    return quantize(steps, scale=1.0, zero_point=0, **bounds)


@imports("Int8ToFloat", role="quantized", ignores=("clamp_min", "clamp_max"))
def int8_to_float(x: Value, *, tensor_scale: Floats, zero_point: int, float_zeros: Floats, layout: Layout) -> Value:
    """The zero point is a signed code, even for unsigned data."""
    zeros = tuple(zero + _SHIFT * (x.dtype == UINT8) for zero in float_zeros or (zero_point,))
    scales = _factors(tensor_scale, x, layout)
    if len(set(zeros)) == 1 and x.dtype.itemsize == 1 and zeros[0] - _SHIFT * (x.dtype == UINT8) in range(-128, 128):
        return builder.dequantize(x, scales, builder.tensor(int(zeros[0]), x.dtype))
    return (builder.cast(x, FLOAT32) - _factors(zeros, x, layout)) * scales


@imports("EltwiseInt8", role="quantized")
def add_codes(
    a: Value,
    b: Value,
    *,
    type: Literal["SUM"],
    first: Mapping[str, Any],
    second: Mapping[str, Any],
    result: Mapping[str, Any],
    layout: Layout,
) -> Value:
    a, b = (
        int8_to_float(x, tensor_scale=form["tensor_scale"], zero_point=0, float_zeros=(), layout=layout)
        for x, form in ((a, first), (b, second))
    )
    scales = result["tensor_scale"]
    return float_to_int8(
        a + b, tensor_scale=scales, zero_point=0, float_zeros=(), clamp_min=-127, clamp_max=127, layout=layout
    )


@imports("DynamicQuant", role="quantized")
def quantize_dynamically(x: Value) -> list[Value]:
    """Signed codes, with their scale and their zero point as floats."""
    codes, scale, zero_point = quantization.quantize_dynamically(x)
    return [builder.bitcast(codes, INT8) ^ np.array(-_SHIFT, INT8), scale, builder.cast(zero_point, FLOAT32) - _SHIFT]

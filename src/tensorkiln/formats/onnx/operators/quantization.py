"""Linear quantisation, and products of quantised matrices."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from tensorkiln import compose
from tensorkiln.compose.narrow_floats import converted, decoded
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.dtypes import dtype_of
from tensorkiln.formats.onnx.table import imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, FLOAT64, INT8, INT32, UINT8, DType, is_float, is_integer
from tensorkiln.ops.movement import replace_axis


def _quantized(
    x: Value, scale: Value, zero_point: Value, *, saturate: bool = True, precision: DType = FLOAT32
) -> Value:
    """The operands broadcast. `precision` is the type of the division."""
    if precision == FLOAT32:
        x, scale = converted(x, FLOAT32), converted(scale, FLOAT32)
    else:
        x, scale = (compose.widened(converted(value, precision)) for value in (x, scale))
        x, scale = compose.cast(x / scale, precision), compose.tensor(1.0)
    if is_integer(zero_point.dtype):
        whole = compose.elementwise("round", x) if x.dtype == FLOAT64 else x
        return compose.quantize(compose.cast(whole, FLOAT32), scale, zero_point)
    x = compose.widened(x)
    steps = x / compose.cast(scale, x.dtype) + converted(zero_point, x.dtype)
    return converted(steps, zero_point.dtype, saturate=saturate)


def _dequantized(x: Value, scale: Value, zero_point: Value) -> Value:
    """Float32. The operands broadcast."""
    if is_integer(x.dtype):
        return compose.dequantize(x, converted(scale, FLOAT32), zero_point)
    return (decoded(x) - decoded(zero_point)) * converted(scale, FLOAT32)


def _is_single(parameter: Value) -> bool:
    return parameter.tensor.count == 1


def _by_granularity(
    formula: Callable[..., Value], x: Value, parameters: tuple[Value, Value], axis: int, block_size: int
) -> Value:
    """Applies the formula with a scale and a zero point for the tensor, for each slice, or for each block."""
    if block_size < 0:
        raise ModelError(f"the block size {block_size} is negative")
    if all(map(_is_single, parameters)) or x.rank == 0:
        return formula(x, *(compose.reshape(parameter, ()) for parameter in parameters))
    axis = 0 if x.rank == 1 else compose.axis_of(x, axis)
    extent = x.shape[axis]
    if not block_size:
        if any(parameter.rank > 1 for parameter in parameters):
            raise ModelError("a scale or a zero point of rank 2 or more needs a block size")
        return formula(x, *(compose.along(parameter, axis, x.rank) for parameter in parameters))
    blocks = symbols.ceiling_quotient(extent, block_size)
    whole = blocks * block_size == extent

    def spread(parameter: Value) -> Value:
        if parameter.rank == 0:
            return parameter
        expected = replace_axis(x.shape, axis, blocks)
        compose.builder().same_shape(parameter.shape, expected, "a scale or a zero point and the blocks")
        if whole:
            return compose.unsqueeze(parameter, axis + 1)
        return compose.gather(parameter, compose.iota(extent) / block_size, axis)

    split = compose.reshape(x, replace_axis(x.shape, axis, blocks, block_size)) if whole else x
    return compose.reshape(formula(split, *map(spread, parameters)), x.shape)


def _zero(dtype: DType) -> Value:
    return Value.of(np.zeros((), dtype))


@imports("QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1, 10, 11, 16] = 0,
    saturate: int = 1,
    opset: int,
) -> Value:
    """From opset 23, the scale's type is that of the division unless `precision` names another."""
    if zero_point is None:
        zero_point = _zero(dtype_of(output_dtype) if output_dtype else UINT8)
    if output_dtype and dtype_of(output_dtype) != zero_point.dtype:
        raise ModelError(f"the output type is {dtype_of(output_dtype)} but the zero point is {zero_point.dtype}")
    implied = scale.dtype if opset >= 23 and is_float(scale.dtype) and scale.dtype.itemsize > 1 else FLOAT32
    formula = partial(_quantized, saturate=bool(saturate), precision=dtype_of(precision) if precision else implied)
    return _by_granularity(formula, x, (scale, zero_point), axis, block_size)


@imports("DequantizeLinear")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10, 16] = 0,
) -> Value:
    if not output_dtype and scale.dtype.itemsize == 1:
        raise ModelError(f"a {scale.dtype} scale needs an output type")
    result = _by_granularity(_dequantized, x, (scale, zero_point or _zero(x.dtype)), axis, block_size)
    return compose.narrowed(result, dtype_of(output_dtype) if output_dtype else scale.dtype)


@imports("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    lowest = compose.minimum(compose.reduce("minimum", x, range(x.rank), keep=False), 0)
    highest = compose.maximum(compose.reduce("maximum", x, range(x.rank), keep=False), 0)
    scale = compose.where(compose.equal(lowest, highest), 1, (highest - lowest) / 255)
    zero_point = compose.quantize(-lowest, scale, _zero(UINT8))
    return [compose.quantize(x, scale, zero_point), scale, zero_point]


def _by_row(parameter: Value) -> Value:
    return compose.unsqueeze(parameter, 1) if parameter.rank == 1 and not _is_single(parameter) else parameter


def _offset(zero_point: Value | None) -> Value | None:
    """Int32, or None for one that is known to be zero."""
    if zero_point is None or (zero_point.constant is not None and not zero_point.constant.any()):
        return None
    return compose.cast(zero_point, INT32)


@imports("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None) -> Value:
    """Zero points become corrections from row and column sums, so that the product stays one of bytes."""
    if not {a.dtype, b.dtype} <= {INT8, UINT8}:
        raise ModelError(f"{a.type} and {b.type} are not both bytes")
    if b.rank == 1:
        return compose.squeeze(matmul_integer(a, compose.unsqueeze(b, 1), a_zero_point, b_zero_point), -1)
    if a.rank == 1:
        return compose.squeeze(matmul_integer(compose.unsqueeze(a, 0), b, a_zero_point, b_zero_point), -2)
    result, a_offset, b_offset = compose.matmul(a, b), _offset(a_zero_point), _offset(b_zero_point)
    if a_offset is not None:
        columns = compose.reduce("add", compose.cast(b, INT32), [-2])
        result = result - _by_row(a_offset) * (columns if b_offset is None else columns - b_offset * b.shape[-2])
    if b_offset is not None:
        result = result - compose.reduce("add", compose.cast(a, INT32), [-1]) * b_offset
    return result


@imports("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    scale: Value,
    zero_point: Value,
) -> Value:
    left = _dequantized(a, _by_row(a_scale), _by_row(a_zero_point))
    product = compose.matmul(left, _dequantized(b, b_scale, b_zero_point))
    return _quantized(product, compose.reshape(scale, ()), compose.reshape(zero_point, ()))

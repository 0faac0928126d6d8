"""Convolutions, pools and the fully connected layer."""

import operator
import struct
from dataclasses import dataclass
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import windows
from tensorkiln.composites.windows import window_over
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.importer import Attributes
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import is_float
from tensorkiln.ops.packed import GgmlMatMul
from tensorkiln.ops.windows import Window

Padding = Literal["SAME", "VALID"]

_C_PADDINGS: dict[int, Padding] = {1: "SAME", 2: "VALID"}


def require_real(*operands: Value | None) -> None:
    if plain := [x.dtype for x in operands if x and not is_float(x.dtype)]:
        raise UnsupportedError(f"operands of {plain[0]} that have no scale")


@dataclass(frozen=True, kw_only=True)
class _Sliding(Attributes):
    padding: Padding
    stride_h: int
    stride_w: int
    dilation_h_factor: int
    dilation_w_factor: int


def _convolve(x: Value, weights: Value, bias: Value | None, sliding: _Sliding) -> Value:
    require_real(x, weights, bias)
    strides, dilations = (sliding.stride_h, sliding.stride_w), (sliding.dilation_h_factor, sliding.dilation_w_factor)
    window = window_over(x.shape, sliding.padding, weights.shape[:-2], strides, dilations)
    channels, depth = builder.fixed((x.shape[-1], weights.shape[-2]))
    return windows.conv(x, weights, window, channels // depth, bias)


@imports("CONV_2D")
def conv(x: Value, weights: Value, bias: Value | None = None, *, sliding: _Sliding) -> Value:
    return _convolve(x, builder.transpose(weights, (1, 2, 3, 0)), bias, sliding)


@imports("DEPTHWISE_CONV_2D", ignores=("depth_multiplier",))
def depthwise_conv(x: Value, weights: Value, bias: Value | None = None, *, sliding: _Sliding) -> Value:
    """The multiplier follows from the shapes; the option is often wrong."""
    return _convolve(x, builder.transpose(weights, (1, 2, 0, 3)), bias, sliding)


def conv_transpose_to(shape: Shape, x: Value, weights: Value, bias: Value | None, window: Window) -> Value:
    require_real(x, weights, bias)
    return windows.conv_transpose_to(shape, x, weights, window, bias)


@imports("TRANSPOSE_CONV")
def transpose_conv(
    shape: Value, weights: Value, x: Value, bias: Value | None = None, *, padding: Padding, stride_h: int, stride_w: int
) -> Value:
    sizes, weights = builder.sizes(shape), builder.transpose(weights, (1, 2, 3, 0))
    window = window_over(sizes, padding, weights.shape[:2], (stride_h, stride_w))
    return conv_transpose_to(sizes, x, weights, bias, window)


@imports("Convolution2DTransposeBias", custom=True)
def transpose_conv_with_bias(
    x: Value, weights: Value, bias: Value, *, custom_options: bytes, output_tensors: tuple[Tensor]
) -> Value:
    """MediaPipe's. Its options are a C structure: the padding, then the strides.

    Several sizes convolve to the input's, so the declared one counts, if it is among them.
    """
    if len(custom_options) < 12 or (fields := struct.unpack_from("<3i", custom_options))[0] not in _C_PADDINGS:
        raise ModelError(f"its options are {custom_options[:12]!r}")
    weights, padding, strides = builder.transpose(weights, (1, 2, 3, 0)), _C_PADDINGS[fields[0]], (fields[2], fields[1])
    plain, spatial = window_over(x.shape, "VALID", weights.shape[:2], strides), x.shape[1:3]
    sizes = (
        tuple(map(operator.mul, spatial, strides)) if padding == "SAME" else windows.transposed_extents(plain, spatial)
    )
    declared = output_tensors[0].shape
    if len(declared) == 4 and window_over(declared, padding, plain.taps, strides).positions(declared[1:3]) == spatial:
        sizes = declared[1:3]
    shape = (x.shape[0], *sizes, weights.shape[3])
    return conv_transpose_to(shape, x, weights, bias, window_over(shape, padding, plain.taps, strides))


@imports("MAX_POOL_2D")
def max_pool(
    x: Value, *, padding: Padding, stride_h: int, stride_w: int, filter_height: int, filter_width: int
) -> Value:
    return windows.max_pool(x, window_over(x.shape, padding, (filter_height, filter_width), (stride_h, stride_w)))


@imports("AVERAGE_POOL_2D")
def average_pool(
    x: Value, *, padding: Padding, stride_h: int, stride_w: int, filter_height: int, filter_width: int
) -> Value:
    require_real(x)
    window = window_over(x.shape, padding, (filter_height, filter_width), (stride_h, stride_w))
    return windows.mean_pool(x, window)


@imports("L2_POOL_2D")
def l2_pool(
    x: Value, *, padding: Padding, stride_h: int, stride_w: int, filter_height: int, filter_width: int
) -> Value:
    require_real(x)
    window = window_over(x.shape, padding, (filter_height, filter_width), (stride_h, stride_w))
    wide = builder.widened(x)
    return builder.sqrt(windows.average_pool(wide * wide, window))


@imports("FULLY_CONNECTED", packed=1)
def fully_connected(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    weights_format: Literal["DEFAULT"] = "DEFAULT",
    keep_num_dims: bool = False,
    input_tensors: tuple[Tensor, ...],
) -> Value:
    declared = input_tensors[1]
    is_packed = declared.is_packed(weights.dtype)
    require_real(x, None if is_packed else weights, bias)
    depth = declared.shape[-1] if is_packed else weights.shape[-1]
    rows = builder.widened(x if keep_num_dims else builder.reshape(x, (-1, depth)))
    if is_packed and declared.blocks:
        builder.active().equal(rows.shape[-1], depth, "the inner sizes of a matrix product")
        result = declared.blocks.linear(rows, weights)
    elif format := declared.block_format(weights.dtype):
        result = builder.apply(GgmlMatMul(format), rows, weights)
    else:
        result = builder.matmul(rows, builder.transpose(builder.widened(weights), (1, 0)))
    return result if bias is None else result + builder.reshape(builder.widened(bias), result.shape[-1:])

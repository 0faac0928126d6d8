"""Batched products, convolutions of volumes, and normalisations across channels."""

from dataclasses import dataclass

from tensorkiln import builder
from tensorkiln.composites import normalization, windows
from tensorkiln.composites.reductions import l2_norm
from tensorkiln.composites.windows import window_over
from tensorkiln.formats.importer import Attributes
from tensorkiln.formats.tflite.operators.convolutions import Padding, conv_transpose_to, require_real
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ops.windows import Window

_LEAST_NORM = 1e-6


@imports("BATCH_MATMUL")
def batch_matmul(a: Value, b: Value, *, adjoint_lhs: bool = False, adjoint_rhs: bool = False) -> Value:
    left, right = (
        builder.move_axis(x, -2, -1 if adjoint else -2) for x, adjoint in ((a, adjoint_lhs), (b, adjoint_rhs))
    )
    return builder.matmul(builder.widened(left), builder.widened(right))


@dataclass(frozen=True, kw_only=True)
class _Sliding(Attributes):
    padding: Padding
    stride_d: int
    stride_h: int
    stride_w: int
    dilation_d_factor: int
    dilation_h_factor: int
    dilation_w_factor: int

    def window(self, shape: symbols.Shape, weights: Value) -> Window:
        strides = self.stride_d, self.stride_h, self.stride_w
        dilations = self.dilation_d_factor, self.dilation_h_factor, self.dilation_w_factor
        return window_over(shape, self.padding, weights.shape[:-2], strides, dilations)


@imports("CONV_3D")
def conv(x: Value, weights: Value, bias: Value | None = None, *, sliding: _Sliding) -> Value:
    require_real(x, weights, bias)
    return windows.conv(x, weights, sliding.window(x.shape, weights), bias=bias)


@imports("CONV_3D_TRANSPOSE")
def transpose_conv(shape: Value, weights: Value, x: Value, bias: Value | None = None, *, sliding: _Sliding) -> Value:
    sizes = builder.sizes(shape)
    return conv_transpose_to(sizes, x, builder.move_axis(weights, -2, -1), bias, sliding.window(sizes, weights))


@imports("LOCAL_RESPONSE_NORMALIZATION")
def local_response_norm(x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    require_real(x)
    reach = min(radius, symbols.upper_bound(x.shape[-1]))
    return normalization.local_response_norm(x, -1, 2 * reach + 1, bias, alpha, beta)


@imports("L2_NORMALIZATION")
def l2_normalize(x: Value) -> Value:
    require_real(x)
    wide = builder.widened(x)
    return wide / builder.maximum(l2_norm(wide, [-1]), _LEAST_NORM)

"""Folds what surrounds a convolution or a matrix product into its weights and its window."""

from dataclasses import replace

import numpy as np

from tensorkiln import builder
from tensorkiln.ir.graph import Value
from tensorkiln.ir.operator import Operator
from tensorkiln.ir.types import FLOAT32, INT32, INT64, Array, is_float
from tensorkiln.ops.elementwise import Cast
from tensorkiln.ops.matmul import MatMul, sums_exactly
from tensorkiln.ops.movement import Pad, Reshape
from tensorkiln.ops.windows import Conv, ConvTranspose
from tensorkiln.passes.driver import RulePass
from tensorkiln.passes.matching import X, named, node, number, result, such_that

WEIGHTS = RulePass("weights")


def summed_axes(operator: MatMul | Conv, weights: Array) -> tuple[int, ...]:
    return tuple(range(weights.ndim - 1)) if isinstance(operator, Conv) else (weights.ndim - 2,)


def _is_finite_row(x: Value) -> bool:
    is_row = x.rank and x.constant is not None and x.constant.size == x.shape[-1]
    return bool(is_row and is_float(x.dtype) and np.isfinite(np.asarray(x.constant)).all())


_ROW = such_that(_is_finite_row)
_BIAS, _OWN_CONSTANT = _ROW & named("bias"), such_that(lambda x: x.constant is not None and len(x.users) == 1)
_LAYER = node(Conv | ConvTranspose | MatMul, X, _OWN_CONSTANT & named("weights"), name="layer")


def _loses_nothing(weights: Array | None, scaled: Array | None) -> bool:
    """Scaled weights could overflow, be subnormal, or no longer give the exact sums that a model may count on."""
    if weights is None or scaled is None:
        return False
    sizes = np.abs(scaled)
    is_subnormal = (sizes < np.finfo(sizes.dtype).smallest_normal) & (weights != 0)
    return bool(np.isfinite(sizes).all() and not is_subnormal.any()) and not sums_exactly(weights)


@WEIGHTS.rewrites((_LAYER + _BIAS | _LAYER) * (_ROW & named("scale")))
def scale_into_weights(
    layer: Operator, x: Value, weights: Value, scale: Value, bias: Value | None = None
) -> Value | None:
    """With `merge_biases`, this folds a batch norm."""
    if weights.shape[-1] != result().shape[-1]:
        return None
    folded = weights * builder.reshape(scale, (-1,))
    if not _loses_nothing(weights.constant, folded.constant):
        return None
    product = builder.apply(layer, x, folded)
    return product if bias is None else product + bias * scale


@WEIGHTS.rewrites((_LAYER & named("product")) + _BIAS + (_ROW & named("other")))
def merge_biases(product: Value, bias: Value, other: Value) -> Value:
    return product + (bias + other)


@WEIGHTS.rewrites(node(Conv, node(Pad, X, number("fill"), name="pad"), named("weights")))
def padding_into_window(operator: Conv, pad: Pad, x: Value, fill: float, weights: Value) -> Value | None:
    if fill != operator.fill or any(widths[axis] != 0 for widths in (pad.before, pad.after) for axis in (0, -1)):
        return None
    before = tuple(a + b for a, b in zip(operator.window.before, pad.before[1:-1], strict=True))
    after = tuple(a + b for a, b in zip(operator.window.after, pad.after[1:-1], strict=True))
    return builder.apply(replace(operator, window=replace(operator.window, before=before, after=after)), x, weights)


_IS_HOT = node("equal", X, such_that(lambda x: x.constant is not None) & named("classes"))
_HOT = node(Cast, _IS_HOT) | node("where", _IS_HOT, 1, 0)
_HOT_ROWS = node(Reshape, _HOT, test=lambda reshape, hot: reshape.shape[-1:] == hot.shape[-1:])


@WEIGHTS.rewrites(node(MatMul, (_HOT | _HOT_ROWS) & named("hot"), _OWN_CONSTANT & named("weights")))
def look_up_one_hot(x: Value, classes: Value, hot: Value, weights: Value) -> Value | None:
    """As JAX and TensorFlow write an embedding. An index that is no class gets a row of zeros."""
    table, count = np.asarray(weights.constant), weights.shape[-2]
    if x.shape[-1] != 1 or x.dtype not in (INT32, INT64) or table.dtype != FLOAT32 or not np.isfinite(table).all():
        return None
    if (
        classes.shape[-1] != count
        or table.size != count * table.shape[-1]
        or not np.array_equal(np.asarray(classes.constant).ravel(), range(table.shape[-2]))
    ):
        return None
    rows = np.pad(table.reshape(table.shape[-2:]), [(0, 1), (0, 0)])
    index = builder.where((x >= 0) & (x < count), x, builder.tensor(count, x.dtype))
    return builder.gather(Value.of(rows), builder.reshape(index, hot.shape[:-1]), 0)

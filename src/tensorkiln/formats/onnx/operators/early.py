"""The first versions of operators whose form changed later, and the experimental operators of early converters."""

from typing import Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites import activations, normalization
from tensorkiln.composites.indexing import tile
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.dtypes import dtype_of
from tensorkiln.formats.onnx.operators import casts, products, resize, shapes
from tensorkiln.formats.onnx.table import imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import FLOAT32, INT64
from tensorkiln.ops.movement import replace_axis


@imports("Cast")
def cast(x: Value, *, to: str | int) -> Value:
    """Exporters wrote the type's number before the standard asked for it."""
    if isinstance(to, str):
        import onnx  # which no other saved model needs

        to = int(onnx.TensorProto.DataType.Value(to.upper()))
    return casts.cast(x, to=to)


@imports("Pad")
def pad(x: Value, *, paddings: tuple[int, ...], mode: shapes.PadMode = "constant", value: float = 0.0) -> Value:
    return shapes.pad(x, paddings, value, mode=mode)


@imports("Selu")
def selu(x: Value, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Value:
    return activations.selu(x, alpha, gamma)


@imports("Tile")
def tile_along(x: Value, tiles: Value, axis: Value | None = None) -> Value:
    """Without an axis, it has the later form."""
    repeats = builder.sizes(builder.cast(tiles, INT64))
    if axis is not None:
        [place] = builder.axes_of(x, builder.cast(axis, INT64))
        repeats = replace_axis((1,) * x.rank, place, builder.size(repeats))
    return tile(x, repeats)


@imports("Upsample")
def upsample(
    x: Value,
    *,
    height_scale: float | None = None,
    width_scale: float | None = None,
    scales: tuple[float, ...] = (),
    mode: resize.UpsampleMode = "nearest",
) -> Value:
    """Exporters wrote `scales` before the standard had it."""
    if height_scale is not None and width_scale is not None:
        scales = (1, 1, height_scale, width_scale)
    return resize.upsample(x, scales, mode=mode)


@imports("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value, *, across_channels: Literal[0, 1] = 0, normalize_variance: Literal[0, 1] = 1
) -> Value:
    axes = [axis for axis in range(x.rank) if across_channels or axis != 1]
    return normalization.mean_variance_norm(x, axes, 1e-9) if normalize_variance else x - builder.mean(x, axes)


@imports("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return activations.affine(x, alpha, beta)


@imports("Scale")
def scaled(x: Value, *, scale: float = 1.0) -> Value:
    return builder.narrowed(builder.widened(x) * scale, x.dtype)


@imports("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return activations.scaled_tanh(x, alpha, beta)


@imports("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return activations.parametric_softplus(x, alpha, beta)


@imports("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: tuple[float, ...] = ()) -> Value:
    result = builder.widened(x) * scale
    if bias:
        builder.active().equal(x.shape[1], len(bias), "the numbers of channels and of biases")
        result = result + builder.along(builder.tensor(np.array(bias, result.dtype)), 1, x.rank)
    return builder.narrowed(result, x.dtype)


@imports("Crop")
def crop(x: Value, *, border: tuple[int, ...] = (0, 0, 0, 0), scale: tuple[int, ...] = ()) -> Value:
    """`scale` is the height and the width that are kept, in place of the right and the bottom border."""
    if x.rank != 4 or len(border) != 4 or len(scale) not in (0, 2) or min(border + scale) < 0:
        raise ModelError(f"{x.type} cannot be cropped with the border {border} and the scale {scale}")
    left, top, right, bottom = border
    counts = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, count in zip((2, 3), (top, left), counts, strict=True):
        fits = symbols.less_equal(0, count) * symbols.less_equal(start + count, x.shape[axis])
        builder.require(fits, "{} elements from {} on do not lie within {}", count, start, x.shape[axis])
        x = builder.narrow(x, axis, start, count)
    return x


def _filled_shape(x: Value | None, shape: Shape, extra_shape: Shape, input_as_shape: int) -> Shape:
    return shape if x is None else (*(builder.sizes(x) if input_as_shape else x.shape), *extra_shape)


@imports("ConstantFill")
def constant_fill(
    x: Value | None = None,
    *,
    dtype: int = 1,
    value: float = 0.0,
    shape: tuple[int, ...] = (),
    extra_shape: tuple[int, ...] = (),
    input_as_shape: Literal[0, 1] = 0,
) -> Value:
    filler = builder.cast(builder.tensor(value, FLOAT32), dtype_of(dtype))
    return builder.full(_filled_shape(x, shape, extra_shape, input_as_shape), filler)


@imports("GivenTensorFill")
def given_tensor_fill(
    x: Value | None = None,
    *,
    values: tuple[float, ...] = (),
    shape: tuple[int, ...] = (),
    extra_shape: tuple[int, ...] = (),
    input_as_shape: Literal[0, 1] = 0,
) -> Value:
    return builder.reshape(Value.of(np.array(values, FLOAT32)), _filled_shape(x, shape, extra_shape, input_as_shape))


@imports("FC")
def fully_connected(x: Value, weights: Value, bias: Value, *, axis: int = 1, axis_w: int = 1) -> Value:
    rows, columns = shapes.flatten(x, axis=axis), shapes.flatten(weights, axis=axis_w)
    return builder.reshape(products.gemm(rows, columns, bias, transB=1, opset=1), (*x.shape[:axis], columns.shape[0]))


@imports("GRUUnit")
def gru_unit(previous: Value, gates: Value, lengths: Value, time: Value, *, drop_states: Literal[0, 1] = 0) -> Value:
    """The gates are the reset gate, which has been applied already, the update gate and the candidate."""
    _, update, candidate = builder.split(gates, -1, previous.shape[-1:] * 3)
    kept, is_running = builder.sigmoid(update), builder.along(builder.reshape(time, ()) < lengths, -2, previous.rank)
    state = previous * kept + builder.tanh(candidate) * (1 - kept)
    return builder.where(is_running, state, 0 if drop_states else previous)

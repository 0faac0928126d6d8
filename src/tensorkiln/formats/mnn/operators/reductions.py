"""Reductions and norms."""

from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import fourier, normalization, reductions, windows
from tensorkiln.formats.mnn.operators.functions import by_channel, truth
from tensorkiln.formats.mnn.table import Integers, Layout, imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT32
from tensorkiln.ops.elementwise import Pointwise
from tensorkiln.ops.reduction import Combiner, Reduce
from tensorkiln.ops.windows import Conv, Pool, Window

_COMBINERS: dict[str, Combiner] = {"SUM": "add", "PROD": "multiply", "MAXIMUM": "maximum", "MINIMUM": "minimum"}


@imports("Reduction")
def reduction(
    x: Value,
    given: Value | None = None,
    *,
    operation: Literal["SUM", "ASUM", "SUMSQ", "MEAN", "MAXIMUM", "MINIMUM", "PROD", "ANY", "ALL"],
    dims: Integers,
    keep_dims: bool,
) -> Value:
    """No axes means all."""
    axes = sorted(set(builder.axes_of(x, given or dims))) or range(x.rank)
    if operation in ("ANY", "ALL"):
        result = builder.reduce("maximum" if operation == "ANY" else "minimum", builder.cast(truth(x), INT32), axes)
    elif operation in _COMBINERS:
        result = builder.reduce(_COMBINERS[operation], x, axes)
    else:
        result = {"ASUM": reductions.l1_norm, "SUMSQ": reductions.sum_of_squares, "MEAN": builder.mean}[operation](
            x, axes
        )
    return result if keep_dims else builder.squeeze(result, axes)


@imports("CumSum")
def cumulative_sum(x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    return reductions.cumulative("add", x, *builder.axes_of(x, axis), exclusive=exclusive, reverse=reverse)


@imports("Softmax")
def softmax(x: Value, *, axis: int) -> Value:
    """The converter writes -1 for old ONNX's default, which means the channels of a classifier's one pixel."""
    is_one_pixel = axis == -1 and x.shape[2:] == (1, 1) and _comes_from_picture(x)
    return builder.softmax(x, 1 if is_one_pixel else axis)


def _comes_from_picture(x: Value) -> bool:
    """As the scores of an attention to one key do not."""
    while x.producer and (x.producer.operator.moves_data or isinstance(x.producer.operator, Pointwise)):
        x = x.producer.inputs[0]
    return x.producer is not None and isinstance(x.producer.operator, Conv | Pool | Reduce)


@imports("Moments")
def moments(x: Value, *, dims: Integers, keep_dims: bool) -> list[Value]:
    return [builder.squeeze(y, () if keep_dims else dims) for y in normalization.moments(x, dims)]


@imports("LayerNorm", stored=("gamma", "beta"))
def layer_norm(
    x: Value,
    gamma: Value | None = None,
    beta: Value | None = None,
    *,
    axes: Integers,
    epsilon: float,
    group: int,
    use_rms_norm: bool,
) -> Value:
    """Over as many last axes as are named, or over equal parts of each member of the batch."""
    rows = builder.reshape(x, (x.shape[0], group, -1)) if group > 1 else x
    last = range(-1 if group > 1 else -len(axes), 0)
    gamma, beta = (y and builder.reshape(y, rows.shape[last.start :]) for y in (gamma, beta))
    if not use_rms_norm:
        return builder.reshape(normalization.layer_norm(rows, gamma, beta, last, epsilon), x.shape)
    normal = normalization.rms_norm(rows, gamma, last, epsilon)
    return builder.reshape(normal if beta is None else normal + beta, x.shape)


@imports("BatchNorm", stored=("slope", "bias", "mean", "variance"))
def batch_norm(
    x: Value, slope: Value, bias: Value, mean: Value, variance: Value, *, epsilon: float, layout: Layout
) -> Value:
    slope, bias, mean, variance = (by_channel(y, x, layout) for y in (slope, bias, mean, variance))
    return normalization.batch_norm(x, slope, bias, mean, variance, epsilon)


@imports("LRN")
def local_response_norm(
    x: Value, *, region_type: Literal[0, 1], local_size: int, alpha: float, beta: float, bias: float, layout: Layout
) -> Value:
    """Across the channels, or with `region_type` over a square within each."""
    if not region_type:
        return normalization.local_response_norm(
            x, -1 if layout == "NHWC" else 1, local_size, bias, alpha / local_size, beta
        )
    picture = x if layout == "NHWC" else builder.channels_last(x)
    sums = windows.sum_pool(picture * picture, windows.same_padded(Window.plain((local_size,) * 2), picture.shape[1:3]))
    picture = picture * builder.elementwise("power", sums * (alpha / local_size**2) + bias, -beta)
    return picture if layout == "NHWC" else builder.channels_first(picture)


@imports("Normalize", stored=("scale",), ignores=("channel_shared",))
def normalize(
    x: Value, scale: Value, *, across_spatial: int, epsilon: float, layout: Literal["NCHW", "NC4HW4"]
) -> Value:
    squares = reductions.sum_of_squares(x, range(1, x.rank) if across_spatial else [1])
    return x / builder.sqrt(squares + epsilon) * by_channel(scale, x, layout)


@imports("Stft")
def short_time_dft(signal: Value, step: Value, window: Value, *, onesided: bool) -> Value:
    """The signal is [batch, samples, 1]."""
    signal = builder.unsqueeze(signal, 2) if signal.rank == 2 else signal
    return fourier.short_time_dft(signal, window.tensor.count, builder.size(step), window, onesided=onesided)

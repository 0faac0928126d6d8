"""Convolution and pooling of channels-last data. Weights are [*taps, input channels of a group, output channels]."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.builder.algebra import mean, reduce
from tensorkiln.builder.basics import apply, cast, clip, equal, fixed, maximum, narrowed, tensor, where, widened
from tensorkiln.builder.shapes import along, full, gather, iota, pad, reshape, transpose
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape, Size
from tensorkiln.ir.types import INT32, INT64, is_float, value_range
from tensorkiln.ops.windows import Conv, ConvTranspose, Pool, Window


def halves(totals: Shape, *, larger_first: bool = False) -> tuple[Shape, Shape]:
    """Shares each amount between the front and the back of its axis."""
    smaller = tuple(total // 2 for total in totals)
    larger = tuple(total - half for total, half in zip(totals, smaller, strict=True))
    return (larger, smaller) if larger_first else (smaller, larger)


def _reach(count: Size, stride: int, span: int) -> Size:
    """How many elements `count` consecutive windows cover."""
    return (count - 1) * stride + span


def same_padded(window: Window, spatial: Shape, *, larger_first: bool = False) -> Window:
    """The window with the least padding that gives `ceil(size / stride)` positions."""

    def total(size: Size, stride: int, span: int) -> Size:
        missing = _reach(symbols.ceiling_quotient(size, stride), stride, span) - size
        return 0 if span == 1 else missing if span >= stride else symbols.maximum(missing, 0)

    before, after = halves(tuple(map(total, spatial, window.strides, window.spans)), larger_first=larger_first)
    return replace(window, before=before, after=after)


def overhanging(window: Window) -> Window:
    """Pads so that the number of positions is rounded up, but none starts behind the data."""
    axes = zip(window.after, window.strides, window.spans, strict=True)
    return replace(window, after=tuple(symbols.minimum(after + stride - 1, span - 1) for after, stride, span in axes))


def _trimmed(window: Window, spatial: Shape) -> Window:
    """Without the padding that no position meets, where that is known."""

    def needed(size: Size, count: Size, before: Size, after: Size, stride: int, span: int) -> Size:
        missing = _reach(count, stride, span) - size - before
        return max(missing, 0) if isinstance(missing, int) else after

    axes = (spatial, window.positions(spatial), window.before, window.after, window.strides, window.spans)
    return replace(window, after=tuple(map(needed, *axes)))


def _biased(result: Value, bias: Value | None) -> Value:
    return result if bias is None else result + reshape(widened(bias), result.shape[-1:])


def conv(x: Value, weights: Value, window: Window, groups: int = 1, bias: Value | None = None) -> Value:
    return narrowed(_biased(apply(Conv(window, groups), widened(x), widened(weights)), bias), x.dtype)


def integer_conv(x: Value, x_zero: Value, weights: Value, weights_zero: Value, window: Window, groups: int) -> Value:
    """The int32 convolution of bytes less their zero points: one for `x`, and one or one an output for the weights."""
    x = pad(x, (0, *window.before, 0), (0, *window.after, 0), x_zero)
    unpadded = Conv(replace(window, before=(0,) * len(window.taps), after=(0,) * len(window.taps)), groups)
    result, outputs = apply(unpadded, x, weights), weights.shape[-1]
    offsets = cast(reshape(weights_zero, (-1,)), INT32)
    if offsets.constant is None or offsets.constant.any():
        sums = apply(unpadded, x, full((*weights.shape[:-1], groups), 1, weights.dtype))
        result = result - gather(sums, iota(outputs) / (outputs // groups), -1) * offsets
    totals = reduce("add", cast(weights, INT32) - offsets, range(weights.rank - 1))
    return result - totals * cast(reshape(x_zero, ()), INT32)


def transposed_extents(window: Window, spatial: Shape) -> Shape:
    """The sizes of a transposed convolution's result before any of it is cut."""
    return tuple(map(_reach, spatial, window.strides, window.spans))


def conv_transpose(x: Value, weights: Value, window: Window, groups: int = 1, bias: Value | None = None) -> Value:
    """The window's padding is cut from the result. Where it is negative, the result grows by the bias alone."""
    none = (0,) * len(window.taps)
    whole = apply(ConvTranspose(replace(window, before=none, after=none), groups), widened(x), widened(weights))
    front, back = ((0, *(-width for width in widths), 0) for widths in (window.before, window.after))
    return narrowed(_biased(pad(whole, front, back), bias), x.dtype)


def max_pool(x: Value, window: Window) -> Value:
    return apply(Pool("maximum", _trimmed(window, x.shape[1:-1])), x)


def sum_pool(x: Value, window: Window) -> Value:
    return apply(Pool("add", _trimmed(window, x.shape[1:-1])), x)


def average_pool(x: Value, window: Window, counted: Window | None = None) -> Value:
    """Of floats. The padding is left out of the divisor, but for as much of it as the window `counted` has."""
    total, spatial, clipped = sum_pool(widened(x), window), x.shape[1:-1], window
    if counted:
        spatial = tuple(a + size + b for a, size, b in zip(counted.before, spatial, counted.after, strict=True))
        before = tuple(a - b for a, b in zip(window.before, counted.before, strict=True))
        after = tuple(symbols.maximum(a - b, 0) for a, b in zip(window.after, counted.after, strict=True))
        clipped = replace(window, before=before, after=after)
    count = tensor(symbols.product(window.taps), total.dtype)
    if _trimmed(clipped, spatial).is_padded:
        count = maximum(sum_pool(full((1, *spatial, 1), 1, total.dtype), clipped), 1)
    return narrowed(total * (1 / count), x.dtype)


def mean_pool(x: Value, window: Window) -> Value:
    """As `average_pool`, but a window that is the whole image becomes a reduction."""
    is_whole = window.taps == x.shape[1:-1] == window.spans and not window.is_padded
    return mean(x, range(1, x.rank - 1)) if is_whole else average_pool(x, window)


def tap_positions(window: Window, spatial: Shape) -> list[Value]:
    """For each axis, the position of the input that each tap meets. They broadcast to [*positions, *taps]."""
    rank = len(spatial)
    return [
        along(iota(count) * window.strides[axis] - window.before[axis], axis, 2 * rank)
        + along(iota(window.taps[axis]) * window.dilations[axis], rank + axis, 2 * rank)
        for axis, count in enumerate(window.positions(spatial))
    ]


def positions_of_maxima(x: Value, maxima: Value, window: Window) -> Value:
    """Where `max_pool` first met each of its results, as a row-major position among the spatial axes."""
    spatial, rank = x.shape[1:-1], x.rank - 2
    flat, inside, clamped = tensor(0, INT64), tensor(True), []
    for size, positions in zip(spatial, tap_positions(window, spatial), strict=True):
        clamped.append(clip(positions, 0, size - 1))
        flat, inside = flat * size + positions, inside & equal(positions, clamped[-1])
    met = gather(x, clamped, 1)
    wins = equal(met, reshape(maxima, (*maxima.shape[:-1], *(1,) * rank, maxima.shape[-1])))
    if is_float(x.dtype):
        wins = wins | ~equal(met, met)
    never = value_range(INT64)[1]
    candidates = where(wins, reshape(where(inside, flat, never), (*flat.shape, 1)), never)
    first = reduce("minimum", candidates, range(1 + rank, 1 + 2 * rank), keep=False)
    return where(equal(first, never), -1, first)


def depth_to_space(x: Value, block: int, *, channels_outermost: bool = False) -> Value:
    """The channels hold [row, column, channel], or with `channels_outermost` [channel, row, column]."""
    batch, height, width, depth = x.shape
    channels = depth // (block * block)
    if channels_outermost:
        x = transpose(reshape(x, (batch, height, width, channels, block, block)), (0, 1, 4, 2, 5, 3))
    else:
        x = transpose(reshape(x, (batch, height, width, block, block, channels)), (0, 1, 3, 2, 4, 5))
    return reshape(x, (batch, height * block, width * block, channels))


def space_to_depth(x: Value, block: int, *, channels_outermost: bool = False) -> Value:
    """The inverse of `depth_to_space`."""
    batch, height, width, channels = x.shape
    x = reshape(x, (batch, height // block, block, width // block, block, channels))
    x = transpose(x, (0, 1, 3, 5, 2, 4) if channels_outermost else (0, 1, 3, 2, 4, 5))
    return reshape(x, (batch, height // block, width // block, channels * block * block))


def window_over(
    shape: Shape, padding: str, taps: Shape, strides: tuple[int, ...], dilations: tuple[int, ...] = ()
) -> Window:
    """The window over a tensor of the shape [batch, *spatial, channels]. It is padded only for "SAME"."""
    rank, fixed_taps = len(strides), fixed(taps)
    if len(shape) != rank + 2 or len(taps) != rank or min(fixed_taps + strides + dilations) < 1:
        raise ModelError(f"a window of {taps}, strides {strides} and dilations {dilations} does not fit {shape}")
    window = Window(fixed_taps, strides, dilations or (1,) * rank, (0,) * rank, (0,) * rank)
    return same_padded(window, shape[1:-1]) if padding == "SAME" else window


def conv_transpose_to(shape: Shape, x: Value, weights: Value, window: Window, bias: Value | None = None) -> Value:
    """The transpose of the convolution by `window` of a tensor of that shape."""
    extents = transposed_extents(window, x.shape[1:-1])
    after = tuple(full - size - before for full, size, before in zip(extents, shape[1:-1], window.before, strict=True))
    return conv_transpose(x, weights, replace(window, after=after), bias=bias)

"""The rules of products, windows and reductions."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorkiln import builder
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.layout import estimate
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import BOOL
from tensorkiln.ops.matmul import Attention, MatMul
from tensorkiln.ops.reduction import Cumulative, Normalize, Reduce, Softmax
from tensorkiln.ops.windows import Conv, ConvTranspose, ConvWeightGradient, Pool, Window
from tensorkiln.passes.differentiation.table import Step, rule

_MOST_JOINED_PIXELS = 512  # of an image, for a product over all images to be cut into parts that stay in the cache


def _swapped(x: Value) -> Value:
    return builder.move_axis(x, -1, -2)


@rule(MatMul)
def _matmul(step: Step) -> Value:
    (left, right), gradient = step.operands, step.gradient
    if step.at == 0:
        return builder.matmul(gradient, _swapped(right))
    if symbols.product(right.shape[:-2]) != 1:
        return builder.matmul(_swapped(left), gradient)
    rows, gradient = (builder.flatten(x, x.rank - 1) for x in (left, gradient))
    return builder.reshape(builder.matmul(_swapped(rows), gradient), right.shape)


@rule(Attention)
def _attention(step: Step) -> Value:
    """The scores are computed again, and are stored whole."""
    (queries, keys, values, *terms), attention = step.operands, step.operator
    scores = builder.matmul(queries, keys) * attention.scale
    for term in terms:
        scores = builder.where(term, attention.fill, scores) if term.dtype == BOOL else scores + term
    if attention.causal:
        count, positions = scores.shape[-2:]
        is_seen = builder.iota(positions) <= builder.unsqueeze(builder.iota(count) + (positions - count), 1)
        scores = builder.where(is_seen, scores, -float("inf"))
    weights = builder.softmax(scores, -1)
    if attention.zeroes_invalid_rows:
        weights = builder.where(builder.equal(weights, weights), weights, 0)
    if step.at == 2:
        return builder.matmul(_swapped(weights), step.gradient)
    gradient = _through_softmax(builder.matmul(step.gradient, _swapped(values)), weights, -1)
    for term in terms[max(step.at - 2, 0) :]:
        gradient = builder.where(term, 0, gradient) if term.dtype == BOOL else gradient
    if step.at > 2:
        return gradient
    gradient = gradient * attention.scale
    return builder.matmul(_swapped(queries), gradient) if step.at else builder.matmul(gradient, _swapped(keys))


def _through_softmax(gradient: Value, weights: Value, axis: int) -> Value:
    return weights * (gradient - builder.reduce("add", gradient * weights, [axis]))


@rule(Softmax)
def _softmax(step: Step) -> Value:
    if step.operator.logarithm:
        return step.gradient - builder.exp(step.y) * builder.reduce("add", step.gradient, [step.operator.axis])
    return _through_softmax(step.gradient, step.y, step.operator.axis)


@rule(Normalize)
def _normalize(step: Step) -> Value:
    axes, x, gradient = step.operator.axes, step.x, step.gradient
    if step.operator.centred:
        x, gradient = x - builder.mean(x, axes), gradient - builder.mean(gradient, axes)
    deviation = builder.sqrt(builder.mean(x * x, axes) + step.operator.epsilon)
    return (gradient - step.y * builder.mean(step.gradient * step.y, axes)) / deviation


@rule(Reduce, "add")
def _sum(step: Step) -> Value:
    return step.gradient


@rule(Reduce, "minimum", "maximum")
def _extreme(step: Step) -> Value:
    """Equal extremes share it."""
    hits = builder.cast(builder.equal(step.x, step.y), step.x.dtype)
    return hits * (step.gradient / builder.reduce("add", hits, step.operator.axes))


@rule(Reduce, "multiply")
def _product(step: Step) -> Value:
    """The product of the others, also beside a zero."""
    is_zero, axes = builder.equal(step.x, 0), step.operator.axes
    factors, zeros = builder.where(is_zero, 1, step.x), builder.cast(is_zero, step.x.dtype)
    others = builder.reduce("multiply", factors, axes) / factors
    return builder.where(zeros < builder.reduce("add", zeros, axes), 0, step.gradient * others)


@rule(Cumulative, "add")
def _running_sum(step: Step) -> Value:
    axis = step.operator.axis
    return builder.flip(builder.apply(step.operator, builder.flip(step.gradient, axis)), axis)


def _with_channels_swapped(weights: Value, groups: int) -> Value:
    """Those that lead back from a convolution's result to its data."""
    *taps, depth, columns = weights.shape
    rank = len(taps)
    split = builder.reshape(weights, (*taps, depth, groups, columns // groups))
    swapped = builder.transpose(split, (*range(rank), rank + 2, rank + 1, rank))
    return builder.reshape(swapped, (*taps, columns // groups, groups * depth))


def _unpadded(window: Window) -> Window:
    return replace(window, before=(0,) * len(window.taps), after=(0,) * len(window.taps))


def _padded(x: Value, window: Window, fill: float = 0) -> Value:
    return builder.pad(x, (0, *window.before, 0), (0, *window.after, 0), fill)


def _fitted(spread: Value, window: Window, shape: Shape) -> Value:
    """From the start of the padding, as far as the windows reached, to the data alone."""
    after = [
        size + before - own for size, before, own in zip(shape[1:-1], window.before, spread.shape[1:-1], strict=True)
    ]
    return builder.pad(spread, (0, *(-width for width in window.before), 0), (0, *after, 0))


def _weight_gradient(x: Value, gradient: Value, window: Window, groups: int) -> Value:
    apart = x.shape[-1] == groups > 1 or estimate(symbols.product(gradient.shape[1:-1])) > _MOST_JOINED_PIXELS
    parts = builder.apply(ConvWeightGradient(_unpadded(window), groups, apart), x, gradient)
    return builder.reduce("add", parts, [0], keep=False) if apart else builder.squeeze(parts, 0)


@rule(Conv)
def _conv(step: Step) -> Value:
    (x, weights), window, groups = step.operands, step.operator.window, step.operator.groups
    if step.at:
        return _weight_gradient(_padded(x, window, step.operator.fill), step.gradient, window, groups)
    back = _with_channels_swapped(weights, groups)
    before, after = (
        tuple(span - 1 - width for span, width in zip(window.spans, side, strict=True))
        for side in (window.before, window.after)
    )
    if max(window.strides) > 1 or any(symbols.lower_bound(width) < 0 for width in before + after):
        return _fitted(builder.apply(ConvTranspose(_unpadded(window), groups), step.gradient, back), window, x.shape)
    back = functools.reduce(builder.flip, [axis for axis, taps in enumerate(window.taps) if taps > 1], back)
    return builder.apply(Conv(replace(window, before=before, after=after), groups), step.gradient, back)


@rule(ConvTranspose)
def _conv_transpose(step: Step) -> Value:
    (x, weights), window, groups = step.operands, step.operator.window, step.operator.groups
    if step.at:
        return _with_channels_swapped(_weight_gradient(step.gradient, x, window, groups), groups)
    return builder.apply(Conv(window, groups), step.gradient, _with_channels_swapped(weights, groups))


@rule(Pool, "add", "maximum")
def _pool(step: Step) -> Value:
    """A window's first maximum gets all of it."""
    window, x, counts = step.operator.window, step.x, step.y.shape[1:-1]
    if step.operator.combiner == "add":
        if not window.is_padded and window.taps == x.shape[1:-1] and max(window.dilations) == 1:
            return step.gradient
        return _fitted(_overlapped(window, [step.gradient], lambda _, gradient: gradient), window, x.shape)
    padded, winners = _padded(x, window, -float("inf")), builder.tensor(-1, x.dtype)
    for number, tap in reversed(list(enumerate(itertools.product(*map(range, window.taps))))):
        axes = enumerate(zip(tap, window.dilations, window.strides, counts, strict=True), 1)
        seen = builder.take_ranges(
            padded, {axis: (own * gap, stride, count) for axis, (own, gap, stride, count) in axes}
        )
        winners = builder.where(builder.equal(seen, step.y), number, winners)

    def share(number: int, gradient: Value, winner: Value) -> Value:
        return builder.where(builder.equal(winner, number), gradient, 0)

    return _fitted(_overlapped(window, [step.gradient, winners], share), window, x.shape)


def _overlapped(window: Window, sources: Sequence[Value], share: Callable[..., Value]) -> Value:
    """Adds up, where each tap fell, its `share(number of the tap, *sources)`. The sources count as zeros outside.

    Each phase of the strides is a sum of shifted views, and the phases are then interleaved.
    """
    reaches = [(span - 1) // stride for span, stride in zip(window.spans, window.strides, strict=True)]
    (batch, *counts, channels), rank = sources[0].shape, len(reaches)
    lengths = [count + reach for count, reach in zip(counts, reaches, strict=True)]
    padded = [builder.pad(x, (0, *reaches, 0), (0, *reaches, 0)) for x in sources]
    terms: dict[tuple[int, ...], list[Value]] = {phase: [] for phase in itertools.product(*map(range, window.strides))}
    for number, tap in enumerate(itertools.product(*map(range, window.taps))):
        shifts, phase = zip(*map(divmod, map(operator.mul, tap, window.dilations), window.strides), strict=True)
        ranges = {axis + 1: (reaches[axis] - shifts[axis], 1, lengths[axis]) for axis in range(rank)}
        terms[phase].append(share(number, *(builder.take_ranges(x, ranges) for x in padded)))
    zeros = builder.full((batch, *lengths, channels), 0, sources[0].dtype)
    parts = [functools.reduce(operator.add, each) if each else zeros for each in terms.values()]
    parts = [builder.unsqueeze(part, list(range(2, 2 * rank + 1, 2))) for part in parts]
    for axis, stride in reversed(list(enumerate(window.strides))):
        parts = [builder.concat(parts[start : start + stride], 2 * axis + 2) for start in range(0, len(parts), stride)]
    return builder.reshape(parts[0], (batch, *map(operator.mul, lengths, window.strides), channels))

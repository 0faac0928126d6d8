"""Writes operators in terms of others, where a backend has no kernel for their form."""

from dataclasses import replace

import numpy as np

from tensorkiln import compose
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape
from tensorkiln.ops.movement import Expand, Reshape
from tensorkiln.ops.reduction import Normalize, Softmax
from tensorkiln.ops.windows import Conv, ConvTranspose, Window
from tensorkiln.passes.driver import RulePass, result, rule


def _reshaped(x: Value, *shape: symbols.Size) -> Value:
    return compose.apply(Reshape(shape), x)


def _interleaved(first: Shape, second: Shape) -> Shape:
    return tuple(size for pair in zip(first, second, strict=True) for size in pair)


def _are_last(x: Value, axes: tuple[int, ...]) -> bool:
    return all(axis in axes or size == 1 for axis, size in enumerate(x.shape) if axis > min(axes, default=x.rank))


@rule(Softmax)
def softmax_across_rows(operator: Softmax, x: Value) -> Value | None:
    if _are_last(x, (operator.axis,)):
        return None
    if operator.logarithm:
        rows = compose.softmax(compose.move_axis(x, operator.axis, -1), -1, logarithm=True)
        return compose.move_axis(rows, -1, operator.axis)
    powers = compose.exp(x - compose.reduce("maximum", x, [operator.axis]))
    return powers / compose.reduce("add", powers, [operator.axis])


@rule(Normalize)
def normalize_across_rows(operator: Normalize, x: Value) -> Value | None:
    if operator.axes and _are_last(x, operator.axes):
        return None
    mean = compose.mean(x, operator.axes)

    def deviation() -> Value:
        """Built anew for each use, so that each is fused and none is stored."""
        return x - mean if operator.centred else x

    squared = deviation()
    return deviation() * (1 / compose.sqrt(compose.mean(squared * squared, operator.axes) + operator.epsilon))


@rule(ConvTranspose)
def transposed_convolution_by_phases(operator: ConvTranspose, x: Value, weights: Value) -> Value:
    """One plain convolution gives every phase of the stride as channels, which are then interleaved."""
    window, groups, rank = operator.window, operator.groups, x.rank - 2
    depth, columns = weights.shape[-2], weights.shape[-1] // groups
    taps = tuple(-(-span // stride) for span, stride in zip(window.spans, window.strides, strict=True))
    weights = compose.pad(weights, (0,) * weights.rank, (1,) * rank + (0, 0))  # a zero tap for what the window skips
    for axis, (stride, dilation, span) in enumerate(zip(window.strides, window.dilations, window.spans, strict=True)):
        offsets = (np.arange(taps[axis])[::-1, None] * stride + np.arange(stride)).ravel()
        chosen = np.where((offsets % dilation == 0) & (offsets < span), offsets // dilation, -1)
        weights = compose.gather(weights, [compose.tensor(chosen)], axis)
    weights = _reshaped(weights, *_interleaved(taps, window.strides), depth, groups, columns)
    order = (*range(0, 2 * rank, 2), 2 * rank, 2 * rank + 1, *range(1, 2 * rank, 2), 2 * rank + 2)
    weights = _reshaped(
        compose.transpose(weights, order), *taps, depth, groups * columns * symbols.product(window.strides)
    )
    margins = tuple(count - 1 for count in taps)
    phases = compose.apply(Conv(Window(taps, (1,) * rank, (1,) * rank, margins, margins), groups), x, weights)
    batch, *spatial, _ = phases.shape
    phases = _reshaped(phases, batch, *spatial, groups, *window.strides, columns)
    order = (0, *(axis for place in range(1, rank + 1) for axis in (place, rank + 1 + place)), rank + 1, 2 * rank + 2)
    whole = [size * stride for size, stride in zip(spatial, window.strides, strict=True)]
    merged = _reshaped(compose.transpose(phases, order), batch, *whole, groups * columns)
    return compose.take_ranges(merged, {axis: (0, 1, size) for axis, size in enumerate(result().shape)})


@rule(Conv)
def repeat_channels_of_multiplied_depthwise(operator: Conv, x: Value, weights: Value) -> Value | None:
    channels = weights.shape[-1]
    if weights.shape[-2] != 1 or operator.groups in (1, channels) or not isinstance(channels, int):
        return None
    repeated = compose.apply(Expand((*x.shape, channels // operator.groups)), _reshaped(x, *x.shape, 1))
    return compose.apply(replace(operator, groups=channels), _reshaped(repeated, *x.shape[:-1], channels), weights)


DECOMPOSE = RulePass(
    "decompose",
    [
        softmax_across_rows,
        normalize_across_rows,
        transposed_convolution_by_phases,
        repeat_channels_of_multiplied_depthwise,
    ],
    required=True,
)

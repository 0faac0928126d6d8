"""Operators that slide a window over channels-last data: [batch, *spatial, channels]."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.operator import Operator, Requirements, integers
from tensorkiln.ir.symbols import Shape, Size
from tensorkiln.ir.types import Array, TensorType
from tensorkiln.ops.elementwise import FUNCTIONS
from tensorkiln.ops.matmul import multiply_matrices, product_dtype, summable
from tensorkiln.ops.movement import Pad, require_extents
from tensorkiln.ops.reduction import identity_of


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis. The padding is never negative."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @staticmethod
    def plain(taps: Sequence[int]) -> Window:
        return Window(tuple(taps), (1,) * len(taps), (1,) * len(taps), (0,) * len(taps), (0,) * len(taps))

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((taps - 1) * dilation + 1 for taps, dilation in zip(self.taps, self.dilations, strict=True))

    @property
    def is_padded(self) -> bool:
        return any(width != 0 for width in self.before + self.after)

    def check(self, x: TensorType, require: Requirements) -> None:
        if any(len(field) != x.rank - 2 for field in vars(self).values()) or x.rank < 3:
            raise ModelError(f"{self} does not fit {x}")
        if min(self.taps + self.strides + self.dilations) < 1:
            raise ModelError(f"the sizes, strides and dilations of a window must be positive: {self}")
        require_extents(self.before + self.after, require)

    def positions(self, spatial: Shape) -> Shape:
        """How often the window fits along each axis."""
        axes = zip(spatial, self.before, self.after, self.spans, self.strides, strict=True)
        return tuple((size + before + after - span) // stride + 1 for size, before, after, span, stride in axes)

    def checked_positions(self, x: TensorType, require: Requirements) -> Shape:
        self.check(x, require)
        positions = self.positions(x.shape[1:-1])
        for count, size in zip(positions, x.shape[1:-1], strict=True):
            require.that(symbols.less_equal(0, count), "an axis of size {} is shorter than the window", size)
        return positions

    def tap_slices(self, counts: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """For each tap, the index of the elements of the padded tensor that it meets at `counts` positions."""
        for tap in itertools.product(*map(range, self.taps)):
            axes = zip(tap, self.dilations, self.strides, counts, strict=True)
            yield tap, (slice(None), *(slice(t * d, t * d + count * stride, stride) for t, d, stride, count in axes))

    def views(self, x: Array, fill: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
        [padded] = Pad((0, *self.before, 0), (0, *self.after, 0)).evaluate([x, np.array(fill, x.dtype)])
        for tap, index in self.tap_slices(integers(self.positions(x.shape[1:-1]))):
            yield tap, padded[index]

    def __str__(self) -> str:
        return f"(taps {self.taps}, strides {self.strides}, dilations {self.dilations}, pads {self.before}{self.after})"


def _grouped_product(x: Array, weights: Array, groups: int) -> Array:
    """[..., groups * depth] times [depth, groups * columns], group by group."""
    depth, columns = weights.shape[0], weights.shape[1] // groups
    rows = int(np.prod(x.shape[:-1]))
    left = x.reshape(rows, groups, depth).transpose(1, 0, 2)
    result = multiply_matrices(left, weights.reshape(depth, groups, columns).transpose(1, 0, 2))
    return result.transpose(1, 0, 2).reshape(*x.shape[:-1], groups * columns)


@dataclass(frozen=True)
class _Filter(Operator):
    """Takes data, and weights [*taps, input channels of a group, output channels]."""

    window: Window
    groups: int = 1

    def result(self, inputs: Sequence[TensorType], spatial: Shape, require: Requirements) -> list[TensorType]:
        x, weights = inputs
        require.same_shape(weights.shape[:-2], self.window.taps, "the weights and the window")
        require.equal(x.shape[-1], weights.shape[-2] * self.groups, "the channels of the input and the weights")
        require.that(symbols.equal(weights.shape[-1] % self.groups, 0), "the groups do not divide the output channels")
        return [TensorType(product_dtype(x, weights, require), (x.shape[0], *spatial, weights.shape[-1]))]


@dataclass(frozen=True)
class Conv(_Filter):
    fill: int = 0
    """What the padding holds: for quantised data, the code of zero."""

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        return self.result(inputs, self.window.checked_positions(inputs[0], require), require)

    def evaluate(self, inputs: Sequence[Array]) -> list[Any]:
        x, weights = (summable(array, math.prod(self.window.taps)) for array in inputs)
        return [sum(_grouped_product(view, weights[tap], self.groups) for tap, view in self.window.views(x, self.fill))]

    def multiply_adds(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Size:
        return outputs[0].count * symbols.product(inputs[1].shape[:-1])


@dataclass(frozen=True)
class ConvTranspose(_Filter):
    """Adds each input pixel, times each tap, at `position * stride + tap * dilation`. The window has no padding."""

    def _spatial(self, shape: Shape) -> Shape:
        axes = zip(shape[1:-1], self.window.strides, self.window.spans, strict=True)
        return tuple((size - 1) * stride + span for size, stride, span in axes)

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        self.window.check(inputs[0], require)
        if self.window.is_padded:
            raise ModelError("a transposed convolution is cropped by a slice, not by its window")
        return self.result(inputs, require_extents(self._spatial(inputs[0].shape), require), require)

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, weights = (summable(array, math.prod(self.window.taps)) for array in inputs)
        shape = (len(x), *integers(self._spatial(x.shape)), weights.shape[-1])
        result = np.zeros(shape, np.int64 if x.dtype.itemsize == 1 else x.dtype)
        for tap, index in self.window.tap_slices(x.shape[1:-1]):
            result[index] += _grouped_product(x, weights[tap], self.groups)
        return [result]

    def multiply_adds(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Size:
        return symbols.product(inputs[0].shape[:-1]) * inputs[1].count


@dataclass(frozen=True)
class ConvWeightGradient(Operator):
    """Takes the padded data of a `Conv` and the gradient of its result, and gives that of its weights.

    That is [parts, *taps, input channels of a group, output channels], to be summed over its first axis: there is a
    part for each image if they are `apart`, and else one for all.
    """

    window: Window
    groups: int = 1
    apart: bool = False

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        x, gradient = inputs
        require.same_dtype(x, gradient)
        if self.window.is_padded:
            raise ModelError("the data of a convolution's gradient is padded already")
        positions = (x.shape[0], *self.window.checked_positions(x, require))
        require.same_shape(gradient.shape[:-1], positions, "a gradient and the window's positions")
        depth = symbols.quotient(x.shape[-1], self.groups)
        return [x.with_shape((x.shape[0] if self.apart else 1, *self.window.taps, depth, gradient.shape[-1]))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, gradient = (summable(array, inputs[1].size) for array in inputs)
        parts, depth = len(x) if self.apart else 1, x.shape[-1] // self.groups
        rows, columns = math.prod(gradient.shape[self.apart : -1]), gradient.shape[-1]
        right = gradient.reshape(parts, rows, self.groups, columns // self.groups).swapaxes(1, 2)
        result = np.empty((parts, *self.window.taps, depth, columns), x.dtype)
        for tap, view in self.window.views(x, 0):
            left = view.reshape(parts, rows, self.groups, depth).transpose(0, 2, 3, 1)
            np.moveaxis(result, 0, -3)[tap] = (left @ right).swapaxes(1, 2).reshape(parts, depth, columns)
        return [result]

    def multiply_adds(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Size:
        return inputs[1].count * symbols.product(outputs[0].shape[1:-1])


@dataclass(frozen=True)
class Pool(Operator):
    """The sum or the maximum of each window. The padding takes no part."""

    combiner: Literal["add", "maximum"]
    window: Window

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        [x] = inputs
        return [x.with_shape((x.shape[0], *self.window.checked_positions(x, require), x.shape[-1]))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        views = self.window.views(
            summable(inputs[0], math.prod(self.window.taps)), identity_of(self.combiner, inputs[0].dtype)
        )
        _, result = next(views)
        for _, view in views:
            result = FUNCTIONS[self.combiner].meaning(result, view)
        return [result]

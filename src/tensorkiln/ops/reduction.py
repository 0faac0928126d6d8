"""Operators that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.ir import symbols
from tensorkiln.ir.operator import Operator, Requirements
from tensorkiln.ir.types import FLOAT64, INT64, Array, DType, TensorType, is_float, kind_of, value_range
from tensorkiln.ops.elementwise import FUNCTIONS
from tensorkiln.ops.movement import replace_axis

Combiner = Literal["add", "multiply", "minimum", "maximum"]


def identity_of(combiner: Combiner, dtype: DType) -> Any:
    lowest, highest = value_range(dtype)
    return {"add": 0, "multiply": 1, "minimum": highest, "maximum": lowest}[combiner]


def exact_identity_of(combiner: Combiner, dtype: DType) -> Any:
    """Leaves even the sign of a zero as it is, where the sum of nothing would not."""
    return -0.0 if combiner == "add" and is_float(dtype) else identity_of(combiner, dtype)


def _check(x: TensorType, axes: Sequence[int], function: str) -> None:
    if list(axes) != sorted(set(axes)) or not all(0 <= axis < x.rank for axis in axes):
        raise ModelError(f"{tuple(axes)} are not distinct axes of {x}")
    if kind_of(x.dtype) not in FUNCTIONS[function].kinds:
        raise UnsupportedError(f"{function} along an axis of {x.dtype}")


def _precise(x: Array) -> Array:
    return x.astype(FLOAT64) if is_float(x.dtype) else x


@dataclass(frozen=True)
class Reduce(Operator):
    """The reduced axes stay, with size 1."""

    combiner: Combiner
    axes: tuple[int, ...]

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        [x] = inputs
        _check(x, self.axes, self.combiner)
        return [x.with_shape(tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x = _precise(inputs[0])
        function: Any = FUNCTIONS[self.combiner].meaning
        return [function.reduce(x, self.axes, x.dtype, keepdims=True, initial=identity_of(self.combiner, x.dtype))]


@dataclass(frozen=True)
class Cumulative(Operator):
    """Element `i` combines the elements up to and including `i`."""

    combiner: Combiner
    axis: int

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        _check(inputs[0], [self.axis], self.combiner)
        return [inputs[0]]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        function: Any = FUNCTIONS[self.combiner].meaning
        return [function.accumulate(inputs[0], self.axis, inputs[0].dtype)]


@dataclass(frozen=True)
class ArgExtreme(Operator):
    """The position of the first extreme, or of the last. NaN beats every number. The axis stays, with size 1."""

    combiner: Literal["minimum", "maximum"]
    axis: int
    last: bool = False

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        [x] = inputs
        _check(x, [self.axis], self.combiner)
        require.that(symbols.less(0, x.shape[self.axis]), "an empty axis has no extreme")
        return [TensorType(INT64, replace_axis(x.shape, self.axis, 1))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        [x] = inputs
        find = np.argmin if self.combiner == "minimum" else np.argmax
        if self.last:
            return [x.shape[self.axis] - 1 - find(np.flip(x, self.axis), self.axis, keepdims=True)]
        return [find(x, self.axis, keepdims=True)]


def softmax(x: Array, axis: int, *, logarithm: bool = False) -> Array:
    shifted = _precise(x) - x.max(axis, keepdims=True, initial=-np.inf)
    # The sum less one is kept apart from that one, or a log-probability close to zero would be lost.
    peaks = shifted == 0
    rest = np.where(peaks, 0, np.exp(shifted)).sum(axis, keepdims=True) + (peaks.sum(axis, keepdims=True) - 1)
    result: Array = shifted - np.log1p(rest) if logarithm else np.exp(shifted) / (rest + 1)
    return result


@dataclass(frozen=True)
class Softmax(Operator):
    axis: int
    logarithm: bool = False

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        _check(inputs[0], [self.axis], "exp")
        return [inputs[0]]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return [softmax(inputs[0], self.axis, logarithm=self.logarithm)]


@dataclass(frozen=True)
class Normalize(Operator):
    """`d / sqrt(mean(d * d) + epsilon)` over `axes`, where `d` is `x - mean(x)`, or `x` if not `centred`."""

    axes: tuple[int, ...]
    epsilon: float
    centred: bool = True

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        _check(inputs[0], self.axes, "sqrt")
        return [inputs[0]]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x = _precise(inputs[0])
        if not x.size:
            return [x]
        if self.centred:
            x = x - x.mean(self.axes, keepdims=True)
        return [x / np.sqrt((x * x).mean(self.axes, keepdims=True) + self.epsilon)]

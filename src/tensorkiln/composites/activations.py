"""Activation functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from tensorkiln import builder
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT64

Options = ParamSpec("Options")
SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def rounds_once(formula: Callable[Concatenate[Value, Options], Value]) -> Callable[Concatenate[Value, Options], Value]:
    """Gives a formula its first operand widened, and narrows the result to that operand's type."""

    @functools.wraps(formula)
    def build(x: Value, /, *arguments: Options.args, **keywords: Options.kwargs) -> Value:
        return builder.narrowed(formula(builder.widened(x), *arguments, **keywords), x.dtype)

    return build


def relu(x: Value) -> Value:
    return builder.maximum(x, 0)


@rounds_once
def leaky_relu(x: Value, slope: Value | float) -> Value:
    return builder.where(x < 0, x * (builder.widened(slope) if isinstance(slope, Value) else slope), x)


@rounds_once
def thresholded_relu(x: Value, threshold: float) -> Value:
    return builder.where(x > threshold, x, 0)


@rounds_once
def elu(x: Value, alpha: float = 1.0) -> Value:
    return builder.where(x < 0, builder.elementwise("expm1", x) * alpha, x)


@rounds_once
def selu(x: Value, alpha: float, gamma: float) -> Value:
    return elu(x, alpha) * gamma


@rounds_once
def celu(x: Value, alpha: float) -> Value:
    return builder.where(x < 0, builder.elementwise("expm1", x / alpha) * alpha, x)


@rounds_once
def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return builder.clip(x * alpha + beta, 0, 1)


@rounds_once
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


@rounds_once
def softplus(x: Value) -> Value:
    return relu(x) + builder.elementwise("log1p", builder.exp(-builder.absolute(x)))


@rounds_once
def parametric_softplus(x: Value, alpha: float, beta: float) -> Value:
    return softplus(x * beta) * alpha


@rounds_once
def scaled_tanh(x: Value, alpha: float, beta: float) -> Value:
    return builder.tanh(x * beta) * alpha


@rounds_once
def affine(x: Value, alpha: float, beta: float) -> Value:
    return x * alpha + beta


@rounds_once
def softsign(x: Value) -> Value:
    return x / (builder.absolute(x) + 1)


@rounds_once
def mish(x: Value) -> Value:
    return x * builder.tanh(softplus(x))


@rounds_once
def shrink(x: Value, threshold: float, bias: float) -> Value:
    return builder.where(x < -threshold, x + bias, builder.where(x > threshold, x - bias, 0))


@rounds_once
def silu(x: Value, alpha: float = 1.0) -> Value:
    return x * builder.sigmoid(x if alpha == 1 else x * alpha)


@rounds_once
def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel for negative u
        slope = 2 * math.sqrt(2 / math.pi)
        return x * builder.sigmoid(x * (x * x * (0.044715 * slope) + slope))
    return x * 0.5 * (builder.elementwise("erf", x * math.sqrt(0.5)) + 1)


def hardmax(x: Value, axis: int) -> Value:
    """One at the first maximum along the axis, which may be empty, and zero elsewhere."""
    axis = builder.axis_of(x, axis)
    positions = builder.along(builder.iota(x.shape[axis]), axis, x.rank)
    beaten = x < builder.reduce("maximum", x, [axis])
    first = builder.reduce("minimum", builder.where(beaten, builder.tensor(x.shape[axis], INT64), positions), [axis])
    return builder.cast(builder.equal(positions, first), x.dtype)

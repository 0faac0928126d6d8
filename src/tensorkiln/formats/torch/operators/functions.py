"""Elementary functions and activations."""

import math
from collections.abc import Callable
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import activations
from tensorkiln.formats.torch.operands import Number, typed, with_an_axis
from tensorkiln.formats.torch.table import aten
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT64, DType


def _core(name: str) -> Callable[[Value], Value]:
    return lambda x: builder.elementwise(name, x)


def _log_sigmoid(x: Value) -> Value:
    return -activations.softplus(-x)


_FORMULAS: dict[str, Callable[[Value], Value]] = {
    **{
        name: _core(name)
        for name in [
            "sqrt",
            "exp",
            "expm1",
            "log",
            "log1p",
            "sin",
            "cos",
            "tan",
            "sinh",
            "cosh",
            "tanh",
            "erf",
            "sigmoid",
            "silu",
        ]
    },
    **{f"a{name} arc{name}": _core(f"a{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "special_expit": builder.sigmoid,
    "rsqrt": lambda x: 1 / builder.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: builder.elementwise("power", 2, x),
    "log2": lambda x: builder.log(builder.cast(x, FLOAT64)) / math.log(2),  # exact for powers, whose floor is taken
    "log10": lambda x: builder.log(builder.cast(x, FLOAT64)) / math.log(10),
    "erfc": lambda x: 1 - builder.elementwise("erf", builder.cast(x, FLOAT64)),
    "sinc": lambda x: builder.where(builder.equal(x, 0), 1, builder.elementwise("sin", x * math.pi) / (x * math.pi)),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "relu": activations.relu,
    "relu6": lambda x: builder.clip(x, 0, 6),
    "selu": lambda x: activations.selu(x, activations.SELU_ALPHA, activations.SELU_GAMMA),
    "mish": activations.mish,
    "hardswish": activations.hard_swish,
    "hardsigmoid": activations.hard_sigmoid,
    "log_sigmoid": _log_sigmoid,
}


def _unary(formula: Callable[[Value], Value]) -> Callable[..., Value]:
    def importer(x: Value, dtype: DType) -> Value:
        return formula(typed(x, dtype))

    return importer


for _names, _formula in _FORMULAS.items():
    aten(_names)(_unary(_formula))


@aten("log_sigmoid_forward")
def log_sigmoid_forward(x: Value) -> list[Value]:
    return [_log_sigmoid(builder.widened(x)), builder.exp(-builder.absolute(x))]


@aten("logit")
def logit(x: Value, dtype: DType, eps: float | None = None) -> Value:
    x = typed(x, dtype)
    x = x if eps is None or eps < 0 else builder.where(x < eps, eps, builder.minimum(x, 1 - eps))
    return builder.log(x / (1 - x))


@aten("xlogy")
def xlogy(x: Number, other: Number, dtype: DType) -> Value:
    x, y = typed(x, dtype), typed(other, dtype)
    return builder.where(builder.equal(x, 0) & builder.equal(y, y), 0, x * builder.log(y))


@aten("logaddexp")
def logaddexp(x: Value, other: Value, dtype: DType) -> Value:
    x, y = typed(x, dtype), typed(other, dtype)
    gap = builder.where(builder.equal(x, y), 0, builder.absolute(x - y))  # infinities may be equal
    return builder.maximum(x, y) + builder.elementwise("log1p", builder.exp(-gap))


@aten("gelu")
def gelu(x: Value, approximate: Literal["none", "tanh"] = "none") -> Value:
    return activations.gelu(x, approximate=approximate == "tanh")


@aten("hardtanh")
def hardtanh(x: Value, min_val: Number = -1, max_val: Number = 1) -> Value:
    return builder.clip(x, typed(min_val, x.dtype), typed(max_val, x.dtype))


@aten("leaky_relu")
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return activations.leaky_relu(x, negative_slope)


@aten("prelu")
def prelu(x: Value, weight: Value) -> Value:
    return activations.leaky_relu(x, builder.along(weight, 1, x.rank) if x.rank > 1 else builder.reshape(weight, ()))


@aten("_prelu_kernel")
def prelu_kernel(x: Value, weight: Value) -> Value:
    return activations.leaky_relu(x, weight)


@aten("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    x = builder.widened(x)
    return builder.where(x > 0, x, builder.elementwise("expm1", x * input_scale) * alpha) * scale


@aten("celu")
def celu(x: Value, alpha: float = 1) -> Value:
    return activations.celu(x, alpha)


@aten("softplus")
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    x = builder.widened(x)
    return builder.where(x * beta > threshold, x, activations.softplus(x * beta) / beta)


@aten("threshold")
def thresholded(x: Value, threshold: Number, value: Number) -> Value:
    return builder.where(x <= typed(threshold, x.dtype), typed(value, x.dtype), x)


@aten("hardshrink")
def hardshrink(x: Value, lambd: float = 0.5) -> Value:
    return builder.where(builder.absolute(x) <= lambd, 0, x)


@aten("softshrink")
def softshrink(x: Value, lambd: float = 0.5) -> Value:
    return x - builder.clip(x, -lambd, lambd)


@aten("glu")
def glu(x: Value, dim: int = -1) -> Value:
    value, gate = builder.split(builder.widened(x), dim, [x.shape[dim] // 2] * 2)
    return value * builder.sigmoid(gate)


@aten("softmax _softmax special_softmax")
@with_an_axis
def softmax(x: Value, dim: int, dtype: DType, half_to_float: bool = False) -> Value:
    return builder.softmax(typed(x, dtype), dim)


@aten("log_softmax _log_softmax special_log_softmax")
@with_an_axis
def log_softmax(x: Value, dim: int, dtype: DType, half_to_float: bool = False) -> Value:
    return builder.softmax(typed(x, dtype), dim, logarithm=True)


@aten("_safe_softmax")
@with_an_axis
def safe_softmax(x: Value, dim: int, dtype: DType) -> Value:
    x = typed(x, dtype)
    return builder.where(builder.equal(builder.reduce("maximum", x, [dim]), -math.inf), 0, builder.softmax(x, dim))


@aten("hypot")
def hypot(x: Value, other: Value, dtype: DType) -> Value:
    """Scaled by the longer side, so that no square overflows."""
    a, b = (builder.absolute(typed(side, dtype)) for side in (x, other))
    longer = builder.maximum(a, b)
    ratio = builder.where(builder.equal(a, b), 1, builder.minimum(a, b) / longer)
    is_infinite = builder.equal(a, math.inf) | builder.equal(b, math.inf)
    return builder.where(is_infinite, math.inf, longer * builder.sqrt(1 + ratio * ratio))

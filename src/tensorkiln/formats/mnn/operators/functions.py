"""Functions of each element."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import activations, angles, random
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.mnn.table import Layout, imports
from tensorkiln.formats.mnn.tensors import dtype_of
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import BOOL, FLOAT32, INT32, is_float
from tensorkiln.ops.elementwise import Cast


def _before_widening(x: Value) -> Value:
    """The comparison behind an int32, so that passes see it. Any other value itself."""
    is_widened = x.producer and isinstance(x.producer.operator, Cast) and x.producer.inputs[0].dtype == BOOL
    return x.producer.inputs[0] if x.producer and is_widened else x


def truth(x: Value) -> Value:
    return builder.cast(_before_widening(x), BOOL)


def _core(name: str) -> Callable[..., Value]:
    return functools.partial(builder.elementwise, name)


def _whole(name: str) -> Callable[[Value], Value]:
    return lambda x: builder.elementwise(name, x) if is_float(x.dtype) else x


def _differs(a: Value, b: Value) -> Value:
    is_zero = b.constant is not None and not b.constant.any() and b.shape in ((), a.shape)
    return truth(a) if is_zero else ~builder.equal(a, b)


_SAME_NAMES = (
    "sqrt exp log sin cos tan asin acos atan log1p acosh sinh asinh atanh sign cosh erf expm1 sigmoid tanh silu"
)
UNARY: Mapping[str, Callable[[Value], Value]] = {
    **{name.upper(): _core(name) for name in _SAME_NAMES.split()},
    **{name.upper(): _whole(name) for name in ("floor", "ceil", "round")},
    "ABS": builder.absolute,
    "NEG": operator.neg,
    "SQUARE": lambda x: x * x,
    "RSQRT": lambda x: 1 / builder.sqrt(x),
    "RECIPROCAL": lambda x: 1 / x,
    "BNLL": activations.softplus,
    "ERFC": lambda x: 1 - builder.elementwise("erf", x),
    "HARDSWISH": activations.hard_swish,
    "GELU": activations.gelu,  # MNN approximates it, but its converter writes it for the exact function
    "GELU_STANDARD": activations.gelu,
}
BINARY: Mapping[str, Callable[[Value, Value], Value]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    **dict.fromkeys(("DIV", "REALDIV"), operator.truediv),
    **dict.fromkeys(("MAXIMUM", "MAX_TEMP"), builder.maximum),
    **dict.fromkeys(("MINIMUM", "MIN_TEMP"), builder.minimum),
    "POW": lambda a, b: builder.elementwise("power", a, builder.cast(b, a.dtype)),
    "FLOORDIV": lambda a, b: builder.floor(a / b) if is_float(a.dtype) else a // b,
    "FLOORMOD": _core("modulo"),
    "MOD": lambda a, b: builder.elementwise("remainder" if is_float(a.dtype) else "modulo", a, b),
    "SquaredDifference": lambda a, b: UNARY["SQUARE"](a - b),
    "ATAN2": _core("atan2"),
    "MUL_SILU": lambda a, b: a * activations.silu(b),
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "EQUAL": builder.equal,
    "NOTEQUAL": _differs,
    "LOGICALOR": lambda a, b: truth(a) | truth(b),
    "LOGICALXOR": lambda a, b: truth(a) ^ truth(b),
    "BITWISE_AND": _core("and"),
    "BITWISE_OR": _core("or"),
    "BITWISE_XOR": _core("xor"),
    "LEFTSHIFT": _core("shift_left"),
    "RIGHTSHIFT": _core("shift_right"),
}
_COMBINERS = {"PROD": "MUL", "SUM": "ADD", "MAXIMUM": "MAXIMUM", "SUB": "SUB"}


@imports("UnaryOp")
def unary(x: Value, *, function: str) -> Value:
    if function not in UNARY:
        raise UnsupportedError(f"the function {function}")
    return UNARY[function](x)


@imports("BinaryOp", mixes=True)
def binary(a: Value, b: Value, *, function: str, activation: Literal[0, 1], framework: str) -> Value:
    """MNN's converter writes FLOORMOD for the remainder of ONNX, which has the dividend's sign."""
    if function not in BINARY:
        raise UnsupportedError(f"the function {function}")
    result = (_core("remainder") if (function, framework) == ("FLOORMOD", "ONNX") else BINARY[function])(a, b)
    result = builder.cast(result, INT32) if result.dtype == BOOL else result
    return activations.relu(result) if activation else result


@imports("Eltwise", mixes=True)
def eltwise(
    first: Value, *rest: Value, type: Literal["PROD", "SUM", "MAXIMUM", "SUB"], coefficients: tuple[float, ...]
) -> Value:
    operands = [first, *rest]
    if coefficients:
        if type != "SUM" or len(coefficients) != len(operands):
            raise ModelError(f"{len(coefficients)} coefficients do not fit the {type} of {len(operands)} tensors")
        operands = [x if factor == 1 else x * factor for x, factor in zip(operands, coefficients, strict=True)]
    return functools.reduce(BINARY[_COMBINERS[type]], operands)


def _plain(function: str) -> Callable[..., Value]:
    return lambda x: UNARY[function](x)


for _name, _function in {"AbsVal": "ABS", "Bnll": "BNLL", "Sigmoid": "SIGMOID", "TanH": "TANH"}.items():
    imports(_name)(_plain(_function))


@imports("Dropout", role="selects")
def dropout(x: Value) -> Value:
    return x


@imports("ReLU")
def relu(x: Value, *, slope: float = 0.0) -> Value:
    return activations.leaky_relu(x, slope) if slope else activations.relu(x)


@imports("ReLU6")
def clip(x: Value, *, lowest: float = 0.0, highest: float = 6.0) -> Value:
    if is_float(x.dtype):
        return builder.clip(x, lowest, highest)
    return builder.cast(
        builder.clip(builder.cast(x, INT32), *(int(max(min(n, 2**31 - 1), -(2**31))) for n in (lowest, highest))),
        x.dtype,
    )


def by_channel(vector: Value, x: Value, layout: Layout) -> Value:
    """Shaped to broadcast against `x`."""
    axis = -1 if layout == "NHWC" or x.rank < 2 else 1
    if vector.tensor.count == 1:
        return builder.reshape(vector, ())
    builder.active().equal(vector.tensor.count, x.shape[axis], "the parameters and the channels")
    return builder.along(vector, axis, x.rank)


@imports("PReLU", stored=("slope",))
def prelu(x: Value, slope: Value, *, layout: Layout) -> Value:
    return activations.leaky_relu(x, by_channel(slope, x, layout))


@imports("Scale", stored=("scale", "bias"))
def scale(x: Value, factors: Value, bias: Value | None = None, *, layout: Layout) -> Value:
    x = x * by_channel(factors, x, layout)
    return x if bias is None else x + by_channel(bias, x, layout)


@imports("ELU")
def elu(x: Value, *, alpha: float) -> Value:
    return activations.elu(x, alpha)


@imports("Selu")
def selu(x: Value, *, scale: float, alpha: float) -> Value:
    return activations.selu(x, alpha, scale)


@imports("Threshold")
def threshold(x: Value, *, alpha: float) -> Value:
    return builder.cast(x > alpha, FLOAT32)


@imports("SpatialProduct")
def spatial_product(x: Value, weights: Value) -> Value:
    return x * weights


@imports("Select", mixes=True)
def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    return angles.where_or_angle(truth(condition), if_true, if_false)


@imports("Cast")
def cast(x: Value, *, to: str) -> Value:
    return builder.cast(truth(x) if to == "BOOL" else _before_widening(x), dtype_of(to))


@imports("CastLike")
def cast_like(x: Value, other: Value) -> Value:
    return builder.cast(x, other.dtype)


@imports("RandomUniform", role="has state")
def uniform(shape: Value, *, seed: int, seed2: int, dtype: Literal["FLOAT"], low: float, high: float) -> Value:
    return random.uniform(builder.sizes(shape), FLOAT32, low, high, random.combined_seed(seed, seed2))


@imports("RandomNormal", role="has state")
def normal(shape: Value, *, seed: int, seed2: int, dtype: Literal["FLOAT"], low: float, high: float) -> Value:
    """`low` is the mean, and `high` the deviation."""
    return random.normal(builder.sizes(shape), FLOAT32, low, high, random.combined_seed(seed, seed2))

"""Elementwise mathematics, comparisons, logic, activations and casts."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import activations, indexing, quantization, searching
from tensorkiln.composites.bits import reinterpret
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tensorflow.dtypes import dtype_of
from tensorkiln.formats.tensorflow.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, is_float, kind_of

_SAME_NAMES = """
    Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Sigmoid Sign Sin Sinh Sqrt Tan Tanh
"""
_CORE_UNARY = {"Abs": "absolute", "Neg": "negate", "LogicalNot Invert": "not"}
_CORE_BINARY = {
    "Add AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div RealDiv": "divide",
    "FloorMod": "modulo",
    "Mod TruncateMod": "remainder",
    "Pow": "power",
    "Atan2": "atan2",
    "Minimum": "minimum",
    "Maximum": "maximum",
    "Less": "less",
    "LessEqual": "less_equal",
    "LogicalAnd BitwiseAnd": "and",
    "LogicalOr BitwiseOr": "or",
    "BitwiseXor": "xor",
}
_FORMULAS: dict[str, Callable[..., Value]] = {
    "Round Rint": lambda x: builder.elementwise("round", x) if is_float(x.dtype) else x,
    "Rsqrt": activations.rounds_once(lambda x: 1 / builder.sqrt(x)),
    "Reciprocal Inv": lambda x: 1 / x,
    "Square": lambda x: x * x,
    "Erfc": activations.rounds_once(lambda x: 1 - builder.elementwise("erf", x)),
    "IsNan": lambda x: ~builder.equal(x, x),
    "IsInf": lambda x: builder.equal(builder.absolute(x), math.inf),
    "IsFinite": lambda x: builder.absolute(x) < math.inf,
    "Greater": lambda x, y: x > y,
    "GreaterEqual": lambda x, y: x >= y,
    "FloorDiv": lambda x, y: builder.floor(x / y) if is_float(x.dtype) else x // y,
    "DivNoNan": lambda x, y: builder.where(builder.equal(y, 0), 0, x / y),
    "MulNoNan": lambda x, y: builder.where(builder.equal(y, 0), 0, x * y),
    "SquaredDifference": lambda x, y: (difference := x - y) * difference,
    "LeftShift": lambda x, y: x << builder.clip(y, 0, 8 * x.dtype.itemsize - 1),
    "RightShift": lambda x, y: x >> builder.clip(y, 0, 8 * x.dtype.itemsize - 1),
    "AddN": lambda first, *rest: functools.reduce(operator.add, rest, first),
    "ClipByValue": builder.clip,
    "Select": indexing.select_rows,
    "SelectV2": builder.where,
    "Relu": activations.relu,
    "Relu6": lambda x: builder.clip(x, 0, 6),
    "Elu": lambda x: activations.elu(x, 1.0),
    "Selu": lambda x: activations.selu(x, activations.SELU_ALPHA, activations.SELU_GAMMA),
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Softmax": lambda x: builder.softmax(x, -1),
    "LogSoftmax": lambda x: builder.softmax(x, -1, logarithm=True),
}


def _core(function: str) -> Callable[..., Value]:
    return lambda *operands: builder.elementwise(function, *operands)


def _of_operands(formula: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: formula(*operands)


for _names, _function in ({name: name.lower() for name in _SAME_NAMES.split()} | _CORE_UNARY | _CORE_BINARY).items():
    imports(_names)(_core(_function))
for _names, _formula in _FORMULAS.items():
    imports(_names)(_of_operands(_formula))
imports("Bucketize")(searching.bucketize)


@imports("Equal")
def equal(x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    """Shapes that do not broadcast are an error either way."""
    return builder.equal(x, y)


@imports("NotEqual")
def not_equal(x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    return ~builder.equal(x, y)


@imports("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.2) -> Value:
    return activations.leaky_relu(x, alpha)


@imports("Cast")
def cast(x: Value, *, DstT: str, Truncate: Literal[False] = False) -> Value:
    dtype = dtype_of(DstT)
    if x.dtype != dtype and {kind_of(x.dtype), kind_of(dtype)} & {"complex", "string"}:
        raise UnsupportedError(f"a cast from {x.type} to {DstT}")
    return builder.cast(x, dtype)


@imports("Bitcast")
def bitcast(x: Value, *, type: str) -> Value:
    return reinterpret(x, dtype_of(type))


@imports("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: bool = False) -> Value:
    """A range that has never been trained is from zero to zero."""
    untrained = builder.equal(low, 0) & builder.equal(high, 0)
    rounded = quantization.fake_quantize(x, low, high, num_bits, narrow_range)
    return (
        rounded
        if untrained.constant is not None and not untrained.constant.any()
        else builder.where(untrained, 0, rounded)
    )


@imports("FakeQuantWithMinMaxArgs")
def fake_quantize_to_range(
    x: Value, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    low, high = builder.tensor(min, FLOAT32), builder.tensor(max, FLOAT32)
    return quantization.fake_quantize(x, low, high, num_bits, narrow_range)

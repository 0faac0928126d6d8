"""Elementwise mathematics, comparisons, logic and the less common activations."""

import functools
import operator
from collections.abc import Callable

from tensorkiln import builder
from tensorkiln.composites import activations, indexing
from tensorkiln.formats.tflite.operators.convolutions import require_real
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import is_float

_UNARY = {
    "ABS": "absolute",
    "CEIL": "ceil",
    "COS": "cos",
    "EXP": "exp",
    "FLOOR": "floor",
    "LOGICAL_NOT": "not",
    "NEG": "negate",
    "ROUND": "round",
    "SIGN": "sign",
    "SIN": "sin",
    "SQRT": "sqrt",
}
_BINARY = {
    "ATAN2": "atan2",
    "FLOOR_MOD": "modulo",
    "LESS": "less",
    "LESS_EQUAL": "less_equal",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "POW": "power",
}


def unary(function: str) -> Callable[..., Value]:
    return lambda x: builder.elementwise(function, x)


def binary(function: str) -> Callable[..., Value]:
    return lambda a, b: builder.elementwise(function, a, b)


for _name, _function in _UNARY.items():
    imports(_name)(unary(_function))
for _name, _function in _BINARY.items():
    imports(_name)(binary(_function))
imports("BITWISE_XOR", raw=True)(binary("xor"))


@imports("RSQRT")
def inverse_root(x: Value) -> Value:
    return 1 / builder.sqrt(builder.widened(x))


@imports("SQUARE")
def square(x: Value) -> Value:
    return x * x


@imports("SQUARED_DIFFERENCE")
def squared_difference(a: Value, b: Value) -> Value:
    return square(builder.widened(a) - builder.widened(b))


@imports("FLOOR_DIV")
def floor_divide(a: Value, b: Value) -> Value:
    return builder.floor(a / b) if is_float(a.dtype) else a // b


@imports("ADD_N")
def total(first: Value, *rest: Value) -> Value:
    return functools.reduce(operator.add, map(builder.widened, rest), builder.widened(first))


@imports("RIGHT_SHIFT", raw=True)
def shift_right(x: Value, count: Value) -> Value:
    return x >> builder.clip(count, 0, 8 * x.dtype.itemsize - 1)


@imports("NOT_EQUAL")
def not_equal(a: Value, b: Value) -> Value:
    return ~builder.equal(a, b)


@imports("GREATER")
def greater(a: Value, b: Value) -> Value:
    return a > b


@imports("GREATER_EQUAL")
def greater_equal(a: Value, b: Value) -> Value:
    return a >= b


imports("SELECT")(indexing.select_rows)


@imports("SELECT_V2")
def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    return builder.where(condition, if_true, if_false)


@imports("RELU_0_TO_1")
def relu_up_to_one(x: Value) -> Value:
    return builder.clip(x, 0, 1)


@imports("ELU")
def elu(x: Value) -> Value:
    return activations.elu(x)


@imports("GELU")
def gelu(x: Value, *, approximate: bool = False) -> Value:
    require_real(x)
    return activations.gelu(x, approximate=approximate)


@imports("LEAKY_RELU")
def leaky_relu(x: Value, *, alpha: float = 0.0) -> Value:
    require_real(x)
    return activations.leaky_relu(x, alpha)


@imports("PRELU")
def parametric_relu(x: Value, slope: Value) -> Value:
    return activations.leaky_relu(x, slope)


@imports("LOG_SOFTMAX")
def log_softmax(x: Value) -> Value:
    return builder.softmax(x, -1, logarithm=True)

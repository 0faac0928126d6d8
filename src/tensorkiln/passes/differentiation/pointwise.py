"""The rules of functions of each element. They use the result where it will do, so that no operand is kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from tensorkiln import builder
from tensorkiln.builder import elementwise, where
from tensorkiln.ir.graph import Operand, Value
from tensorkiln.ops.elementwise import Cast, Elementwise
from tensorkiln.passes.differentiation.table import Step, rule

_SLOPES: Mapping[str, Callable[[Value, Value], Operand]] = {
    "negate": lambda x, y: -1,
    "absolute": lambda x, y: elementwise("sign", x),
    "sqrt": lambda x, y: 0.5 / y,
    "exp": lambda x, y: y,
    "expm1": lambda x, y: y + 1,
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (1 + x),
    "sin": lambda x, y: elementwise("cos", x),
    "cos": lambda x, y: -elementwise("sin", x),
    "tan": lambda x, y: 1 + y * y,
    "asin": lambda x, y: 1 / builder.sqrt(1 - x * x),
    "acos": lambda x, y: -1 / builder.sqrt(1 - x * x),
    "atan": lambda x, y: 1 / (1 + x * x),
    "sinh": lambda x, y: elementwise("cosh", x),
    "cosh": lambda x, y: elementwise("sinh", x),
    "tanh": lambda x, y: 1 - y * y,
    "asinh": lambda x, y: 1 / builder.sqrt(x * x + 1),
    "acosh": lambda x, y: 1 / builder.sqrt(x * x - 1),
    "atanh": lambda x, y: 1 / (1 - x * x),
    "erf": lambda x, y: 2 / math.sqrt(math.pi) * builder.exp(-x * x),
    "sigmoid": lambda x, y: y * (1 - y),
    "silu": lambda x, y: y + builder.sigmoid(x) * (1 - y),
    "gelu": lambda x, y: (
        (1 + elementwise("erf", x * math.sqrt(0.5))) / 2 + x * builder.exp(x * x / -2) / math.sqrt(math.tau)
    ),
}
"""By the operand and the result."""
_PARTIALS: Mapping[str, tuple[Callable[[Value, Value, Value], Operand], ...]] = {
    "subtract": (lambda a, b, y: 1, lambda a, b, y: -1),
    "multiply": (lambda a, b, y: b, lambda a, b, y: a),
    "divide": (lambda a, b, y: 1 / b, lambda a, b, y: -y / b),
    "modulo": (lambda a, b, y: 1, lambda a, b, y: elementwise("round", (y - a) / b)),
    "remainder": (lambda a, b, y: 1, lambda a, b, y: elementwise("round", (y - a) / b)),
    "atan2": (lambda a, b, y: b / (a * a + b * b), lambda a, b, y: -a / (a * a + b * b)),
    "power": (
        lambda a, b, y: where(builder.equal(b, 0), 0, b * elementwise("power", a, b - 1)),
        lambda a, b, y: where(builder.equal(a, 0), 0, y * builder.log(a)),
    ),
}
"""For each of the two operands."""


@rule(Elementwise, *_SLOPES)
def _unary(step: Step) -> Value:
    return step.gradient * _SLOPES[step.operator.function](step.x, step.y)


@rule(Elementwise, *_PARTIALS)
def _binary(step: Step) -> Value:
    return step.gradient * _PARTIALS[step.operator.function][step.at](step.operands[0], step.operands[1], step.y)


@rule(Elementwise, "add")
def _add(step: Step) -> Value:
    return step.gradient


@rule(Elementwise, "sign", "round", "floor", "ceil")
def _stepwise(step: Step) -> None:
    return None


@rule(Elementwise, "where")
def _where(step: Step) -> Value:
    return where(step.operands[0], *(step.gradient, 0)[:: 1 if step.at == 1 else -1])


@rule(Elementwise, "minimum", "maximum")
def _extreme(step: Step) -> Value:
    """A tie goes to a constant, so that ReLU has no slope at 0, and else to the second operand."""
    first = int(step.operands[0].constant is not None)
    limit, result = step.operands[1 - first], _clipped(step) or step.y
    wins = limit < result if step.operator.function == "maximum" else result < limit
    return where(wins, *(step.gradient, 0)[:: 1 if step.at == first else -1])


def _clipped(step: Step) -> Value | None:
    """The end of a clip that this maximum begins, which is above the lower limit wherever this one's result is."""
    lower, users = step.operands[1].constant, list(step.y.users)
    if step.operator.function != "maximum" or lower is None or len(users) != 1:
        return None
    if users[0].operator != Elementwise("minimum") or (upper := users[0].inputs[1].constant) is None:
        return None
    return users[0].output if users[0].output.shape == step.y.shape and (lower < upper).all() else None


@rule(Cast)
def _cast(step: Step) -> Value:
    return builder.cast(step.gradient, step.x.dtype)

"""Recognises operators that exporters write out as formulas."""

import math

from tensorkiln import compose
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, is_float
from tensorkiln.ops.elementwise import Elementwise
from tensorkiln.ops.reduction import Normalize, Reduce
from tensorkiln.passes.driver import RulePass, absorbed, absorbed_call, rule, scalar
from tensorkiln.passes.matching import unscaled, with_scalar

_CONSTANT_TOLERANCE = 2e-7  # a constant such as sqrt(2), rounded to float32


def _mean_of(x: Value) -> tuple[Value, tuple[int, ...]] | None:
    total, count = with_scalar(x, "divide") or (x, 1)
    found = absorbed(total, Reduce)
    if not found or found[0].combiner != "add":
        return None
    [source], axes = found[1], found[0].axes
    return (source, axes) if symbols.product(source.shape[axis] for axis in axes) == count else None


def _root_mean_square(root: Value, x: Value) -> tuple[tuple[int, ...], float] | None:
    """(axes, epsilon) where root = sqrt(mean(x * x) + epsilon)."""
    if not (variance := absorbed_call(root, "sqrt")) or not (shifted := with_scalar(variance[0], "add")):
        return None
    mean = _mean_of(shifted[0])
    return (mean[1], shifted[1]) if mean and absorbed_call(mean[0], "multiply") == (x, x) else None


@rule(Elementwise)
def root_mean_square_norm(operator: Elementwise, *operands: Value) -> Value | None:
    """x / sqrt(mean(x * x) + epsilon), or x times the reciprocal."""
    candidates = [operands] if operator.function == "divide" else []
    for x, factor in (operands, operands[::-1]) if operator.function == "multiply" else ():
        if (inverse := absorbed_call(factor, "divide")) and scalar(inverse[0]) == 1:
            candidates.append((x, inverse[1]))
    for x, root in candidates:
        if is_float(x.dtype) and (found := _root_mean_square(root, x)):
            return compose.apply(Normalize(*found, centred=False), x)
    return None


@rule(Normalize)
def layer_norm(operator: Normalize, deviation: Value) -> Value | None:
    """The root-mean-square norm of x - mean(x)."""
    operands = absorbed_call(deviation, "subtract")
    if not operands or _mean_of(operands[1]) != (operands[0], operator.axes):
        return None
    return compose.apply(Normalize(operator.axes, operator.epsilon), operands[0])


@rule(Elementwise)
def gelu(operator: Elementwise, *operands: Value) -> Value | None:
    """x * 0.5 * (1 + erf(x / sqrt(2))), with the factors in any order."""
    if operator.function != "multiply" or operands[0].dtype != FLOAT32:
        return None
    for gate, other in (operands, operands[::-1]):
        gate, half = with_scalar(gate, "multiply") or (gate, 1.0)
        shifted = with_scalar(gate, "add")
        if not shifted or shifted[1] != 1 or not (argument := absorbed_call(shifted[0], "erf")):
            continue
        x, scale = unscaled(argument[0])
        factor, weight = (x, 1.0) if other is x else unscaled(other)
        if factor is x and math.isclose(scale, math.sqrt(0.5), rel_tol=_CONSTANT_TOLERANCE):
            return compose.elementwise("gelu", x) * (2 * half * weight)
    return None


@rule(Elementwise)
def merge_halving(operator: Elementwise, *operands: Value) -> Value | None:
    """(x * 2) * 0.5, which `gelu` leaves where the half comes last."""
    doubled = with_scalar(operands[0], "multiply") if operator.function == "multiply" else None
    is_gelu = doubled and absorbed_call(doubled[0], "gelu")
    return doubled[0] if doubled and is_gelu and (doubled[1], scalar(operands[1])) == (2, 0.5) else None


@rule(Elementwise)
def silu(operator: Elementwise, *operands: Value) -> Value | None:
    """x * sigmoid(x)."""
    for x, gate in (operands, operands[::-1]) if operator.function == "multiply" else ():
        if absorbed_call(gate, "sigmoid") == (x,):
            return compose.elementwise("silu", x)
    return None


PATTERNS = RulePass("patterns", [root_mean_square_norm, layer_norm, gelu, merge_halving, silu])

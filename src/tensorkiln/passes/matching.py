"""Small patterns that several rules look for."""

from tensorkiln.ir.graph import Value
from tensorkiln.passes.driver import absorbed_call, scalar


def with_scalar(x: Value, function: str) -> tuple[Value, float] | None:
    """(y, c) where x is `y function c`; for add and multiply, c may come first."""
    operands = absorbed_call(x, function) or ()
    for y, other in (operands, operands[::-1])[: 1 if function == "divide" else 2] if operands else ():
        if scalar(other) is not None:
            return y, float(scalar(other))
    return None


def unscaled(x: Value) -> tuple[Value, float]:
    """(y, c) where x is y * c."""
    if found := with_scalar(x, "multiply"):
        return found
    found = with_scalar(x, "divide")
    return (found[0], 1 / found[1]) if found and found[1] else (x, 1.0)

"""Gradients of graph values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

from tensorkiln.errors import ModelError
from tensorkiln.formats.native.table import unresolved
from tensorkiln.graph.tracing import Trace
from tensorkiln.graph.values import Value, traced
from tensorkiln.ir.cuts import upstream
from tensorkiln.passes.differentiation import function_between


@overload
def gradient(y: Value, x: Value) -> Value: ...
@overload
def gradient(y: Value, x: Sequence[Value]) -> list[Value]: ...
def gradient(y: Value, x: Value | Sequence[Value]) -> Value | list[Value]:
    """Of the sum of `y`'s elements, for a value that it was computed from, or for each of several."""
    if isinstance(x, Value):
        return gradient(y, [x])[0]
    if not isinstance(x, list | tuple) or not x or not all(isinstance(each, Value) for each in (y, *x)):
        raise ModelError("a gradient is of a graph value, for one or several others: an array is a constant")
    trace, variables = Trace.current(), list(map(traced, x))
    recorded = [trace.own(each).recorded for each in variables]
    earlier = {value for node in upstream(recorded) for value in node.inputs}
    if len(set(recorded) - earlier) < len(recorded):  # one is computed from another, whose gradient goes through it
        return [gradient(y, each) for each in x]
    body, captured = function_between(trace.graph, recorded, trace.own(traced(y)).recorded)
    operator = unresolved("gradient", {"body": body}, (True,) * len(variables))
    return list(map(Value, trace.apply(operator, [*variables, *map(trace.traced, captured)], len(variables))))

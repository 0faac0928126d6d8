"""Reverse-mode differentiation of core operators. The backward nodes are added through the active builder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tensorkiln import builder
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.ir.cuts import boundary, copied, upstream
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.operator import Operator, Requirements
from tensorkiln.ir.types import Array, TensorType, is_float
from tensorkiln.ops.elementwise import Bitcast, Quantize
from tensorkiln.ops.unresolved import Closure
from tensorkiln.passes.differentiation import layers, movement, pointwise  # noqa: F401  they fill the table
from tensorkiln.passes.differentiation.table import Step, rule_for, summed_to


def gradients(result: Value, variables: Sequence[Value]) -> list[Value]:
    """Of the sum of the result's elements. No variable is a constant."""
    nodes, varying = _on_path(result, variables)
    _check_rules(nodes)
    active, sums = builder.active(), {result: builder.full(result.shape, 1, result.dtype)}
    outer_origins = active.origins
    for node in reversed(nodes):
        if (gradient := sums.get(node.outputs[0])) is None:
            continue
        active.origins, rule = node.origins or outer_origins, rule_for(node.operator)
        for at, operand in enumerate(node.inputs):
            if rule and operand in varying and (part := rule(Step(node, at, gradient))) is not None:
                part = summed_to(part, operand.shape)
                sums[operand] = sums[operand] + part if operand in sums else part
    active.origins = outer_origins
    return [sums[x] if x in sums else builder.full(x.shape, 0, x.dtype) for x in variables]


def check_differentiable(result: Value, variables: Sequence[Value]) -> None:
    _check_rules(_on_path(result, variables)[0])


def _holds_floats(value: Value) -> bool:
    """A sequence may."""
    return not isinstance(value.type, TensorType) or is_float(value.dtype)


def _on_path(result: Value, variables: Sequence[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes through which the variables reach the result, in order, and the values that vary with them.

    An index or a comparison is constant almost everywhere. Quantised codes and a float's bits are not meant so.
    """
    if wrong := [x for x in (result, *variables) if not isinstance(x.type, TensorType) or not is_float(x.dtype)]:
        raise ModelError(f"only tensors of floats have gradients, not {wrong[0].type}")
    varying, reached = set(variables), list[Node]()
    for node in result.graph or ():
        if not varying.isdisjoint(node.inputs):
            reached.append(node)
            is_coded = isinstance(node.operator, Quantize | Bitcast) or not all(
                map(_holds_floats, varying & {*node.inputs})
            )
            varying.update(value for value in node.outputs if _holds_floats(value) or is_coded)
    needed, nodes = {result} & varying, []
    for node in reversed(reached):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(varying.intersection(node.inputs))
    return nodes[::-1], varying


def _check_rules(nodes: Iterable[Node]) -> None:
    if missing := list(dict.fromkeys(node.describe() for node in nodes if not rule_for(node.operator))):
        listed = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if missing[5:] else "")
        raise UnsupportedError(f"there is no rule for the gradient of {listed}")


@dataclass(frozen=True)
class _Variable(Operator):
    """Keeps an operand apart from its other uses, and from being folded, while it is differentiated."""

    is_foldable: ClassVar[bool] = False

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> Sequence[TensorType]:
        return inputs

    def evaluate(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return inputs


def gradients_of_call(function: Callable[..., Sequence[Value]], operands: Sequence[Value], count: int) -> list[Value]:
    """Of the function's one result, for so many of its first operands."""
    variables = [builder.apply(_Variable(), x) for x in operands[:count]]
    results = function(*variables, *operands[count:])
    if len(results) != 1 or not 0 < count <= len(operands):
        raise ModelError(f"a gradient is of one result and some operands, not of {len(results)} and {count}")
    found = gradients(results[0], variables)
    for variable in variables:
        assert variable.producer and variable.graph
        variable.replace_with(operand := variable.producer.inputs[0])
        variable.graph.remove(variable.producer)
        found = [operand if each is variable else each for each in found]
    return found


def function_between(graph: Graph, parameters: Sequence[Value], result: Value) -> tuple[Closure, list[Value]]:
    """The part of a program's graph that computes the result from the parameters, and what else it takes."""
    own, nodes = set(parameters), []
    needed, reached = upstream([result], lambda node: own.isdisjoint(node.outputs)), set(parameters)
    for node in graph:
        if node in needed and not reached.isdisjoint(node.inputs):
            nodes.append(node)
            reached.update(node.outputs)
    captured = [value for value in boundary(nodes, [result]) if value not in own]
    return Closure(copied(nodes, [*parameters, *captured], [result])[0], (), len(captured)), captured

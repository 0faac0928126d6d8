"""The one table of rules. A rule gives the gradient of one operand, or None where that is zero."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorkiln import builder
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.operator import Operator
from tensorkiln.ir.symbols import Shape


@dataclass(frozen=True)
class Step:
    node: Node
    at: int
    """Which operand's gradient is wanted. It may be given as broadcast."""
    gradient: Value
    """That of the node's first result."""

    @property
    def operator(self) -> Any:
        return self.node.operator

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.inputs

    @property
    def x(self) -> Value:
        return self.node.inputs[self.at]

    @property
    def y(self) -> Value:
        return self.node.outputs[0]


Rule: TypeAlias = Callable[[Step], Value | None]
RULES: dict[tuple[type[Operator], str | None], Rule] = {}
"""By the operator's class, and by its function or combiner if it has one."""


def rule(kind: type[Operator], *names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update({(kind, name): function for name in names or [None]})
        return function

    return register


def rule_for(operator: Operator) -> Rule | None:
    fields = vars(operator)
    return RULES.get((type(operator), fields.get("function") or fields.get("combiner") or fields.get("combine")))


def summed_to(gradient: Value, shape: Shape) -> Value:
    """Undoes broadcasting, of the operand or of the gradient."""
    repeated = [axis for axis, size in enumerate(shape) if size == 1 and gradient.shape[axis] != 1]
    return builder.expand(builder.reduce("add", gradient, repeated), shape)

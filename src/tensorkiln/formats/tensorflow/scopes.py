"""Builds a graph's nodes as unresolved operators: calls are inlined, and loops and branches get subgraphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tensorflow.flow import EXITS, MERGES, Branch, Conditional, Flow, Loop, Region, Tensor
from tensorkiln.formats.tensorflow.library import Library
from tensorkiln.formats.tensorflow.messages import FunctionDef, NodeDef
from tensorkiln.formats.tensorflow.nodes import refused, unresolved
from tensorkiln.formats.tensorflow.table import OWN, importers
from tensorkiln.ir.graph import Graph, Node, Origin, Value
from tensorkiln.ir.types import UnknownType
from tensorkiln.ops.unresolved import Closure, Unresolved, operator_of
from tensorkiln.system import limits

_MOST_RESULTS = 10_000
_WIDEST_NUMBER = 8  # the bytes that one byte of the file may become
_Captured = tuple[Closure, Sequence[Value]]


@dataclass
class Budget:
    """What one file may add, however often its functions and branches are built."""

    file_bytes: int
    nodes: int = 0
    constant_bytes: int = 0
    constants: dict[NodeDef, Any] = field(default_factory=dict)

    def spend_nodes(self, count: int) -> None:
        self.nodes += count
        limits.NODES.check("the model", self.nodes)

    def constant(self, node: NodeDef) -> Value:
        if node not in self.constants:
            self.constants[node] = node.typed("value", np.ndarray)
            self.constant_bytes += self.constants[node].nbytes
            limits.FOLDING_BYTES.check("filling constants", self.constant_bytes - _WIDEST_NUMBER * self.file_bytes)
        return Value.of(self.constants[node])


@dataclass
class Scope:
    """One graph that is being built, from the nodes of one region of a flow. A node is built when it is needed."""

    library: Library
    budget: Budget
    flow: Flow
    graph: Graph
    prefix: str = ""
    """The calls that lead to it."""
    outer: Scope | None = None
    own: Branch | Loop | None = None
    """What its region has beyond the outer one's."""
    region: Region = frozenset()
    values: dict[NodeDef, Sequence[Value]] = field(default_factory=dict)
    captures: dict[Value, Value] = field(default_factory=dict)

    def value(self, tensor: Tensor) -> Value:
        while True:
            region = self.flow.region(tensor)
            if self.outer and self.own not in region:
                return self._captured(self.outer.value(tensor))
            if not region <= self.region:
                gap = "a result that is used outside of its loop or branch"
                return self._insert(tensor.node, refused(tensor.node.operator, 0, gap), [], 1)[0]
            if not self.flow.passes_on(tensor.node):
                break
            tensor = self.flow.inputs[tensor.node][0]
        if tensor.node not in self.values:
            self._build_upstream(tensor.node)
        results = self.values[tensor.node]
        if tensor.port < len(results):
            return results[tensor.port]
        if (producer := results[0].producer if results else None) and operator_of(producer).gaps:
            return self._insert(tensor.node, operator_of(producer), producer.inputs, 1)[0]
        if tensor.node.operator in MERGES:
            return self._insert(tensor.node, refused("Merge", 0, "its result value_index"), [], 1)[0]
        raise ModelError(f"the tensor {str(tensor)!r} is used, but its node has {len(results)} results")

    def _captured(self, value: Value) -> Value:
        if value.constant is None and value not in self.captures:
            self.captures[value] = self.graph.add_input(UnknownType(), value.name)
        return self.captures.get(value, value)

    def _build_upstream(self, last: NodeDef) -> None:
        """In order, so that Python's stack grows only with the nesting."""
        needed, stack = {last}, [last]
        while stack:
            for node, _ in self.flow.inputs[stack.pop()]:
                is_inside = self.own is None or self.own in self.flow.regions[node]
                if is_inside and node not in needed and node not in self.values:
                    needed.add(node)
                    stack.append(node)
        self.budget.spend_nodes(len(needed))
        for node in sorted(needed, key=self.flow.places.__getitem__):
            if self.flow.regions[node] <= self.region and not self.flow.passes_on(node):
                self.build(node)

    def build(self, node: NodeDef) -> None:
        if node in self.values:
            return
        if node.operator in EXITS:
            self._build_loop(node, self.flow.loops[node])
        elif conditional := self.flow.conditionals.get(node):
            self._build_conditional(node, conditional)
        else:
            operands = list(map(self.value, self.flow.inputs[node]))
            try:
                self.values[node] = self._operate(node, operands)
            except limits.LimitError:
                raise
            except UnsupportedError as error:
                self.values[node] = self._insert(node, refused(node.operator, len(operands), str(error)), operands, 1)
            except ModelError as error:
                raise ModelError(f"{Origin(node.operator, self.prefix + node.name)}: {error}") from None

    def _operate(self, node: NodeDef, operands: list[Value]) -> Sequence[Value]:
        callees = self.library.callees(node)
        if self.library.is_call(node):
            return self._inline(node, callees[0], self.graph, operands)
        if callees:
            return self._build_functional(node, callees, operands)
        if node.operator in ("Const", "HostConst"):
            return [self.budget.constant(node)]
        if node.operator in MERGES:
            if len(operands) != 1:
                raise UnsupportedError("inputs that do not come one from each branch of a condition")
            return operands
        if not (importer := importers().get(node.operator)) or node.operator.startswith(OWN):
            raise UnsupportedError("the operator")
        attributes = {name: node.attribute(name) for name in node.encoded if importer.heeds(name)}
        count = _length(node.attribute(importer.count)) if importer.count else len(importer.results.split()) or 1
        if node.operator == "DepthwiseConv2dNative" and len(operands) == 2:  # so that a role can tell its channels
            [operands[1]] = self._add(node, OWN + "GroupedFilter", {}, operands[1:], 1)
        return self._add(node, node.operator, attributes, operands, count)

    def _add(
        self, node: NodeDef, name: str, attributes: Mapping[str, Any], operands: Sequence[Value], count: int
    ) -> Sequence[Value]:
        return self._insert(node, unresolved(name, attributes, len(operands), count), operands, count)

    def _insert(self, node: NodeDef, operator: Unresolved, inputs: Sequence[Value], count: int) -> Sequence[Value]:
        self.budget.spend_nodes(count)
        origin = Origin(operator.name.removeprefix(OWN), self.prefix + node.name)
        return self.graph.insert(Node(operator, inputs, [UnknownType()] * count, (origin,))).outputs

    def _control(
        self, node: NodeDef, name: str, subgraphs: Mapping[str, _Captured], operands: Sequence[Value], count: int
    ) -> Sequence[Value]:
        operator = unresolved(name, {key: closure for key, (closure, _) in subgraphs.items()}, len(operands), count)
        captured = [value for _, values in subgraphs.values() for value in values]
        return self._insert(node, operator, [*operands, *captured], count)

    def _choose(self, node: NodeDef, operands: Sequence[Value], branches: Sequence[_Captured]) -> Sequence[Value]:
        """The first operand is the selector. Of many branches, each lies in the `otherwise` of the one before."""
        if len(counts := {len(closure.graph.outputs) for closure, _ in branches}) > 1:
            raise ModelError("its branches give different numbers of results")
        limits.NESTING.check("a choice among branches", len(branches) - 1)
        first, *others = branches
        if len(others) > 1:
            inner = replace(self, graph=Graph(), captures={})
            passed = [inner.graph.add_input(UnknownType()) for _ in operands[1:]]
            selector = inner._add(node, OWN + "Previous", {}, [inner._captured(operands[0])], 1)
            rest = [(closure, list(map(inner._captured, captured))) for closure, captured in others]
            inner.graph.set_outputs(inner._choose(node, [*selector, *passed], rest))
            others = [(Closure(inner.graph, (), len(inner.captures)), list(inner.captures))]
        subgraphs = {"if_zero": first, "otherwise": (others or branches)[0]}
        return self._control(node, OWN + "If", subgraphs, operands, counts.pop())

    # Functions

    def _inline(self, call: NodeDef, function: FunctionDef, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        if len(arguments) != len(function.parameters):
            raise ModelError(f"its function takes {len(function.parameters)} values, not {len(arguments)}")
        flow = self.library.flow(function)
        inner = Scope(self.library, self.budget, flow, graph, f"{self.prefix}{call.name}/")
        inner.values |= {flow.named[name]: [x] for name, x in zip(function.parameters, arguments, strict=True)}
        return [inner.value(self.library.find(flow.named, result)) for result in function.results.values()]

    def _subgraph(self, call: NodeDef, function: FunctionDef) -> _Captured:
        graph = Graph()
        arguments = [graph.add_input(UnknownType(), name) for name in function.parameters]
        graph.set_outputs(self._inline(call, function, graph, arguments))
        graph.remove_dead_nodes()
        return Closure(graph), ()

    def _build_functional(self, node: NodeDef, functions: list[FunctionDef], operands: list[Value]) -> Sequence[Value]:
        subgraphs = [self._subgraph(node, function) for function in functions]
        if node.operator.endswith("While"):
            return self._control(
                node, OWN + "While", {"cond": subgraphs[0], "body": subgraphs[1]}, operands, len(operands)
            )
        if not operands:
            raise ModelError("its selector is missing")
        if node.operator.endswith("If"):
            [operands[0]] = self._add(node, OWN + "Truth", {}, operands[:1], 1)
        return self._choose(node, operands, subgraphs)

    # Regions

    def _within(self, own: Branch | Loop) -> Scope:
        limits.NESTING.check("the nesting of loops and branches", len(self.region) + 1)
        if own in self.region:
            raise ModelError("a loop or a branch lies within itself")
        return replace(self, graph=Graph(), outer=self, own=own, region=self.region | {own}, values={}, captures={})

    def _closed(self, results: Sequence[Tensor]) -> _Captured:
        self.graph.set_outputs(list(map(self.value, results)))
        self.graph.remove_dead_nodes()
        return Closure(self.graph, (), len(self.captures)), list(self.captures)

    def _build_conditional(self, merge: NodeDef, conditional: Conditional) -> None:
        sides = zip(conditional.branches, zip(*conditional.merges.values(), strict=True), strict=True)
        branches = [self._within(branch)._closed(results) for branch, results in sides]
        results = self._choose(merge, [self.value(conditional.selector)], branches)
        self.values |= {node: [result] for node, result in zip(conditional.merges, results, strict=True)}

    def _build_loop(self, exit: NodeDef, loop: Loop) -> None:
        def turn() -> Scope:
            inner = self._within(loop)
            inner.values |= {merge: [inner.graph.add_input(UnknownType(), merge.name)] for merge in loop.merges}
            inner.values |= {switch: [*inner.values[merge]] * 2 for switch, merge in loop.switches.items()}
            return inner

        assert loop.condition
        initial, following = zip(*map(self.flow.ends_of, loop.merges), strict=True)
        subgraphs = {"cond": turn()._closed([loop.condition]), "body": turn()._closed(following)}
        results = self._control(exit, OWN + "While", subgraphs, list(map(self.value, initial)), len(initial))
        self.values |= {node: [results[loop.merges.index(merge)]] for node, merge in loop.exits.items()}


def _length(attribute: Any) -> int:
    count = len(attribute) if isinstance(attribute, tuple) else attribute
    if not isinstance(count, int) or not 0 < count <= _MOST_RESULTS:
        raise ModelError(f"it cannot have {count!r:.40} results")
    return count

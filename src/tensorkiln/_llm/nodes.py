"""Adds ONNX operators to a program's graph."""

from __future__ import annotations

from typing import Any

from tensorkiln.formats.onnx.nodes import unresolved
from tensorkiln.formats.onnx.table import MICROSOFT
from tensorkiln.ir.graph import Graph, Node, Origin, Value
from tensorkiln.ir.types import Array, UnknownType

_OPSET = 23
_DOMAINS = dict.fromkeys(("GatherBlockQuantized", "GroupQueryAttention", "MatMulNBits"), MICROSOFT)
_DOMAINS["Linear"] = "tensorkiln"


class Nodes:
    def __init__(self, graph: Graph, before: Node | None = None) -> None:
        self._graph, self._before = graph, before
        self.scope = ""
        """The name of the nodes that are added from now on."""

    def add(self, name: str, *inputs: Value | Array | None, count: int = 1, **attributes: Any) -> Node:
        domain, given = _DOMAINS.get(name, ""), tuple(item is not None for item in inputs)
        operator = unresolved(domain, name, 1 if domain else _OPSET, attributes, given, count)
        values = [item if isinstance(item, Value) else Value.of(item) for item in inputs if item is not None]
        node = Node(operator, values, [UnknownType()] * count, (Origin(name, self.scope),))
        return self._graph.insert(node, self._before)

    def __call__(self, name: str, *inputs: Value | Array | None, **attributes: Any) -> Value:
        return self.add(name, *inputs, **attributes).output

"""A graph's functions, and how its nodes name each other's results."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tensorkiln.errors import ModelError
from tensorkiln.formats.expansion import check_expansion
from tensorkiln.formats.tensorflow.flow import Flow, Tensor
from tensorkiln.formats.tensorflow.messages import FunctionDef, NodeDef
from tensorkiln.formats.tensorflow.table import importers

PARAMETER = "_Arg"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_FUNCTION_ATTRIBUTES = {
    **dict.fromkeys(_CALLS, ("f",)),
    **dict.fromkeys(("If", "StatelessIf"), ("else_branch", "then_branch")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
}
_FLOW_RESULTS = {"Switch": "output_false output_true", "Merge": "output value_index"}
_REFERENCE = re.compile(r"([^:]+)(?::([^\d:][^:]*))?(?::([0-9]{1,4}))?")


class Library:
    def __init__(self, nodes: Sequence[NodeDef], functions: Mapping[str, FunctionDef]) -> None:
        self._functions, self._flows = functions, dict[FunctionDef, Flow]()
        self.main = Flow(nodes, self.find)

        def contents(function: FunctionDef) -> tuple[int, list[FunctionDef]]:
            return len(function.nodes), [callee for node in function.nodes for callee in self.callees(node)]

        check_expansion(FunctionDef((), {}, nodes), contents)

    def is_call(self, node: NodeDef) -> bool:
        return node.operator in _CALLS or node.operator in self._functions

    def callees(self, node: NodeDef) -> list[FunctionDef]:
        """Branches come in the order of the selector's values."""
        if node.operator in self._functions:
            return [self._functions[node.operator]]
        attributes = [node.attribute(name) for name in _FUNCTION_ATTRIBUTES.get(node.operator, ())]
        names = [name for item in attributes for name in (item if isinstance(item, tuple) else (item,))]
        if missing := [name for name in names if not isinstance(name, str) or name not in self._functions]:
            raise ModelError(f"the node {node.name!r} calls the function {missing[0]!r:.80}, which the graph lacks")
        if attributes and (not names or (len(names) != len(attributes) and "Case" not in node.operator)):
            raise ModelError(f"the node {node.name!r} calls {len(names)} functions")
        return [self._functions[name] for name in names]

    def flow(self, function: FunctionDef) -> Flow:
        """Each parameter is a node of it."""
        if function not in self._flows:
            parameters = [NodeDef(name, PARAMETER, (), (), {}) for name in function.parameters]
            self._flows[function] = Flow([*parameters, *function.nodes], self.find)
        return self._flows[function]

    def find(self, nodes: Mapping[str, NodeDef], reference: str) -> Tensor:
        """A graph writes `node:port`, and a function `node:result:index`."""
        if not (match := _REFERENCE.fullmatch(reference)) or not (node := nodes.get(match[1])):
            raise ModelError(f"the tensor {reference!r} is used but never computed: the graph may be cut short")
        names, index = self._result_names(node), int(match[3] or 0)
        if match[2] and names and match[2] not in names:
            raise ModelError(f"the tensor {reference!r} is none of the results of {node.operator}")
        return Tensor(node, index + names.index(match[2]) if match[2] in names else index)

    def _result_names(self, node: NodeDef) -> list[str]:
        if node.operator in self._functions:
            return list(self._functions[node.operator].results)
        importer = importers().get(node.operator)
        return (importer.results if importer else _FLOW_RESULTS.get(node.operator, "")).split()

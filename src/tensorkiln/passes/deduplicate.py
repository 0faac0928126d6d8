"""Computes once what a graph computes several times."""

from collections.abc import Hashable
from dataclasses import dataclass

from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ops.sizes import Check
from tensorkiln.passes.driver import Trace, all_graphs

_LARGEST_COMPARED_BYTES = 4096


@dataclass(frozen=True)
class Deduplicate:
    name: str = "deduplicate"

    def run(self, graph: Graph, trace: Trace | None = None) -> None:
        for each in all_graphs(graph):
            seen: dict[Hashable, Node] = {}
            for node in each:
                operator = node.operator
                key = operator.condition if isinstance(operator, Check) else (operator, *map(_identity, node.inputs))
                first = seen.setdefault(key, node)
                if first is node or (trace and trace.is_spent):
                    continue
                for value, twin in zip(node.outputs, first.outputs, strict=True):
                    value.replace_with(twin)
                each.remove(node)
                if trace:
                    trace.rewrites.append((self.name, node.describe()))


def _identity(value: Value) -> Hashable:
    array = value.constant
    if array is None or array.nbytes > _LARGEST_COMPARED_BYTES or array.dtype.hasobject:
        return value
    return array.dtype, array.shape, array.tobytes()

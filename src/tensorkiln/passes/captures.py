"""Lets branches and loops use directly what has become constant outside them, such as dequantised weights."""

from dataclasses import dataclass

from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ops.control import If, Loop
from tensorkiln.passes.driver import Trace


@dataclass(frozen=True)
class InlineConstantCaptures:
    name: str = "captures"

    def run(self, graph: Graph, trace: Trace | None = None) -> None:
        for node in graph.walk():
            operator = node.operator
            if not isinstance(operator, If | Loop) or (trace and trace.is_spent):
                continue
            first = operator.carried if isinstance(operator, Loop) else 0
            constants: dict[int, Value] = {
                place: x for place, x in enumerate(node.inputs) if place >= first and x.constant is not None
            }
            for subgraph in operator.subgraphs:
                for place, constant in constants.items():
                    subgraph.inputs[place].replace_with(constant)
                subgraph.inputs = [x for place, x in enumerate(subgraph.inputs) if place not in constants]
            node.set_inputs([x for place, x in enumerate(node.inputs) if place not in constants])
            if constants and trace:
                trace.rewrites.append((self.name, node.describe()))

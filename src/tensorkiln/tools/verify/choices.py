"""Sorts and suppressions inside a model, which turn a rounding into other rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.errors import Error
from tensorkiln.ir.cuts import boundary, upstream
from tensorkiln.ir.graph import Graph, Node
from tensorkiln.ops.selection import NonMaxSuppression, TopK
from tensorkiln.tools.verify.measure import Arrays, differing
from tensorkiln.tools.verify.reproducer import fed_by, varying_values
from tensorkiln.tools.verify.trial import Engine, Trial
from tensorkiln.tools.verify.witnesses import Saved, Witness


@dataclass(frozen=True)
class Choice:
    trial: Trial
    nodes: set[Node]
    """The source nodes that choose, and all that follow from them."""

    @staticmethod
    def of(trial: Trial) -> Choice:
        def origins_in(graph: Graph, _: Sequence[Any]) -> set[object]:
            return {origin for node in graph if _chooses(node) for origin in node.origins}

        origins, nodes = trial.with_graph(origins_in), set[Node]()
        for node in trial.program.graph:
            if origins.intersection(node.origins) or any(value.producer in nodes for value in node.inputs):
                nodes.add(node)
        return Choice(trial, nodes)

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.trial.names if self.trial.program.tensors[name].producer in self.nodes]

    def explains(
        self,
        expected: Arrays,
        got: Arrays,
        witness: Witness,
        engine: Engine,
        are_same: Callable[[Arrays, Arrays], bool],
    ) -> bool:
        """Whether its operands agree, and it gives each side's answer from that side's operands."""
        program = self.trial.program
        names = {value: name for name, value in program.tensors.items() if witness.knows(name)}
        varying = varying_values(program.graph)
        nodes = self.nodes | upstream(x for node in self.nodes for x in node.inputs if x not in varying)
        edge = boundary([node for node in program.graph if node in nodes], program.graph.outputs)
        inner = [value for value in edge if value.producer]
        if not inner or not names.keys() >= set(inner):
            return False
        operands = [names[value] for value in inner]
        try:
            theirs, ours = witness.give(operands), self.trial.up_to(operands).run(engine)
            return not differing(self.trial.measure.compare_all(ours, theirs)) and all(
                are_same(answer, fed_by(self.trial, nodes, edge, names, Saved(arrays)).run(engine))
                for answer, arrays in ((expected, theirs), (got, ours))
            )
        except Error:  # the witness cannot hand them over, or the nodes cannot stand alone
            return False


def _chooses(node: Node) -> bool:
    inner = (each for subgraph in node.operator.subgraphs for each in subgraph.walk())
    return any(isinstance(each.operator, TopK | NonMaxSuppression) for each in (node, *inner))

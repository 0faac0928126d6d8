"""Finds the loops and conditionals of TensorFlow 1, which a graph spells out in Enter, Switch, Merge and Exit.

Each tensor has a region: the loops that it is computed in, and the branches without which it is not computed.
"""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln.errors import ModelError
from tensorkiln.formats.tensorflow.messages import NodeDef
from tensorkiln.system import limits

SWITCHES = ("Switch", "RefSwitch", "_SwitchN")
ENTERS, EXITS, MERGES = ("Enter", "RefEnter"), ("Exit", "RefExit"), ("Merge", "RefMerge")
NEXT_ITERATIONS = ("NextIteration", "RefNextIteration")


class Tensor(NamedTuple):
    node: NodeDef
    port: int = 0

    def __str__(self) -> str:
        return f"{self.node.name}:{self.port}" if self.port else self.node.name


@dataclass(frozen=True)
class Branch:
    """Where a selector has a certain value. For a predicate, 1 is true."""

    source: Tensor
    """The selector as it was before any Identity."""
    choice: int
    selector: Tensor = field(compare=False)


@dataclass(eq=False)
class Loop:
    enters: list[NodeDef] = field(default_factory=list)
    merges: list[NodeDef] = field(default_factory=list)
    """One for each variable."""
    switches: dict[NodeDef, NodeDef] = field(default_factory=dict)
    """Each with its variable's Merge, and so are the `exits`."""
    exits: dict[NodeDef, NodeDef] = field(default_factory=dict)
    condition: Tensor | None = None


@dataclass(eq=False)
class Conditional:
    """Merges that one test serves. None of them depends on another."""

    selector: Tensor
    branches: Sequence[Branch]
    merges: dict[NodeDef, Sequence[Tensor]] = field(default_factory=dict)
    """Each with what it takes from each branch."""


Region = frozenset[Branch | Loop]


class Flow:
    """The nodes of a graph or a function. `find` gives the tensor that a node's input names."""

    def __init__(self, nodes: Sequence[NodeDef], find: Callable[[Mapping[str, NodeDef], str], Tensor]) -> None:
        self.named: dict[str, NodeDef] = {}
        if twice := [node.name for node in nodes if self.named.setdefault(node.name, node) is not node]:
            raise ModelError(f"the node {twice[0]!r} is defined twice")
        self.inputs = {node: [find(self.named, name) for name in node.inputs] for node in nodes}
        self.loops: dict[NodeDef, Loop] = {}
        """For the Enter, Merge, Switch and Exit nodes of loops."""
        self.conditionals: dict[NodeDef, Conditional] = {}
        self.regions: dict[NodeDef, Region] = {}
        self._branches: dict[NodeDef, Tensor] = {}
        self._find_loops(nodes)
        self.places = self._place_nodes(nodes)
        """The nodes in an order in which they can be built."""

    def region(self, tensor: Tensor) -> Region:
        region = self.regions[tensor.node]
        if (source := self._branches.get(tensor.node)) is None:
            return region
        return region | {Branch(source, tensor.port, self.inputs[tensor.node][1])}

    def passes_on(self, node: NodeDef) -> bool:
        """Whether its results are its first input, as another region sees it."""
        return node in self._branches or node.operator in (*ENTERS, *NEXT_ITERATIONS, "LoopCond")

    def ends_of(self, merge: NodeDef) -> tuple[Tensor, Tensor]:
        """A loop variable's first value, and its next one."""
        first, following = sorted(self.inputs[merge], key=lambda x: x.node.operator in NEXT_ITERATIONS)
        return self.inputs[first.node][0], following

    def _source(self, tensor: Tensor) -> Tensor:
        for _ in self.inputs:  # there may be a cycle
            if tensor.node.operator != "Identity" or not self.inputs[tensor.node]:
                break
            tensor = self.inputs[tensor.node][0]
        return tensor

    def _find_loops(self, nodes: Sequence[NodeDef]) -> None:
        def chosen(operators: Sequence[str], count: int) -> list[NodeDef]:
            found = [node for node in nodes if node.operator in operators]
            if wrong := [node for node in found if count and len(node.inputs) != count]:
                raise ModelError(f"{wrong[0].operator} node {wrong[0].name!r} has the wrong number of inputs")
            return found

        frames: dict[str, Loop] = {}
        chosen((*NEXT_ITERATIONS, "LoopCond"), 1)
        for node in chosen(ENTERS, 1):
            self.loops[node] = frames.setdefault(node.typed("frame_name", str), Loop())
            self.loops[node].enters.append(node)
        for node in chosen(MERGES, 0):
            others = [x.node for x in self.inputs[node] if x.node.operator not in NEXT_ITERATIONS]
            if len(others) < len(node.inputs):
                if len(node.inputs) != 2 or not others or others[0].operator not in ENTERS:
                    raise ModelError(f"Merge node {node.name!r} closes a cycle that is no loop")
                self.loops[node] = self.loops[others[0]]
                self.loops[node].merges.append(node)
        for node in chosen(SWITCHES, 2):
            data, selector = map(self._source, self.inputs[node])
            if selector.node.operator != "LoopCond":
                self._branches[node] = selector
            elif (loop := self.loops.get(data.node)) and data.node in loop.merges:
                self.loops[node], loop.switches[node], loop.condition = loop, data.node, selector
            else:
                raise ModelError(f"Switch node {node.name!r} follows a loop's condition, but none of its variables")
        for node in chosen(EXITS, 1):
            switch, port = self._source(self.inputs[node][0])
            if port or not (loop := self.loops.get(switch)) or switch not in loop.switches:
                raise ModelError(f"Exit node {node.name!r} ends no loop")
            self.loops[node], loop.exits[node] = loop, loop.switches[switch]

    def _before(self, node: NodeDef) -> list[Tensor]:
        """Without the edges that close loops. A loop ends only when all that it takes is there."""
        if node.operator in EXITS:
            return [*self.inputs[node], *map(Tensor, self.loops[node].enters)]
        if node.operator in MERGES and node in self.loops:
            return [x for x in self.inputs[node] if x.node.operator in ENTERS]
        return [*self.inputs[node], *(Tensor(self.named[name], -1) for name in node.controls if name in self.named)]

    def _place_nodes(self, nodes: Sequence[NodeDef]) -> dict[NodeDef, int]:
        before = {node: self._before(node) for node in nodes}
        try:
            order = list(graphlib.TopologicalSorter({n: [x.node for x in before[n]] for n in nodes}).static_order())
        except graphlib.CycleError as error:
            raise ModelError(f"the node {error.args[1][0].name!r} depends on itself") from None
        levels: dict[NodeDef, int] = {}  # the most Merges on a path to it
        groups: dict[object, Conditional] = {}
        for node in order:
            levels[node] = max((levels[x.node] for x in before[node]), default=0) + (node.operator in MERGES)
            regions = [self.region(x) if x.port >= 0 else self.regions[x.node] for x in before[node]]
            if node.operator in MERGES and node not in self.loops and node.inputs:
                common = frozenset.intersection(*regions[: len(node.inputs)])
                self.regions[node] = _joined([common, *regions[len(node.inputs) :]])
                self._group(node, groups, levels[node])
            elif node.operator in EXITS:
                self.regions[node] = _joined(regions) - {self.loops[node]}
            else:
                self.regions[node] = _joined([*regions, frozenset([self.loops[node]] if node in self.loops else ())])
            if self.regions[node]:
                limits.NESTING.check("the nesting of loops and branches", len(self.regions[node]))
        return {node: place for place, node in enumerate(order)}

    def _group(self, merge: NodeDef, groups: dict[object, Conditional], level: int) -> None:
        """Leaves out a Merge whose inputs do not come one from each branch of a selector."""
        inputs = self.inputs[merge]
        branches = [{each.source: each for each in self.region(x) if isinstance(each, Branch)} for x in inputs]
        for source in sorted(branches[0], key=str):
            sides = {
                found[source].choice: (found[source], x)
                for found, x in zip(branches, inputs, strict=True)
                if source in found
            }
            if len(inputs) > 1 and sorted(sides) == list(range(len(inputs))):
                ways, taken = zip(*(sides[choice] for choice in sorted(sides)), strict=True)
                key = ways[0].selector, len(ways), self.regions[merge], level
                self.conditionals[merge] = groups.setdefault(key, Conditional(ways[0].selector, ways))
                self.conditionals[merge].merges[merge] = taken
                return


def _joined(regions: Iterable[Region]) -> Region:
    distinct = set(filter(None, regions))
    return distinct.pop() if len(distinct) == 1 else frozenset().union(*distinct)

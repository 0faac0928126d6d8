"""Leaves to the CPU backend what has no GPU kernel, with the fewest tensors crossing and the fewest turns."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from tensorkiln.backends.gpu.host_parts import move_to_host, sizes_of
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Graph, Node
from tensorkiln.ir.symbols import Symbol
from tensorkiln.ops.elementwise import Pointwise
from tensorkiln.ops.indexing import Gather
from tensorkiln.ops.movement import Movement
from tensorkiln.ops.sizes import Check, FromSizes, Iota, ToSizes
from tensorkiln.passes.driver import Trace

_LIGHT = (Pointwise, Movement, Gather, FromSizes, ToSizes, Iota)
"""What costs no more than its transfer would, and may therefore follow its neighbours to the host."""


@dataclass(frozen=True)
class Partition:
    """A branch or a loop goes to one side as a whole, so that nothing crosses in each iteration."""

    has_kernel: Callable[[Node], bool]
    name: str = "partition"

    def _suits_device(self, node: Node) -> bool:
        inner = (each for subgraph in node.operator.subgraphs for each in subgraph)
        return isinstance(node.operator, Check) or (self.has_kernel(node) and all(map(self._suits_device, inner)))

    def run(self, graph: Graph, trace: Trace | None = None) -> None:
        if not (forced := [node for node in graph if not self._suits_device(node)]):
            return
        turns = _turns(graph, _host_side(graph, forced))
        for node in itertools.chain(*turns):
            inputs = node.inputs
            graph.remove(node)
            graph.insert(node).set_inputs(inputs)
        wanted: set[Symbol] = set()
        for number, nodes in reversed(list(enumerate(turns))):
            used = [node.symbols_used() | symbols.symbols_in(sizes_of(node.inputs)) for node in nodes]
            if number % 2 and nodes:
                move_to_host(graph, nodes, wanted)
            wanted.update(*used)


def _neighbours(node: Node) -> list[Node]:
    producers = [value.producer for value in node.inputs if value.producer]
    return [*producers, *(user for value in node.outputs for user in value.users)]


def _host_side(graph: Graph, forced: Sequence[Node]) -> set[Hashable]:
    """A minimum cut, in which a tensor costs one unless all its nodes are on one side. A tie goes to the device."""
    near, stack = set(forced), list(forced)
    while stack:
        found = [node for node in _neighbours(stack.pop()) if node not in near and isinstance(node.operator, _LIGHT)]
        near.update(found)
        stack += found
    vertices: dict[Node | None, Hashable] = {node: node for node in near}
    vertices.update(dict.fromkeys([*forced, graph.end, None], "host"))
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for value in {value for node in near for value in (*node.inputs, *node.outputs) if value.constant is None}:
        room[value, "in"][value, "out"] = 1
        for node in (value.producer, *value.users):
            vertex = vertices.get(node, "device")
            room[vertex][value, "in"] = room[value, "out"][vertex] = math.inf
    while "device" in (reached := _reach(room)):
        end: Hashable = "device"
        while end != "host":
            start = reached[end]
            room[start][end] -= 1
            room[end][start] += 1
            end = start
    return {*forced, *reached}


def _reach(room: dict[Hashable, dict[Hashable, float]]) -> dict[Hashable, Hashable]:
    """Each vertex that more flow could reach from the host, with the one before it."""
    reached: dict[Hashable, Hashable] = {"host": None}
    queue: list[Hashable] = ["host"]
    for start in queue:
        found = [end for end, left in room[start].items() if left and end not in reached]
        reached.update(dict.fromkeys(found, start))
        queue += found
    return reached


def _turns(graph: Graph, on_host: set[Hashable]) -> list[list[Node]]:
    """The device has the even turns. Each node takes the first that it can, but none overtakes a check."""
    turns: list[list[Node]] = []
    taken: dict[Node | Symbol | None, int] = {}
    checked = 0
    for node in graph:
        needs = (*(value.producer for value in node.inputs), *node.symbols_used())
        turn = max([checked, *(taken.get(need, 0) for need in needs)])
        if isinstance(node.operator, Check):
            checked = turn
        elif turn % 2 != (node in on_host):
            turn += 1
        taken.update(dict.fromkeys((node, *node.operator.binds), turn))
        turns += [[] for _ in range(turn + 1 - len(turns))]
        turns[turn].append(node)
    return turns

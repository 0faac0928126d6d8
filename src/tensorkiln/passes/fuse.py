"""Groups pointwise operators with each other, with the kernel before them, or with the reduction after them."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ops.elementwise import Pointwise, Quantize
from tensorkiln.ops.fused import Formula, Fused
from tensorkiln.ops.reduction import Reduce
from tensorkiln.passes.driver import Trace, all_graphs

_MOST_STEPS = 48


@dataclass(frozen=True)
class Fuse:
    has_kernel: Callable[[Node], bool]
    takes_epilogue: Callable[[Node], bool]
    name: str = "fuse"

    def run(self, graph: Graph, trace: Trace | None = None) -> None:
        for each in all_graphs(graph):
            positions = {node: position for position, node in enumerate(each)}
            for root in reversed(positions):
                if not root.graph or not isinstance(root.operator, Pointwise | Reduce) or not self.has_kernel(root):
                    continue
                members, head = self._group(root, positions)
                if (head or len(members) > 1) and not (trace and trace.is_spent):
                    _replace(each, members, head)
                    if trace:
                        trace.rewrites.append((self.name, root.describe()))

    def _group(self, root: Node, positions: dict[Node, int]) -> tuple[list[Node], Node | None]:
        """Grows from the root toward the inputs, latest node first, so that a value's users are decided before it."""
        members, head = {root: None}, None
        pattern = _repeats(root.inputs[0] if isinstance(root.operator, Reduce) else root.output)
        frontier: list[tuple[int, Node]] = []
        seen: set[Node] = set()

        def reach(node: Node) -> None:
            for producer in {value.producer for value in node.inputs if value.producer} - seen:
                seen.add(producer)
                heapq.heappush(frontier, (-positions[producer], producer))

        reach(root)
        while frontier and len(members) < _MOST_STEPS:
            _, node = heapq.heappop(frontier)
            if len(node.outputs) != 1 or not members.keys() >= node.output.users.keys() or not self.has_kernel(node):
                continue
            if _repeats(node.output) != pattern:
                continue
            if head and isinstance(node.operator, Quantize):
                continue  # it ends another kernel's epilogue, whose narrow result is the cheaper one to store
            if isinstance(node.operator, Pointwise):
                members[node] = None
                reach(node)
            elif not head and isinstance(root.operator, Pointwise) and self.takes_epilogue(node):
                head = node
        return list(members)[::-1], head


def _repeats(value: Value) -> tuple[bool, ...]:
    """Within a pointwise group, two values have one shape if their axes of size 1 are the same."""
    return tuple(size == 1 for size in value.shape)


def _replace(graph: Graph, members: list[Node], head: Node | None) -> None:
    root = members[-1]
    steps = [node for node in members if isinstance(node.operator, Pointwise)]
    inner = [node.output for node in steps]
    first = [head.output] if head else []
    operands = list(dict.fromkeys(x for node in steps for x in node.inputs if x not in inner and x not in first))
    numbers = {value: number for number, value in enumerate([*first, *operands, *inner])}
    formula = Formula(
        tuple(
            (node.operator, tuple(numbers[x] for x in node.inputs))
            for node in steps
            if isinstance(node.operator, Pointwise)
        )
    )
    head_inputs = head.inputs if head else ()
    operator = Fused(
        formula, head.operator if head else None, len(head_inputs), None if root in steps else root.operator
    )
    replaced = [head, *members] if head else members
    origins = tuple(dict.fromkeys(origin for node in replaced for origin in node.origins))
    fused = graph.insert(Node(operator, [*head_inputs, *operands], [root.output.type], origins), root)
    fused.output.name = root.output.name
    root.output.replace_with(fused.output)
    for node in replaced:
        graph.remove(node)

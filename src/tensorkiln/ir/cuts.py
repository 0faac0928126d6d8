"""Parts of graphs, as copies that leave the whole as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tensorkiln.ir.graph import Graph, Node, Value


def upstream(values: Iterable[Value], includes: Callable[[Node], bool] = lambda node: True) -> set[Node]:
    """The producers of the values, and theirs in turn, as far as they are included."""
    found: set[Node] = set()
    stack = list(values)
    while stack:
        if (node := stack.pop().producer) and node not in found and includes(node):
            found.add(node)
            stack += node.inputs
    return found


def boundary(nodes: Sequence[Node], outputs: Sequence[Value] = ()) -> list[Value]:
    """What the nodes and the outputs need from elsewhere, but for constants."""
    inside = set(nodes)
    used = dict.fromkeys([*(value for node in nodes for value in node.inputs), *outputs])
    return [value for value in used if value.constant is None and value.producer not in inside]


def copied(
    nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[Graph, dict[Value, Value]]:
    """With the copy of each value. Arrays and subgraphs are shared."""
    graph = Graph()
    copies = {value: graph.add_input(value.type, value.name) for value in inputs}

    def copy(value: Value) -> Value:
        if value not in copies:
            assert value.constant is not None
            copies[value] = Value(value.type, value.name, value.constant)
        return copies[value]

    for node in nodes:
        types = [value.type for value in node.outputs]
        twin = graph.insert(Node(node.operator, map(copy, node.inputs), types, node.origins))
        for value, result in zip(node.outputs, twin.outputs, strict=True):
            copies[value], result.name = result, value.name
    graph.set_outputs(list(map(copy, outputs)))
    return graph, copies

"""Cuts a model down to a few nodes that still show a difference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tensorkiln.errors import Error
from tensorkiln.ir.cuts import boundary, upstream
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import STRING
from tensorkiln.tools.verify.cuts import cut
from tensorkiln.tools.verify.measure import Arrays
from tensorkiln.tools.verify.trial import Trial
from tensorkiln.tools.verify.witnesses import Witness

_DEPTHS = (1, 2, 3, 4, 6, 8, 16, 32)


@dataclass(frozen=True)
class Reproducer:
    trial: Trial
    expected: Arrays


def cut_down(
    whole: Trial, witness: Witness, shows: Callable[[Trial, Arrays], bool], deepest: int = _DEPTHS[-1]
) -> Reproducer:
    """Takes in ever more of the nodes before the outputs, until the cut `shows` the fault; at worst, all of them."""
    program, expected = whole.program, witness.give(whole.names)
    names = {value: name for name, value in program.tensors.items() if witness.knows(name)}
    varying = varying_values(program.graph)

    def is_inseparable(node: Node) -> bool:
        """Weights stay constants, and a tensor that the witness cannot give cannot become an input."""
        return any(value not in varying or (value.users and value not in names) for value in node.outputs)

    nodes: set[Node] = set()
    edge = list(program.graph.outputs)
    for depth in range(1, deepest + 1):
        nodes |= {value.producer for value in edge if value.producer}
        nodes |= upstream((value for node in nodes for value in node.inputs), is_inseparable)
        edge = boundary([node for node in program.graph if node in nodes], program.graph.outputs)
        try:
            if depth in _DEPTHS and shows(trial := fed_by(whole, nodes, edge, names, witness), expected):
                return Reproducer(trial, expected)
        except Error:  # these nodes cannot stand alone
            continue
        if not any(value.producer for value in edge):
            break
    return Reproducer(whole, expected)


def varying_values(graph: Graph) -> set[Value]:
    """Those that depend on an input."""
    varying = set(graph.inputs)
    for node in graph:
        varying.update(node.outputs if varying.intersection(node.inputs) else ())
    return varying


def fed_by(whole: Trial, nodes: set[Node], edge: list[Value], names: dict[Value, str], witness: Witness) -> Trial:
    """The `nodes` alone, with the witness's tensors at their `edge`."""
    program = whole.program
    ports = dict(zip(program.graph.inputs, program.inputs, strict=True))
    inner = [value for value in edge if value not in ports]
    arrays = witness.give([names[value] for value in inner]) if inner else {}
    for value in inner:
        if (array := arrays.get(names[value])) is None:
            raise Error(f"{names[value]!r} is not a tensor")
        ports[value] = Port(names[value], STRING if array.dtype.kind == "U" else array.dtype, array.shape)
    inputs = {value: ports[value] for value in edge}
    available = {**whole.feeds, **arrays}
    feeds = {port.name: available[port.name] for port in inputs.values() if port.name in available}
    return replace(whole, program=cut(program, whole.names, nodes, inputs), feeds=feeds)

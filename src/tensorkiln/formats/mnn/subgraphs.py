"""Wires a branch or a loop to its subgraphs, whose tensors the file connects by their names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.mnn.flatbuffer import Table
from tensorkiln.formats.mnn.scope import Scope, Tensor
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import UnknownType
from tensorkiln.ops.unresolved import Closure

_COUNTERS = 2  # the number of the turn, and whether to go on


def called(node: Table) -> list[str]:
    """The names of a node's subgraphs."""
    return [name for key, name in (node["parameters"] or {}).items() if key.endswith("_graph") and name]


@dataclass(frozen=True)
class Wiring:
    subgraphs: Mapping[str, Table]
    read: Callable[[Table, Scope], None]
    """Reads the nodes of a graph into a scope that has its inputs."""

    def _names(self, graph: str, side: str) -> list[str]:
        names = Scope(self.subgraphs[graph]["tensors"])
        return [names.name(index) for index in self.subgraphs[graph][side].tolist()]

    def _opened(self, graph: str, arguments: Sequence[Tensor], places: Mapping[str, int]) -> tuple[Scope, list[Tensor]]:
        """A graph that takes all the arguments, of which the subgraph uses those at its inputs' places."""
        stored = self.subgraphs[graph]
        scope = Scope(stored["tensors"])
        parameters = [Tensor(scope.graph.add_input(UnknownType(), ""), x.layout, x.is_constant) for x in arguments]
        for index in stored["inputs"].tolist():
            if places.get(name := scope.name(index), len(parameters)) >= len(parameters):
                raise ModelError(f"nothing is given for the input {name!r} of the subgraph {graph!r}")
            scope.define(index, parameters[places[name]])
        self.read(stored, scope)
        return scope, parameters

    def _results(self, graph: str, scope: Scope) -> dict[str, Tensor]:
        return {scope.name(index): scope.tensor(index) for index in self.subgraphs[graph]["outputs"].tolist()}

    def branch(self, scope: Scope, wiring: Table, inputs: list[Tensor]) -> list[Tensor]:
        arms, results = {}, []
        for side, key in enumerate(("then_graph", "else_graph")):
            inner, _ = self._opened(wiring[key], inputs, _places(wiring["inputs"]))
            named = {inner.name(index): tensor for index, tensor in inner.tensors.items()}
            results.append([named[names["names"][side]] for names in wiring["outputs"]])
            arms[key] = _closure(inner, results[-1])
        values = scope.add("If", [x.value for x in inputs], arms, len(results[0]))
        layouts = (other.layout if x.is_constant else x.layout for x, other in zip(*results, strict=True))
        return list(map(Tensor, values, layouts))

    def loop(self, scope: Scope, wiring: Table, inputs: list[Tensor]) -> list[Tensor]:
        return (self._tested_loop if wiring["cond_graph"] else self._counted_loop)(scope, wiring, inputs)

    def _counted_loop(self, scope: Scope, wiring: Table, inputs: list[Tensor]) -> list[Tensor]:
        """ONNX's. The body takes the counters and what is carried. It gives a condition, that, and rows to stack."""
        graph = wiring["body_graph"]
        inner, parameters = self._opened(
            graph, inputs, {name: at for at, name in enumerate(self._names(graph, "inputs"))}
        )
        going, *results = map(inner.tensor, self.subgraphs[graph]["outputs"].tolist())
        attributes = {"body": _closure(inner, [going, *results]), "kept": _kept(parameters[_COUNTERS:], results)}
        values = scope.add("While", [x.value for x in inputs], attributes, len(results))
        return [Tensor(value, x.layout) for value, x in zip(values, results, strict=True)]

    def _tested_loop(self, scope: Scope, wiring: Table, inputs: list[Tensor]) -> list[Tensor]:
        """TensorFlow's. Each input of either subgraph is a variable, which an output of the body may update."""
        test, body, given = wiring["cond_graph"], wiring["body_graph"], _places(wiring["inputs"])
        places = {name: at for at, name in enumerate(given)}
        initial = [inputs[at] for at in given.values()]
        condition, _ = self._opened(test, initial, places)
        inner, parameters = self._opened(body, initial, places)
        computed, following = self._results(body, inner), list(parameters)
        for source, target in (update["names"] for update in wiring["updates"]):
            if source not in computed or target not in places:
                raise UnsupportedError(f"a loop that updates {target!r} from {source!r}, which its body does not give")
            following[places[target]] = computed[source]
            places.setdefault(source, places[target])
        if loose := [name for name in wiring["outputs"] if name not in places]:
            raise UnsupportedError(f"a loop whose result {loose[0]!r} has no value before its first turn")
        attributes = {
            "condition": _closure(condition, list(self._results(test, condition).values())[:1]),
            "body": _closure(inner, following),
            "kept": _kept(parameters, following),
        }
        values = scope.add("tested_loop", [x.value for x in initial], attributes, len(initial))
        return [Tensor(values[places[name]], following[places[name]].layout) for name in wiring["outputs"]]


def _places(aliases: Sequence[Table]) -> dict[str, int]:
    return {name: at for at, names in enumerate(aliases) for name in names["names"]}


def _kept(parameters: Sequence[Tensor], following: Sequence[Tensor]) -> tuple[int, ...]:
    """MNN's subgraphs see nothing outside them, so a loop carries even what never changes."""
    return tuple(at for at, (old, new) in enumerate(zip(parameters, following, strict=False)) if old.value is new.value)


def _closure(scope: Scope, results: Sequence[Tensor]) -> Closure:
    scope.graph.set_outputs([x.value for x in results])
    scope.graph.remove_dead_nodes()
    return Closure(scope.graph, tuple(Port(x.name, None, None) for x in scope.graph.inputs))

"""Runs a program, or a part of it, on one set of inputs. Nothing here touches the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tensorkiln.backends import Backend, bind_inputs
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.interpreter import Bindings, run_graph, run_node
from tensorkiln.ir.program import Program
from tensorkiln.ir.types import Array
from tensorkiln.model.feeds import accept_feeds
from tensorkiln.passes.driver import Pass, run_passes
from tensorkiln.passes.specialise import Specialised, compile_program
from tensorkiln.tools.verify.cuts import up_to
from tensorkiln.tools.verify.measure import Arrays, Measure, flattened

Result = TypeVar("Result")
Engine = Callable[[Graph, Sequence[Any]], Sequence[Any]]
"""Gives a graph's outputs for its inputs, and may change the graph."""


def bindings_of(graph: Graph, arrays: Sequence[Any]) -> Bindings:
    return bind_inputs([value.type for value in graph.inputs], arrays)


def interpret(graph: Graph, arrays: Sequence[Any]) -> list[Any]:
    """As the reference backend, without its copy of the weights."""
    return run_graph(graph, arrays, bindings_of(graph, arrays))


def interpreting_after(passes: Sequence[Pass]) -> Engine:
    def engine(graph: Graph, arrays: Sequence[Any]) -> list[Any]:
        run_passes(passes, graph)
        return interpret(graph, arrays)

    return engine


def compiling(backend: Backend) -> Engine:
    return lambda graph, arrays: backend.compile(graph).run(arrays)


def compiling_once(backend: Backend) -> Engine:
    """For one program. Its code is kept while the inputs keep their shapes, and break no guard."""
    kept: dict[object, Any] = {}

    def engine(graph: Graph, arrays: Sequence[Any]) -> Sequence[Any]:
        shapes = tuple(getattr(array, "shape", None) for array in arrays)
        executable = kept.pop(shapes, None) or backend.compile(graph)
        kept.clear()
        results: Sequence[Any] = executable.run(arrays)
        kept[shapes] = executable
        return results

    return engine


def step_through(graph: Graph, arrays: Sequence[Any], bindings: Bindings) -> Iterator[tuple[Node, Mapping[Value, Any]]]:
    """Interprets a graph. After each node, yields it with the arrays that are alive, its own among them."""
    alive: dict[Value, Any] = dict(zip(graph.inputs, arrays, strict=True))
    last_users = {value: node for node in (*graph, graph.end) for value in node.inputs}
    for node in graph:
        operands = [alive.get(value, value.constant) for value in node.inputs]
        alive.update(zip(node.outputs, run_node(node, operands, bindings), strict=True))
        yield node, alive
        for value in (*node.inputs, *node.outputs):
            if last_users.get(value, node) is node:
                alive.pop(value, None)
    yield graph.end, alive


@dataclass(frozen=True)
class Trial:
    program: Program
    feeds: Mapping[str, Any]
    measure: Measure = field(default_factory=lambda: Measure(0))
    states: dict[str, Array] = field(default_factory=dict)
    """Every run starts from these, so that unseeded random numbers are the same in each."""

    @property
    def names(self) -> list[str]:
        return [port.name for port in self.program.outputs]

    def up_to(self, names: Sequence[str]) -> Trial:
        return self if list(names) == self.names else replace(self, program=up_to(self.program, names))

    def with_graph(self, use: Callable[[Graph, Sequence[Any]], Result]) -> Result:
        """Calls `use` with a new graph and its inputs: the variant that a loaded model would run on these feeds."""
        arrays = accept_feeds(self.program.inputs, self.feeds)

        def attempt(specialised: Specialised) -> Result:
            for name, value in zip(self.names, specialised.graph.outputs, strict=False):
                self.measure.note_grid(name, value)
            states = [self.states.setdefault(name, initial) for name, initial in specialised.states.items()]
            return use(specialised.graph, [*arrays, *states])

        self.program.check_source()
        return compile_program(self.program, attempt, arrays, self.states)

    def run(self, engine: Engine = interpret) -> Arrays:
        pairs = zip(self.names, self.with_graph(engine), strict=False)
        return {part: array for name, result in pairs for part, array in flattened(name, result).items()}

    def agrees(self, engine: Engine, expected: Arrays) -> bool:
        return all(each.is_same for each in self.measure.compare_all(self.run(engine), expected))

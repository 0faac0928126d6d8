"""Branches and loops. `kept` has the positions of the carried tensors that a loop's body passes on unchanged."""

from collections.abc import Sequence

from tensorkiln import builder
from tensorkiln.builder.loops import Step
from tensorkiln.formats.mnn.operators.functions import truth
from tensorkiln.formats.mnn.table import Integers, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import LARGEST_EXTENT, Size
from tensorkiln.ir.types import INT32
from tensorkiln.passes.specialise import Subgraph


def _changing(values: Sequence[Value], kept: Integers) -> list[Value]:
    return [x for at, x in enumerate(values) if at not in kept]


def _completed(changing: Sequence[Value], initial: Sequence[Value], kept: Integers) -> list[Value]:
    """With those that are kept in their places. What follows the carried tensors stays last."""
    values = list(changing)
    for at in kept:
        values.insert(at, initial[at])
    return values


@imports("If")
def if_(condition: Value, *rest: Value, then_graph: Subgraph, else_graph: Subgraph) -> list[Value]:
    holds = builder.size(truth(condition))
    return builder.branch(holds, lambda: then_graph(condition, *rest), lambda: else_graph(condition, *rest))


@imports("While")
def counted_loop(limit: Value, condition: Value, *initial: Value, body: Subgraph, kept: Integers) -> list[Value]:
    def step(index: Size, carried: list[Value]) -> Step:
        going, *results = body(
            builder.tensor(index, INT32), builder.tensor(1, INT32), *_completed(carried, initial, kept)
        )
        return truth(going), _changing(results[: len(initial)], kept), results[len(initial) :]

    count = symbols.minimum(builder.size(limit), LARGEST_EXTENT) * builder.size(truth(condition))
    rows = () if len(body.closure.graph.outputs) == 1 + len(initial) else None
    return _completed(builder.loop(count, _changing(initial, kept), step, rows), initial, kept)


@imports("tested_loop")
def tested_loop(*initial: Value, condition: Subgraph, body: Subgraph, kept: Integers) -> list[Value]:
    def step(_: Size, carried: list[Value]) -> Step:
        following = body(*_completed(carried, initial, kept))
        return truth(condition(*following)[0]), _changing(following, kept), []

    count = LARGEST_EXTENT * builder.size(truth(condition(*initial)[0]))
    return _completed(builder.loop(count, _changing(initial, kept), step, rows=()), initial, kept)

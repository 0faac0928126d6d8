"""Branches and loops, as the reader gives them for TensorFlow 1's nodes and TensorFlow 2's functions alike."""

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln import builder
from tensorkiln.builder.loops import Step
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tensorflow.operators.lists import WRITES
from tensorkiln.formats.tensorflow.table import OWN, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.cuts import copied
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.symbols import LARGEST_EXTENT, Size
from tensorkiln.ir.types import BOOL, STRING
from tensorkiln.ops.unresolved import operator_of
from tensorkiln.passes.specialise import Subgraph


@imports(OWN + "Truth")
def truth(x: Value) -> Value:
    """A scalar is true unless it is zero, and any other tensor unless it is empty."""
    if x.dtype == STRING:
        raise UnsupportedError("a condition that is a string")
    return builder.cast(builder.tensor(symbols.less(0, x.tensor.count)) if x.rank else x, BOOL)


@imports(OWN + "Previous")
def previous(selector: Value) -> Value:
    return selector - 1


@imports(OWN + "If")
def if_(selector: Value, *operands: Value, if_zero: Subgraph, otherwise: Subgraph) -> list[Value]:
    is_set = builder.size(builder.cast(selector, BOOL))
    return builder.branch(is_set, lambda: otherwise(*operands), lambda: if_zero(*operands))


def _origin(value: Value) -> Value:
    while value.producer and value.producer.operator.name == "Identity" and value.producer.inputs:
        value = value.producer.inputs[0]
    return value


def _has_one_use(value: Value) -> bool:
    """So has each Identity that it came through, and what they started from."""
    while len(value.users) == 1 and next(iter(value.users)).inputs.count(value) == 1:
        if _origin(value) is value:
            return True
        assert value.producer
        value = value.producer.inputs[0]
    return False


def _only_write(position: int, cond: Graph, body: Graph, steady: Sequence[Value]) -> Node | None:
    """The node that writes one element of a variable in each turn, if that is a list which the loop never reads."""
    result = body.outputs[position]
    if not (node := _origin(result).producer) or node.operator.name not in WRITES or cond.inputs[position].users:
        return None
    if operator_of(node).gaps or not _has_one_use(result):
        return None
    list_at, element_at, _ = WRITES[node.operator.name]
    others = [_origin(x) for at, x in enumerate(node.inputs) if at not in (list_at, *element_at)]
    is_own = _origin(node.inputs[list_at]) is body.inputs[position] and _has_one_use(node.inputs[list_at])
    return node if is_own and all(x.constant is not None or x in steady for x in others) else None


@imports(OWN + "While")
def while_(*initial: Value, cond: Subgraph, body: Subgraph) -> list[Value]:
    """Two kinds of variables are not carried. Those that never change stay constants, if they are.

    A list that is only written would be copied in each turn: its elements are stacked, and written after the loop.
    """
    graph, count = body.closure.graph, len(initial)
    if {len(graph.outputs), *(len(x.closure.graph.inputs) - len(x.captured) for x in (cond, body))} != {count}:
        raise ModelError(f"its condition and its body do not fit {count} variables")
    changing = [at for at in range(count) if _origin(graph.outputs[at]) is not graph.inputs[at]]
    outside = dict(zip(graph.inputs, (*initial, *body.captured), strict=True))
    steady = [x for at, x in enumerate(graph.inputs) if at not in changing]
    writes = {at: node for at in changing if (node := _only_write(at, cond.closure.graph, graph, steady))}
    carried = [at for at in changing if at not in writes]
    rows = [node.inputs[at] for node in writes.values() for at in WRITES[node.operator.name][1]]
    pruned, _ = copied(list(graph), graph.inputs, [*(graph.outputs[at] for at in carried), *rows])
    pruned.remove_dead_nodes()
    turn = replace(body, closure=replace(body.closure, graph=pruned))

    def variables(values: Sequence[Value]) -> list[Value]:
        given = dict(zip(carried, values, strict=False))
        return [given.get(at, x) for at, x in enumerate(initial)]

    def goes_on(values: Sequence[Value]) -> Value:
        [result] = cond(*variables(values))
        return truth(builder.reshape(result, ()) if result.tensor.count == 1 and result.dtype == BOOL else result)

    def step(_: Size, values: list[Value]) -> Step:
        results = turn(*variables(values))
        return goes_on(results), results[: len(carried)], results[len(carried) :]

    first = [initial[at] for at in carried]
    last = builder.loop(LARGEST_EXTENT * builder.size(goes_on(first)), first, step, None if rows else ())
    results, stacks = variables(last), iter(last[len(carried) :])
    for position, node in writes.items():
        _, element_at, write = WRITES[node.operator.name]
        operands = [
            next(stacks) if at in element_at else outside.get(_origin(x), _origin(x))
            for at, x in enumerate(node.inputs)
        ]
        results[position] = write(*operands, **operator_of(node).attributes)
    return results

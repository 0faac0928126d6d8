"""Builds branches and loops from Python functions, which may use any value of the enclosing graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorkiln.compose.basics import tensor
from tensorkiln.compose.building import Builder, builder
from tensorkiln.compose.examples import Examples, NeedsExampleError
from tensorkiln.compose.sequences import content, optional_like, optional_type
from tensorkiln.compose.shapes import reshape, unsqueeze
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.symbols import Size, Symbol
from tensorkiln.ir.types import BOOL, OptionalType, SequenceType, TensorType, Type
from tensorkiln.ops.control import If, Loop

Branch = Callable[[], Sequence[Value]]
Step = tuple[Value | None, Sequence[Value], Sequence[Value]]
"""Whether to go on (None for always), the next carried values, and the tensors to stack."""


def _bound_inside(graph: Graph) -> frozenset[Symbol]:
    return frozenset(symbol for node in graph for symbol in node.operator.binds)


def _common_type(left: Type, right: Type, hidden: frozenset[Symbol], fresh: list[Symbol]) -> Type | None:
    """A type that covers both, with a new symbol for each size that differs or depends on `hidden` symbols."""
    if isinstance(left, TensorType) and isinstance(right, TensorType):
        if (left.dtype, left.rank) != (right.dtype, right.rank):
            return None
        shape = list(left.shape)
        for axis, (size, other) in enumerate(zip(left.shape, right.shape, strict=True)):
            if size != other or symbols.symbols_in([size]) & hidden:
                fresh.append(Symbol())
                shape[axis] = fresh[-1].size
        return left.with_shape(tuple(shape))
    if isinstance(left, OptionalType) or isinstance(right, OptionalType):
        left, right = optional_type(left), optional_type(right)
    if isinstance(left, SequenceType | OptionalType) and isinstance(right, SequenceType | OptionalType):
        if left == right:
            return left
        return replace(left, rank=None) if replace(left, rank=None) == replace(right, rank=None) else None
    return None


def branch(condition: Size, if_true: Branch, if_false: Branch) -> list[Value]:
    """Folded where the condition is known, native where the results' ranks agree, and guarded otherwise."""
    outer = builder()
    if not outer.holds(condition) and not outer.holds(1 - condition):
        try:
            if (results := _native_branch(outer, condition, if_true, if_false)) is not None:
                return results
        except (ModelError, NeedsExampleError):
            pass  # a branch need not be valid for the sizes that do not take it
    return list(if_true() if outer.decide(condition) else if_false())


def _native_branch(outer: Builder, condition: Size, if_true: Branch, if_false: Branch) -> list[Value] | None:
    taken = bool(outer.examples.size(condition)) if outer.examples else None
    arms = []
    for truth, build in ((True, if_true), (False, if_false)):
        inner = Builder(Graph(), outer.examples if truth is taken else None, outer)
        with inner.active():
            inner.graph.set_outputs([inner.local(value) for value in build()])
        arms.append(inner)
    true_graph, false_graph = (arm.graph for arm in arms)
    if len(true_graph.outputs) != len(false_graph.outputs):
        return None
    fresh: list[Symbol] = []
    hidden = _bound_inside(true_graph) | _bound_inside(false_graph)
    pairs = zip(true_graph.outputs, false_graph.outputs, strict=True)
    types = [type for left, right in pairs if (type := _common_type(left.type, right.type, hidden, fresh))]
    if len(types) != len(true_graph.outputs):
        return None
    for arm in arms:
        with arm.active():
            arm.graph.set_outputs(list(map(optional_like, arm.graph.outputs, types)))
    captured = list(arms[0].captures | arms[1].captures)
    for arm in arms:
        arm.graph.inputs = [arm.captures.get(value) or arm.graph.add_input(value.type) for value in captured]
    return list(outer.apply(If(condition, true_graph, false_graph, tuple(types), tuple(fresh)), *captured))


def loop(limit: Size, initial: Sequence[Value], step: Callable[[Size, list[Value]], Step]) -> list[Value]:
    """Calls `step(index, carried)` to build the body. Returns the last carried values, then the stacks.

    The body is built again, for open sizes, where an iteration changes the size of what it carries.
    """
    outer, limit = builder(), symbols.maximum(limit, 0)
    if limit == 1:
        _, last, rows = step(0, list(initial))
        return [*last, *(unsqueeze(row, 0) for row in rows)]
    try:
        return _native_loop(outer, limit, initial, step, runs=bool(outer.examples and outer.examples.size(limit)))
    except NeedsExampleError:
        if not outer.examples or outer.examples.size(limit):
            raise
    return _native_loop(outer, limit, initial, step, runs=True)  # the stacks need ranks even where they are empty


def _native_loop(
    outer: Builder, limit: Size, initial: Sequence[Value], step: Callable[[Size, list[Value]], Step], *, runs: bool
) -> list[Value]:
    """The body is built on the examples' first iteration if it `runs`."""
    types = [value.type for value in initial]
    fresh: list[Symbol] = []
    while True:
        index = Symbol(upper=max(symbols.upper_bound(limit) - 1, 0))
        initial = list(map(optional_like, initial, types))
        inner = _loop_builder(outer, outer.examples if runs else None, index, initial, types, fresh)
        with inner.active():
            going, carried, rows = step(index.size, list(inner.graph.inputs))
            going = tensor(True, BOOL) if going is None else reshape(going, ())
            passed_on = map(optional_like, carried, types)
            inner.graph.set_outputs([inner.local(value) for value in (going, *passed_on, *rows)])
        if len(carried) != len(initial):
            raise ModelError(f"a loop takes {len(initial)} values and gives back {len(carried)}")
        wider = [_carried_type(type, value.type, fresh) for type, value in zip(types, carried, strict=True)]
        if wider == types:
            break
        types = wider
    count = limit
    if going.constant is None or not going.constant:
        fresh.append(Symbol())
        count = fresh[-1].size
    hidden = _bound_inside(inner.graph) | {index, *fresh}
    for row in rows:
        element = _common_type(row.tensor, row.tensor, hidden, fresh)
        assert isinstance(element, TensorType)
        types.append(element.with_shape((count, *element.shape)))
    used = symbols.symbols_in(size for type in types if isinstance(type, TensorType) for size in type.shape)
    operator = Loop(limit, index, len(initial), inner.graph, tuple(types), tuple(s for s in fresh if s in used))
    results = list(outer.apply(operator, *initial, *inner.captures))
    for position, value in enumerate(carried):
        if not isinstance(value.type, OptionalType):
            results[position] = content(results[position])
    return results


def _loop_builder(
    outer: Builder,
    examples: Examples | None,
    index: Symbol,
    initial: Sequence[Value],
    types: Sequence[Type],
    fresh: list[Symbol],
) -> Builder:
    """The body's examples are those of the first iteration."""
    inner = Builder(Graph(), examples, outer)
    inner.loop_indices += (index.size,)
    for value, type in zip(initial, types, strict=True):
        parameter = inner.graph.add_input(type)
        if examples:
            examples.alias(parameter, value)
            for axis, size in enumerate(type.shape if isinstance(type, TensorType) else ()):
                if isinstance(symbol := symbols.as_atom(size), Symbol) and symbol in fresh:
                    examples.bind(symbol, value.shape[axis])
    if examples:
        examples.bind(index, 0)
    return inner


def _carried_type(taken: Type, given: Type, fresh: list[Symbol]) -> Type:
    if isinstance(taken, TensorType) and isinstance(given, TensorType) and taken.rank == given.rank:
        pairs = zip(taken.shape, given.shape, strict=True)
        given = given.with_shape(tuple(size if symbols.as_atom(size) in fresh else other for size, other in pairs))
    common = _common_type(taken, given, frozenset(), fresh)
    if common is None:
        raise UnsupportedError(f"a loop that takes {taken} and gives back {given}")
    return common

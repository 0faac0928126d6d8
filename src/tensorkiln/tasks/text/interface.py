"""Fits a decoder with the inputs and outputs of an ONNX export to generating.

One that was built from a checkpoint gets a paged cache, and takes the tokens of several sequences in one row. Any other
takes one sequence that grows.
"""

from __future__ import annotations

import functools
import re
from dataclasses import replace

import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.symbols import LARGEST_EXTENT
from tensorkiln.ir.types import FLOAT16, FLOAT32, INT64, DType, UnknownType
from tensorkiln.ops.paged import PAGE
from tensorkiln.ops.unresolved import operator_of
from tensorkiln.tasks.text import ports as names
from tensorkiln.tasks.text.blocks import keep_rows
from tensorkiln.tasks.text.ports import CAPACITY, LENGTH, LOGITS, MASK, POSITIONS, TOKENS

_PAST = re.compile(r"past_key_values(\.\d+\.(?:key|value))")
_SHAPES: dict[str, tuple[int | str, ...]] = {TOKENS: (1, "new"), POSITIONS: (1, "new"), MASK: (1, "total")}


def for_decoding(program: Program, head_size: int | None) -> Program:
    """Changes the program. Its last inputs are the caches. It gives the logits that are wanted, and then the caches."""
    if {names.INNER_POSITIONS, names.INNER_LENGTHS, names.INNER_MIXED} <= program.tensors.keys():
        return _paged(program)
    graph, ports = program.graph, {port.name: port for port in program.inputs}
    inputs = dict(zip(ports, graph.inputs, strict=True))
    outputs = {port.name: value for port, value in zip(program.outputs, graph.outputs, strict=True)}
    presents = {name: f"present{match[1]}" for name in inputs if (match := _PAST.fullmatch(name))}
    gaps = [f"has the input {name!r}" for name in inputs if name not in presents and name not in _SHAPES]
    gaps += [f"lacks {name!r}" for name in (TOKENS, LOGITS, *presents.values()) if name not in inputs | outputs]
    gaps += [] if presents else ["has no inputs past_key_values.N.key and .value"]
    if gaps:
        raise UnsupportedError(
            f"the model is not a decoder with a cache as exporters write it: it {', '.join(gaps[:4])}"
        )
    is_in_place = all(_only_extends(inputs[past], outputs[present]) for past, present in presents.items())
    for name, port in ports.items():
        shape = _SHAPES.get(name) or _cache_shape(port, CAPACITY if is_in_place else "past", head_size)
        ports[name] = replace(port, shape=shape)
    if is_in_place and MASK in ports:  # then every token has inputs of the same shapes, which are checked once
        inputs[LENGTH], build = graph.add_input(UnknownType(), LENGTH), NativeBuilder(graph, next(iter(graph)))
        inputs[MASK].replace_with(build("expand", np.ones((1, 1), ports.pop(MASK).dtype), 1, inputs[LENGTH]))
        ports[LENGTH] = Port(LENGTH, INT64, (1,))
    logits = NativeBuilder(graph)("slice", outputs[LOGITS], -1, LARGEST_EXTENT, axis=1)
    graph.set_outputs([logits, *(outputs[name] for name in presents.values())])
    graph.remove_dead_nodes()
    order = sorted(ports, key=presents.__contains__)
    graph.inputs[:] = [inputs[name] for name in order]
    program.inputs = [ports[name] for name in order]
    program.outputs = [Port(name, None, None) for name in (LOGITS, *presents.values())]
    if is_in_place:
        program.donations = {place: order.index(past) for place, past in enumerate(presents, 1)}
    return program


def _paged(program: Program) -> Program:
    """Keys and values have 16 bits where the weights have fewer."""
    graph, tensors = program.graph, program.tensors
    declared = dict(zip(graph.inputs, program.inputs, strict=True))
    dtype = FLOAT16 if any(operator_of(node).role == "quantized" for node in graph) else FLOAT32
    inputs, pools = {tensors[TOKENS]: Port(TOKENS, INT64, (1, "new"))}, dict[Value, Value]()

    @functools.cache
    def given(name: str, shape: tuple[int | str, ...] = ("new",), dtype: DType = INT64) -> Value:
        inputs[value := graph.add_input(UnknownType(), name)] = Port(name, dtype, shape)
        return value

    for node in list(graph):
        if (operator := operator_of(node)).name not in ("decoder_attention", "decoder_history"):
            continue
        build, attributes = NativeBuilder(graph, node), dict(operator.attributes)
        build.origin, count = node.origins, 3 if operator.name == "decoder_attention" else 1
        *_, size = shape = declared[node.inputs[count]].shape or ()
        page: tuple[tuple[int | str, ...], DType]
        if count == 3:
            del attributes["heads"]
            name, window, page = "paged_attention", attributes.get("window") or 0, ((shape[1], 2, PAGE * size), dtype)
        else:
            name, window, page = "paged_history", attributes["distance"] + 1, ((PAGE, size), FLOAT32)
        pool = given(f"{names.POOL}.{window}.{len(pools)}", (f"pages.{window}", *page[0]), page[1])
        table = given(f"{names.TABLE}.{window}", ("sequences", "pages of a sequence"))
        operands = *node.inputs[:count], pool, table, given(names.SEQUENCES), given(POSITIONS)
        *results, pools[pool] = build.add(name, *operands, count=2 if count == 3 else len(node.outputs), **attributes)
        for old, new in zip(node.outputs, results, strict=False):
            old.replace_with(new)
    build, lengths = (
        NativeBuilder(graph, next(iter(graph))),
        f"{names.LENGTHS}.{program.metadata.get(names.LONG_AFTER_KEY, 0)}",
    )
    for inner, name in ((names.INNER_POSITIONS, POSITIONS), (names.INNER_LENGTHS, lengths)):
        tensors[inner].replace_with(build("unsqueeze", given(name), axes=(0,)))
    keep_rows(graph, tensors[names.INNER_MIXED], given(names.WANTED, ("wanted",)))
    graph.set_outputs([graph.outputs[0], *pools.values()])
    graph.remove_dead_nodes()
    graph.inputs[:] = sorted(inputs, key=pools.__contains__)
    program.inputs = [inputs[value] for value in graph.inputs]
    program.outputs = [Port(name, None, None) for name in (LOGITS, *(f"extended {pool.name}" for pool in pools))]
    program.donations = {place: graph.inputs.index(pool) for place, pool in enumerate(pools, 1)}
    return program


def _only_extends(past: Value, present: Value) -> bool:
    node = present.producer
    return node is not None and operator_of(node).role == "extends cache" and list(past.users) == [node]


def _cache_shape(port: Port, length: str, head_size: int | None) -> tuple[int | str, ...]:
    match port.shape:
        case (_, int(heads), str(), int(size)):
            return 1, heads, length, size
        case (_, int(heads), str(), _) if head_size:
            return 1, heads, length, head_size
    expected = "(batch, heads, length, head size) with only the batch and the length open"
    raise UnsupportedError(f"the input {port.name!r} has shape {port.shape}, where {expected} is expected")

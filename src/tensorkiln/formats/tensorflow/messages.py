"""The messages of a GraphDef, by the numbers of the fields that are used. Weights stay views of the file."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.protobuf import fields, varint
from tensorkiln.formats.tensorflow.dtypes import dtype_of, type_name
from tensorkiln.ir.types import BOOL, FLOAT32, INT64, STRING, UINT8, UINT16, Array, DType, is_narrow_float
from tensorkiln.system import limits

DeclaredShape = tuple[int, ...] | None
"""With -1 for an open size. None if the rank is open."""

_LISTED_IN = {
    **{"float32": 5, "float64": 6, "string": 8, "complex64": 9, "int64": 10, "bool": 11, "complex128": 12},
    **{"float16": 13, "bfloat16": 13, "uint32": 16, "uint64": 17},
}
_SMALL_INTEGERS = 7


class Message:
    """A list of numbers may be packed or not: either way, its payloads are joined."""

    def __init__(self, data: memoryview) -> None:
        self.payloads: dict[int, list[memoryview]] = {}
        for number, _, _, start, end in fields(data):
            self.payloads.setdefault(number, []).append(data[start:end])

    def all(self, number: int) -> Sequence[memoryview]:
        return self.payloads.get(number, ())

    def last(self, number: int) -> memoryview:
        return self.payloads[number][-1] if number in self.payloads else memoryview(b"")

    def messages(self, number: int) -> Iterator[Message]:
        return map(Message, self.all(number))

    def message(self, number: int) -> Message:
        return Message(self.last(number))

    def name(self, number: int) -> str:
        return _name(self.last(number))

    def strings(self, number: int) -> list[str]:
        return [str(payload, "utf-8", "surrogateescape") for payload in self.all(number)]

    def integers(self, number: int) -> list[int]:
        data, position, found = memoryview(b"".join(self.all(number))), 0, []
        while position < len(data):
            unsigned, position = varint(data, position)
            found.append((unsigned + 2**63) % 2**64 - 2**63)
        return found

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def floats(self, number: int, dtype: DType = FLOAT32) -> Array:
        if len(data := b"".join(self.all(number))) % dtype.itemsize:
            raise DecodeError("it ends in the middle of a number")
        return np.frombuffer(data, dtype)


def _name(payload: memoryview) -> str:
    try:
        return str(payload, "utf-8")
    except UnicodeDecodeError:
        raise DecodeError(f"the name {bytes(payload[:80])!r} is not UTF-8") from None


@dataclass(frozen=True, eq=False)
class NodeDef:
    name: str
    operator: str
    inputs: tuple[str, ...]
    controls: tuple[str, ...]
    """The nodes that it only has to follow."""
    encoded: Mapping[str, memoryview]
    """Its attributes."""

    def attribute(self, name: str) -> Any:
        """A type or a function is its name, and a list is a tuple."""
        if name not in self.encoded:
            raise ModelError(f"its attribute {name!r} is missing")
        holder = Message(self.encoded[name])
        is_list = 1 in holder.payloads
        source = holder.message(1) if is_list else holder
        for number, read in (_LIST_READERS if is_list else _READERS).items():
            if number in source.payloads and (items := read(source, number)):
                return tuple(items) if is_list else items[-1]
        if not is_list:
            raise UnsupportedError(f"the attribute {name} without a value")
        return ()

    def typed(self, name: str, kind: type) -> Any:
        if not isinstance(attribute := self.attribute(name), kind):
            raise ModelError(f"its attribute {name!r} has the wrong type")
        return attribute


@dataclass(frozen=True, eq=False)
class FunctionDef:
    parameters: tuple[str, ...]
    results: Mapping[str, str]
    """In order, each with the tensor that it is."""
    nodes: Sequence[NodeDef]


def read_graph(graph: Message) -> tuple[list[NodeDef], dict[str, FunctionDef]]:
    functions = [function for library in graph.messages(2) for function in library.messages(1)]
    limits.NODES.check("the model", len(graph.all(1)) + sum(len(function.all(3)) for function in functions))
    return list(map(_node, graph.messages(1))), dict(map(_function, functions))


def _node(node: Message) -> NodeDef:
    name, operator, inputs = node.name(1), node.name(2), list(map(_name, node.all(3)))
    if not name or not operator.replace(">", "_").replace("-", "_").replace(".", "_").isidentifier():
        raise DecodeError("a node has no name or no operator")
    data, controls = tuple(x for x in inputs if not x.startswith("^")), tuple(x[1:] for x in inputs if x[:1] == "^")
    return NodeDef(name, operator, data, controls, {entry.name(1): entry.last(2) for entry in node.messages(5)})


def _function(function: Message) -> tuple[str, FunctionDef]:
    signature, returned = function.message(1), {entry.name(1): entry.name(2) for entry in function.messages(4)}
    parameters, results = (tuple(argument.name(1) for argument in signature.messages(side)) for side in (2, 3))
    nodes = list(map(_node, function.messages(3)))
    return signature.name(1), FunctionDef(parameters, {name: returned.get(name, "") for name in results}, nodes)


def _shape(shape: Message) -> DeclaredShape:
    return None if shape.integer(3) else tuple(max(axis.integer(1), -1) for axis in shape.messages(2))


def _tensor(tensor: Message) -> Array:
    name, shape = type_name(tensor.integer(1)), _shape(tensor.message(2))
    dtype = dtype_of(name)
    try:
        if shape is None or -1 in shape:
            raise ValueError(f"its shape is {shape}")
        if content := tensor.last(4):
            if dtype == STRING:
                raise UnsupportedError("strings that are packed into one block")
            return (np.frombuffer(content, UINT8) != 0 if dtype == BOOL else np.frombuffer(content, dtype)).reshape(
                shape
            )
        listed, count = _listed(tensor, _LISTED_IN.get(name, _SMALL_INTEGERS), dtype), math.prod(shape)
        if len(listed) >= count:
            return listed.reshape(shape)
        last = listed[-1:] if len(listed) else np.full(1, "" if dtype == STRING else 0, dtype)
        return _filled(listed, last, count).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise ModelError(f"the data of its tensor is damaged: {error}") from None


def _listed(tensor: Message, number: int, dtype: DType) -> Array:
    if dtype == STRING:
        return np.array(tensor.strings(number), object)
    if is_narrow_float(dtype):
        return np.array(tensor.integers(number), INT64).astype(UINT16).view(dtype)
    return (
        tensor.floats(number, dtype) if dtype.kind in "fc" else np.array(tensor.integers(number), INT64).astype(dtype)
    )


def _filled(listed: Array, last: Array, count: int) -> Array:
    limits.FOLDING_BYTES.check("a constant that repeats its last element", count * last.itemsize)
    return np.concatenate([listed, last.repeat(count - len(listed))])


def _each(read: Callable[[Message], Any], holder: Message, number: int) -> list[Any]:
    return list(map(read, holder.messages(number)))


_Reader = Callable[[Message, int], Sequence[Any]]
_COMMON: dict[int, _Reader] = {
    2: Message.strings,
    3: Message.integers,
    4: lambda holder, number: holder.floats(number).tolist(),
    5: lambda holder, number: list(map(bool, holder.integers(number))),
    6: lambda holder, number: list(map(type_name, holder.integers(number))),
    7: functools.partial(_each, _shape),
    8: functools.partial(_each, _tensor),
}
_FUNCTION_NAMES: _Reader = functools.partial(_each, lambda function: function.name(1))
_READERS, _LIST_READERS = _COMMON | {10: _FUNCTION_NAMES}, _COMMON | {9: _FUNCTION_NAMES}

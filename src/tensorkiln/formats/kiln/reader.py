"""Reads a program back. What is malformed raises one of the errors that `Container.decoding` reports."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tensorkiln.errors import ModelError
from tensorkiln.formats import nnpackage, state
from tensorkiln.formats.importer import checked
from tensorkiln.formats.mnn import table as mnn
from tensorkiln.formats.native import table as native
from tensorkiln.formats.onnx import nodes as onnx_nodes
from tensorkiln.formats.source import Source
from tensorkiln.formats.tensorflow import nodes as tensorflow_nodes
from tensorkiln.formats.tflite import nodes as tflite_nodes
from tensorkiln.formats.tflite import state as tflite_state
from tensorkiln.formats.torch import nodes as torch_nodes
from tensorkiln.ir.graph import Graph, Node, Origin, Value
from tensorkiln.ir.program import Program
from tensorkiln.ir.types import BOOL, UINT8, Array, UnknownType
from tensorkiln.ops.unresolved import Closure, Unresolved
from tensorkiln.storage.container import Container
from tensorkiln.storage.ports import read_port, read_signature
from tensorkiln.system import limits

Item = TypeVar("Item")

_RESTORERS: dict[str, Callable[[Mapping[str, Any], tuple[bool, ...], int], Unresolved]] = {
    onnx_nodes.KIND: onnx_nodes.restore,
    tflite_nodes.KIND: tflite_nodes.restore,
    tflite_state.KIND: tflite_state.restore,
    tensorflow_nodes.KIND: tensorflow_nodes.restore,
    torch_nodes.KIND: torch_nodes.restore,
    mnn.KIND: mnn.restore,
    native.KIND: native.restore,
    native.CUSTOM_KIND: native.restore_by_name,
    nnpackage.CONNECTION: nnpackage.restore,
    **dict.fromkeys(state.KINDS, state.restore),
}
_WIRING = ("inputs", "captured", "outputs", "origins")


def read_kiln(source: Source) -> Program:
    container = Container(source.data, source.name)
    with container.decoding():
        return _read_program(container, container.index["program"])


def _read_program(container: Container, document: Mapping[str, Any]) -> Program:
    """The constants are views of the container."""
    tables = _Tables(container, document)
    graph, values = tables.graph(document["graph"], 0)
    inputs, outputs, inner = (list(map(read_port, document[side])) for side in ("inputs", "outputs", "inner_ports"))
    if not outputs or (len(inputs), len(outputs)) != (len(graph.inputs), len(graph.outputs)):
        raise ValueError("its ports are not its graph's inputs and outputs")
    if untyped := [port.name for port in inputs if port.dtype is None]:
        raise ValueError(f"the input {untyped[0]!r} has no type")
    tensors = {name: tables.value(number, values) for name, number in document["tensors"].items()}
    metadata = {key: checked(content, str) for key, content in document["metadata"].items()}
    return Program(graph, inputs, outputs, tensors, metadata, inner_ports=inner, signature=read_signature(document))


def _entry(table: Sequence[Item], number: Any, what: str) -> Item:
    if not 0 <= checked(number, int) < len(table):
        raise ValueError(f"{what} {number} is named where there are only {len(table)}")
    return table[int(number)]


class _Tables:
    def __init__(self, container: Container, document: Mapping[str, Any]) -> None:
        self._container, self._arrays, self._node_count = container, document["arrays"], 0
        self._constants = [Value.of(self._array(number), checked(name, str)) for name, number in document["constants"]]
        self._origins = [Origin(checked(operator, str), checked(name, str)) for operator, name in document["origins"]]

    def _array(self, number: Any) -> Array:
        array = self._container.array(_entry(self._arrays, number, "array"))
        if array.dtype == BOOL and array.view(UINT8).max(initial=0) > 1:
            raise ValueError("a boolean is neither 0 nor 1")
        return array if array.flags.aligned else array.copy()

    def value(self, number: Any, values: Sequence[Value]) -> Value:
        return _entry(self._constants, ~number, "constant") if number < 0 else _entry(values, number, "value")

    def graph(self, document: Mapping[str, Any], depth: int) -> tuple[Graph, list[Value]]:
        """With its own values, by number."""
        self._node_count += len(document["nodes"])
        limits.NODES.check("the model", self._node_count)
        limits.NESTING.check("the nesting of subgraphs", depth)
        graph = Graph()
        values = [graph.add_input(UnknownType(), checked(name, str)) for name in document["inputs"]]
        for stored in document["nodes"]:
            values += graph.insert(self._node(stored, values, depth)).outputs
        graph.set_outputs([self.value(number, values) for number in document["outputs"]])
        return graph, values

    def _node(self, stored: Mapping[str, Any], values: Sequence[Value], depth: int) -> Node:
        if (kind := stored["kind"]) not in _RESTORERS:
            raise ValueError(f"{kind!r} is no kind of node")
        origins = tuple(_entry(self._origins, number, "origin") for number in stored["origins"])
        facts = {name: self._fact(fact, depth) for name, fact in stored.items() if name not in _WIRING}
        given, names = tuple(number is not None for number in stored["inputs"]), stored["outputs"]
        title = origins[0] if origins else kind
        try:
            operator = _RESTORERS[kind](facts, given, len(names))
        except ModelError as error:
            raise ValueError(f"{title}: {error}") from None
        captured = sum(item.captured for item in operator.attributes.values() if isinstance(item, Closure))
        if operator.given != given or captured != len(stored["captured"]):
            raise ValueError(f"{title} has the wrong number of inputs")
        numbers = [number for number in stored["inputs"] if number is not None] + stored["captured"]
        node = Node(operator, [self.value(number, values) for number in numbers], [UnknownType()] * len(names), origins)
        for value, name in zip(node.outputs, names, strict=True):
            value.name = checked(name, str)
        return node

    def _fact(self, stored: Any, depth: int) -> Any:
        match stored:
            case None | int() | float() | str():
                return stored
            case list():
                return tuple(self._fact(item, depth) for item in stored)
            case {"map": content}:
                return {name: self._fact(item, depth) for name, item in content.items()}
            case {"float": "inf" | "-inf" | "nan" as content}:
                return float(content)
            case {"bytes": content}:
                return bytes.fromhex(content)
            case {"array": content}:
                return self._array(content)
            case {"port": content}:
                return read_port(content)
            case {"graph": content}:
                graph, _ = self.graph(content, depth + 1)
                if not 0 <= (captured := checked(content["captured"], int)) <= len(graph.inputs):
                    raise ValueError(f"a subgraph of {len(graph.inputs)} inputs captures {captured}")
                results = tuple(map(read_port, content.get("results", ())))
                return Closure(graph, tuple(map(read_port, content["parameters"])), captured, results)
        raise ValueError(f"an attribute has the keys {list(stored)}")

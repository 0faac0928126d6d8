"""Reads a frozen GraphDef into a program. Its placeholders are the inputs, and what nothing reads the outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.source import Source
from tensorkiln.formats.tensorflow import FREEZE_GRAPH, HEAD_BYTES, SAVED_MODEL, TEXT_GRAPH, saved_model_refusal
from tensorkiln.formats.tensorflow.dtypes import dtype_of
from tensorkiln.formats.tensorflow.flow import EXITS, Flow, Tensor
from tensorkiln.formats.tensorflow.library import Library
from tensorkiln.formats.tensorflow.messages import Message, NodeDef, read_graph
from tensorkiln.formats.tensorflow.scopes import Budget, Scope
from tensorkiln.formats.tensorflow.table import importers
from tensorkiln.ir.cuts import upstream
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import DType, UnknownType

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
ITERATORS = ("IteratorGetNext", "IteratorGetNextSync")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather")
_ACTIONS = """
    NoOp Assert PrintV2 ControlTrigger MakeIterator IteratorToStringHandle TensorArrayCloseV3 Save SaveV2 SaveSlices
    MergeV2Checkpoints Assign AssignVariableOp VarIsInitializedOp IsVariableInitialized ScalarSummary HistogramSummary
    ImageSummary MergeSummary
"""
"""What these give, if anything, is no output."""
_FIRST_WITH_SCALAR_PLACEHOLDERS = 22
"""Before this version of graphs, an empty shape meant any. Freezing often drops the version: a file or a flag is still
taken to be a scalar then, so that such a model compiles as it is loaded."""
_LEFT_BY_FREEZING = "unused_control_flow_input"
_RESULT_TYPES = ("DstT", "out_type", "output_type", "Tout", "dtype", "Tparams", "T")


def read_tensorflow(source: Source) -> Program:
    _refuse_other_files(source)
    try:
        graph = Message(source.data)
        return _read_program(source, Library(*read_graph(graph)), graph.message(4).integer(1))
    except DecodeError as error:
        raise ModelError(f"{source.name} is not a model, or is cut short: {error}") from None


def _refuse_other_files(source: Source) -> None:
    head = bytes(source.data[:HEAD_BYTES])
    if SAVED_MODEL.match(head):
        raise saved_model_refusal(source.name)
    if TEXT_GRAPH.match(head):
        raise UnsupportedError(
            f"{source.name} is a TensorFlow graph in text, and only binary ones are read. {FREEZE_GRAPH}"
        )
    with suppress(DecodeError):
        first = Message(source.data).message(1)
        if bytes(first.last(2)[:1]) == b"\x0a" and 5 in first.payloads:  # a list of operators, and TensorFlow's version
            raise UnsupportedError(f"{source.name} is the graph of a TensorFlow checkpoint. {FREEZE_GRAPH}")


def _read_program(source: Source, library: Library, version: int) -> Program:
    flow, scope = library.main, Scope(library, Budget(len(source.data)), library.main, Graph())
    inputs: list[Port] = []
    for node in flow.inputs:
        if ports := _fed_ports(node, version):
            if any(name == "resource" for _, name, _ in ports):
                raise _variable_refusal(source, node.name)
            inputs += (Port(name, _input_dtype(name, dtype), _port_shape(name, shape)) for name, dtype, shape in ports)
            scope.values[node] = [scope.graph.add_input(UnknownType(), name) for name, _, _ in ports]
    for node in flow.places:
        if not flow.regions[node] and not flow.passes_on(node):
            scope.build(node)
    tensors: dict[str, Value] = {}
    for node, results in scope.values.items():
        for port, value in enumerate(results):
            value.name = value.name or str(Tensor(node, port))
            tensors |= {str(Tensor(node, port)): value, f"{node.name}:{port}": value}
    if not (names := [str(tensor) for tensor in _ends(flow, scope.values)]):
        raise ModelError(f"{source.name} is not a model, or is cut short: it computes nothing")
    scope.graph.set_outputs([tensors[name] for name in names])
    needed = upstream(scope.graph.outputs)
    if variables := [node for node in scope.graph if node in needed and node.operator.name in _VARIABLES]:
        raise _variable_refusal(source, variables[0].origins[0].name)
    outputs = [Port(name, None, None) for name in names]
    return Program(scope.graph, inputs, outputs, tensors, declared_port=lambda name: _declared_port(flow, name))


def _variable_refusal(source: Source, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{source.name} still has variables, such as {name!r}, but not their values. {FREEZE_GRAPH}"
    )


def _fed_ports(node: NodeDef, version: int) -> list[tuple[str, Any, Any]]:
    """The name, the type and the shape of each input that the node stands for."""
    try:
        if node.operator in ITERATORS:
            types, shapes = node.typed("output_types", tuple), node.typed("output_shapes", tuple)
            return [(str(Tensor(node, port)), *pair) for port, pair in enumerate(zip(types, shapes, strict=False))]
        if node.operator not in PLACEHOLDERS or node.name.startswith(_LEFT_BY_FREEZING):
            return []
        dtype, shape = node.typed("dtype", str), node.attribute("shape") if "shape" in node.encoded else None
    except ModelError as error:
        raise ModelError(f"{node.operator} node {node.name!r}: {error}") from None
    is_open = shape == () and version < _FIRST_WITH_SCALAR_PLACEHOLDERS and dtype not in ("string", "bool")
    return [(node.name, dtype, None if is_open else shape)]


def _input_dtype(name: str, dtype: Any) -> DType:
    try:
        return dtype_of(str(dtype))
    except UnsupportedError:
        raise UnsupportedError(f"the input {name!r} is of the type {dtype!s:.40}") from None


def _port_shape(name: str, shape: Any) -> tuple[int | str, ...] | None:
    if shape is not None and not (isinstance(shape, tuple) and all(type(size) is int for size in shape)):
        raise ModelError(f"the tensor {name!r} has the shape {shape!r:.80}")
    return shape and tuple(size if size >= 0 else f"{name}_{axis}" for axis, size in enumerate(shape))


def _ends(flow: Flow, values: Mapping[NodeDef, Sequence[Value]]) -> Iterator[Tensor]:
    """A loop is read if any of its variables is. Constants and inputs that nothing reads are leftovers."""
    read = {x.node for inputs in flow.inputs.values() for x in inputs}
    read |= {flow.named[name] for node in flow.inputs for name in node.controls if name in flow.named}
    read |= {exit for node in read if node.operator in EXITS for exit in flow.loops[node].exits}
    actions = _ACTIONS.split()
    for node in flow.inputs:
        if node in values and node not in read and node.operator not in (*actions, *ITERATORS) and node.inputs:
            importer = importers().get(node.operator)
            count = 1 if importer and importer.has_byproducts else len(values[node])
            yield from (Tensor(node, port) for port in range(count))


def _declared_port(flow: Flow, name: str) -> Port | None:
    """From the shapes that TensorFlow can add to each node, and the attribute that usually is its result's type."""
    with suppress(DecodeError, ModelError, UnsupportedError, LookupError):
        node_name, _, number = name.partition(":")
        node, port = flow.named[node_name], int(number or 0)
        shapes = node.typed("_output_shapes", tuple) if "_output_shapes" in node.encoded else None
        keys = [key for key in _RESULT_TYPES if key in node.encoded and not port]
        dtype = dtype_of(node.typed(keys[0], str)) if keys else None
        return Port(name, dtype, _port_shape(name, shapes[port]) if shapes else None)
    return None

"""Reads an ONNX file into a program of unresolved operators, with its functions inlined."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.expansion import check_expansion
from tensorkiln.formats.onnx import protos
from tensorkiln.formats.onnx.nodes import is_too_new, unresolved, usable_importer
from tensorkiln.formats.onnx.wire import parse_model
from tensorkiln.formats.source import Source
from tensorkiln.ir.graph import Graph, Node, Origin, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import Array, UnknownType
from tensorkiln.ops.unresolved import Closure
from tensorkiln.passes.differentiation import function_between
from tensorkiln.system import limits

_FunctionName = tuple[str, str, str]


def read_onnx(source: Source, fed: Collection[str] = ()) -> Program:
    """The weights named in `fed`, which the file also lists as inputs, become inputs."""
    try:
        model, initializers = parse_model(source.data)
    except DecodeError as error:
        raise ModelError(f"{source.name} is not a model, or is cut short: {error}") from None
    if not model.graph.output or not (model.opset_import or 0 < model.ir_version < 3):
        raise ModelError(f"{source.name} is not a model, or is cut short: it has no outputs or no operator set")
    functions = {(_domain(item.domain), item.name, item.overload): item for item in model.functions}
    _check_expansion(model.graph, functions)
    context = _Context(source, functions, {"": 1} | _opsets(model.opset_import), iter(range(limits.NODES.most)))
    scope = _Scope(Graph())
    constants = {item.name: protos.read_tensor(item, source, raw) for item, raw in initializers if item.name not in fed}
    parameters = _read_graph(model.graph, scope, context, constants)
    inputs = [protos.read_port(info.name, info.type) for info in parameters]
    if untyped := [port.name for port in inputs if port.dtype is None]:
        raise UnsupportedError(f"inputs that are not tensors of a declared type: {', '.join(untyped)}")
    outputs = [protos.read_port(info.name, info.type) for info in model.graph.output]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    types = {info.name: info.type.SerializeToString() for info in model.graph.value_info}  # frees the model's message

    def declared(name: str) -> Port | None:
        return protos.read_port(name, onnx.TypeProto.FromString(types[name])) if name in types else None

    return Program(scope.graph, inputs, outputs, scope.values, metadata, declared_port=declared)


def _check_expansion(graph: onnx.GraphProto, functions: Mapping[_FunctionName, onnx.FunctionProto]) -> None:
    graphs = [graph]

    def contents(body: int | _FunctionName) -> tuple[int, list[int | _FunctionName]]:
        nodes, first = (graphs[body] if isinstance(body, int) else functions[body]).node, len(graphs)
        graphs.extend(item.g for node in nodes for item in node.attribute if item.HasField("g"))
        names = ((_domain(node.domain), node.op_type, node.overload) for node in nodes)
        return len(nodes), [*range(first, len(graphs)), *(name for name in names if name in functions)]

    main: int | _FunctionName = 0
    check_expansion(main, contents)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else protos.text(name)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(item.domain): item.version for item in imports}
    if not all(0 <= version < 2**31 for version in opsets.values()):
        raise ModelError(f"the model is damaged: its operator sets are {opsets}")
    return opsets


class _UndefinedError(ModelError):
    def __init__(self, name: str) -> None:
        super().__init__(f"the tensor {name!r} is used but never computed, or depends on itself")
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelError, self.args


@dataclass
class _Scope:
    graph: Graph
    outer: _Scope | None = None
    values: dict[str, Value] = field(default_factory=dict)
    absent: frozenset[str] = frozenset()
    """The parameters of a function that its caller left out."""
    captures: dict[Value, Value] = field(default_factory=dict)

    def is_absent(self, name: str) -> bool:
        if name in self.values:
            return False
        return not name or name in self.absent or bool(self.outer and self.outer.is_absent(name))

    def find(self, name: str) -> Value:
        if name in self.values:
            return self.values[name]
        if self.outer is None:
            raise _UndefinedError(name)
        value = self.outer.find(name)
        if value.constant is None and value not in self.captures:
            self.captures[value] = self.graph.add_input(UnknownType(), name)
        return self.captures.get(value, value)


@dataclass(frozen=True)
class _Context:
    source: Source
    functions: Mapping[_FunctionName, onnx.FunctionProto]
    opsets: Mapping[str, int]
    allowed_nodes: Iterator[int]
    """Graphs that are passed to functions, and the standard's own functions, are counted only as they are read."""
    arguments: Mapping[str, tuple[onnx.AttributeProto, _Context]] = field(default_factory=dict)
    """The attributes of the function call being inlined, each with the context that it was written in."""
    caller: Origin | None = None
    depth: int = 0

    def nested(self, **changes: Any) -> _Context:
        limits.NESTING.check("the nesting of functions or subgraphs", self.depth + 1)
        return replace(self, depth=self.depth + 1, **changes)


def _read_graph(
    graph: onnx.GraphProto, scope: _Scope, context: _Context, constants: dict[str, Array]
) -> list[onnx.ValueInfoProto]:
    """Returns the graph's inputs, without the weights that files list among them."""
    constants |= {tensor.name: protos.read_tensor(tensor, context.source) for tensor in graph.initializer}
    constants |= {
        item.values.name: protos.read_sparse_tensor(item, context.source) for item in graph.sparse_initializer
    }
    scope.values |= {name: Value.of(array, name) for name, array in constants.items()}
    parameters = [info for info in graph.input if info.name not in constants]
    scope.values |= {info.name: scope.graph.add_input(UnknownType(), info.name) for info in parameters}
    _read_nodes(graph.node, scope, context)
    scope.graph.set_outputs([scope.find(info.name) for info in graph.output])
    return parameters


def _read_nodes(nodes: Sequence[onnx.NodeProto], scope: _Scope, context: _Context) -> None:
    """A node that comes before what it uses waits for it: not every exporter sorts."""
    waiting: dict[str, list[tuple[onnx.NodeProto, Iterator[str]]]] = {}
    queue = deque((node, iter(node.input)) for node in nodes)
    while queue:
        node, unchecked = queue.popleft()
        try:
            for name in itertools.filterfalse(scope.is_absent, unchecked):
                scope.find(name)
            results = _read_node(node, scope, context)
        except _UndefinedError as error:
            waiting.setdefault(error.name, []).append((node, unchecked))
            continue
        for name, value in zip(node.output, results, strict=False):
            if name in scope.values:
                raise ModelError(f"the tensor {name!r} is defined twice")
            if name:
                scope.values[name], value.name = value, value.name or name
                queue.extendleft(waiting.pop(name, ()))
    if waiting:
        raise _UndefinedError(next(iter(waiting)))


def _read_node(node: onnx.NodeProto, scope: _Scope, context: _Context) -> Sequence[Value]:
    if next(context.allowed_nodes, None) is None:
        raise limits.NODES.refusal("the model")
    domain, name = _domain(node.domain), protos.text(node.op_type)
    origin = context.caller or Origin(name, node.name or next(iter(node.output), ""))
    operands = [None if scope.is_absent(item) else scope.find(item) for item in node.input]
    while operands and operands[-1] is None:
        operands.pop()
    written = {
        item.name: context.arguments[item.ref_attr_name] if item.ref_attr_name else (item, context)
        for item in node.attribute
        if not item.ref_attr_name or item.ref_attr_name in context.arguments
    }
    opset = context.opsets.get(domain, 1)
    if function := context.functions.get((domain, name, node.overload)):
        return _inline(function, operands, written, scope, context)
    lacks_importer = not is_too_new(domain, opset) and not usable_importer(domain, name, opset)
    if lacks_importer and (function := _standard_body(domain, name, opset)):
        return _inline(function, operands, written, scope, replace(context, caller=origin))
    inputs, given = [value for value in operands if value], tuple(value is not None for value in operands)
    attributes = {key: _read_attribute(item, scope, within, inputs) for key, (item, within) in written.items()}
    if (domain, name) == ("ai.onnx.preview.training", "Gradient") and "y" in attributes:
        parameters = [scope.find(item) for key in ("xs", "zs") for item in attributes.get(key, ())]
        attributes["body"], captured = function_between(scope.graph, parameters, scope.find(attributes["y"]))
        inputs += captured
    try:
        operator = unresolved(domain, name, opset, attributes, given, len(node.output))
    except ModelError as error:
        raise ModelError(f"{origin}: {error}") from None
    return scope.graph.insert(Node(operator, inputs, [UnknownType()] * len(node.output), (origin,))).outputs


def _standard_body(domain: str, name: str, opset: int) -> onnx.FunctionProto | None:
    """The schema's own definition in other operators, with the attributes' defaults."""
    if not onnx.defs.has(name, opset, domain):
        return None
    schema: Any = onnx.defs.get_schema(name, opset, domain)
    if not schema.function_opset_versions:
        return None
    version = max(
        (v for v in schema.function_opset_versions if v <= opset), default=min(schema.function_opset_versions)
    )
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    function.attribute_proto.extend(
        item.default_value for item in schema.attributes.values() if item.default_value.name
    )
    return function


def _inline(
    function: onnx.FunctionProto,
    operands: Sequence[Value | None],
    written: Mapping[str, tuple[onnx.AttributeProto, _Context]],
    scope: _Scope,
    context: _Context,
) -> list[Value]:
    values = {name: value for name, value in zip(function.input, operands, strict=False) if value}
    inner = _Scope(scope.graph, values=values, absent=frozenset(function.input) - values.keys())
    arguments = {item.name: (item, context) for item in function.attribute_proto} | dict(written)
    opsets = {**context.opsets, **_opsets(function.opset_import)}
    try:
        _read_nodes(function.node, inner, context.nested(arguments=arguments, opsets=opsets))
        return [inner.find(name) for name in function.output]
    except _UndefinedError as error:
        raise ModelError(f"in the function {function.name!r}, {error}") from None


def _read_attribute(attribute: onnx.AttributeProto, scope: _Scope, context: _Context, inputs: list[Value]) -> Any:
    """What a subgraph captures is appended to `inputs`."""

    def plain(item: Any) -> Any:
        match item:
            case bytes():
                return item.decode(errors="surrogateescape")
            case list():
                return tuple(map(plain, item))
            case onnx.TensorProto():
                return protos.read_tensor(item, context.source)
            case onnx.SparseTensorProto():
                return protos.read_sparse_tensor(item, context.source)
            case onnx.TypeProto():
                return protos.read_port(attribute.name, item)
            case onnx.GraphProto():
                inner = _Scope(Graph(), scope)
                parameters = _read_graph(item, inner, context.nested(), {})
                inputs.extend(inner.captures)
                taken, given = (
                    tuple(protos.read_port(info.name, info.type) for info in side) for side in (parameters, item.output)
                )
                return Closure(inner.graph, taken, len(inner.captures), given)
        return item

    try:
        return plain(onnx.helper.get_attribute_value(protos.typed(attribute)))
    except ValueError as error:
        raise ModelError(f"the attribute {attribute.name!r} is damaged: {error}") from None

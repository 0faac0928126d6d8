"""Finds the nodes of a program that have weights, whichever format they came from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tensorkiln.compose.specialise import specialise
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT16, FLOAT32, Array, DType, is_integer
from tensorkiln.ops.unresolved import Unresolved

Kind = Literal["convolution", "product", "stored"]

_SMALLEST_TABLE = 1 << 12
_QUANTIZED_WORDS = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer", "NBits", "DynamicQuantize", "QGemm")
_PADDING_WITH_ANY_VALUE = ("Pad", "PADV2")  # before a max pool it is minus infinity, which no range holds
_KEEPING_CODES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "MaxPool", "GlobalMaxPool"),
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "MAX_POOL_2D", "PAD"),
}


@dataclass(frozen=True)
class Form:
    """Where an operator has things. One of the kind "stored" has no integer kernel: only its weights shrink."""

    kind: Kind
    channel_axis: int
    """Of the weights: one entry for each channel of the result."""
    depth_axis: int
    """Of the weights: the channels of the input."""
    data_axis: int = -1
    """Of the input and the result: their channels."""
    weights_at: int = 1
    takes_bias: bool = False


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    form: Form
    weights: Array
    """In float32, whatever the `dtype`."""
    dtype: DType
    bias: Array | None

    @property
    def name(self) -> str:
        name: str | bytes = (self.node.origins[0].name if self.node.origins else "") or self.node.outputs[0].name
        return name.decode(errors="replace") if isinstance(name, bytes) else name

    @property
    def source(self) -> Value:
        """The earliest tensor whose values the input only moves or selects, so that both can have the same codes."""
        value = self.node.inputs[0]
        while (node := value.producer) and node.operator.name in _KEEPING_CODES and value is node.outputs[0]:
            if activation_of(node) != "NONE" or node.inputs[0].constant is not None:
                break
            if (earlier := node.inputs[0].producer) and earlier.operator.name in _PADDING_WITH_ANY_VALUE:
                break
            value = node.inputs[0]
        return value

    @property
    def is_bias_correctable(self) -> bool:
        return self.bias is not None or (len(self.node.inputs) == 2 and activation_of(self.node) == "NONE")

    def multiply_adds(self, result_size: int) -> int:
        """Zero for a layer that has no integer kernel."""
        channels = self.weights.shape[self.form.channel_axis]
        return 0 if self.form.kind == "stored" else result_size * (self.weights.size // channels)

    def weights_times(self, factors: Array) -> Array:
        """With a factor for each of the input's channels."""
        axes = self.form.channel_axis, self.form.depth_axis
        weights = np.moveaxis(self.weights, axes, (-2, -1))
        groups = factors.reshape(-1, weights.shape[-1])
        return np.moveaxis(weights * groups.repeat(weights.shape[-2] // len(groups), 0), (-2, -1), axes)

    def response(self, weights: Array, means: Array) -> Array:
        """Each channel's mean under other weights, from the means of the input's channels. Padding is ignored."""
        axes = self.form.channel_axis, self.form.depth_axis
        summed = np.moveaxis(weights, axes, (0, 1)).reshape(*(weights.shape[axis] for axis in axes), -1).sum(2)
        groups = means.reshape(-1, 1, summed.shape[1])
        return np.ravel((summed.reshape(len(groups), -1, summed.shape[1]) * groups).sum(2))


def facts_of(node: Node) -> Mapping[str, Any]:
    assert isinstance(node.operator, Unresolved)
    return node.operator.facts


def options_of(node: Node) -> Mapping[str, Any]:
    options: Mapping[str, Any] = facts_of(node).get("attributes", facts_of(node).get("options", {}))
    return options


def activation_of(node: Node) -> str:
    return str(options_of(node).get("fused_activation_function", "NONE"))


def form_of(node: Node) -> Form | None:
    options = options_of(node)
    match node.operator.name if not facts_of(node).get("domain") else "":
        case "Conv":
            return Form("convolution", 0, 1, data_axis=1, takes_bias=True)
        case "CONV_2D":
            return Form("convolution", 0, -1, takes_bias=True)
        case "DEPTHWISE_CONV_2D":
            return Form("convolution", -1, 0, takes_bias=True)
        case "FULLY_CONNECTED":
            return Form("product", 0, 1, takes_bias=True)
        case "Gemm" | "MatMul" | "BATCH_MATMUL":
            axes = (-2, -1) if options.get("transB") or options.get("adjoint_rhs") else (-1, -2)
            is_scaled = options.get("alpha", 1) != 1 or options.get("beta", 1) != 1
            is_plain = not (is_scaled or options.get("transA") or options.get("adjoint_lhs"))
            return Form("product" if is_plain else "stored", *axes, takes_bias=node.operator.name == "Gemm")
        case "ConvTranspose":
            return Form("stored", 1, 0)
        case "TRANSPOSE_CONV" | "Convolution2DTransposeBias":
            return Form("stored", 0, -1)
        case "Gather" | "GATHER":
            return Form("stored", 0, -1, weights_at=0)
        case "EMBEDDING_LOOKUP":
            return Form("stored", 0, -1)
    return None


def quantized_node(program: Program) -> Node | None:
    for node in program.graph.walk():
        tensors = [tensor for side in ("operands", "results") for tensor in facts_of(node).get(side, ()) if tensor]
        points = [tensor["zero_point"] for tensor in tensors if "zero_point" in tensor]
        has_codes = any(is_integer(point.dtype) and point.itemsize <= 2 for point in points)
        if has_codes or any(word in node.operator.name for word in _QUANTIZED_WORDS):
            return node
    return None


def exposing(program: Program, values: Sequence[Value]) -> Program:
    """A copy whose outputs are these values, named by their positions."""
    graph, copies = copied(program.graph, program.graph.inputs, values)
    graph.set_outputs([copies[value] for value in values])
    graph.remove_dead_nodes()
    return replace(program, graph=graph, outputs=[Port(str(at), None, None) for at in range(len(values))], tensors={})


def copied(nodes: Iterable[Node], inputs: Sequence[Value], wanted: Sequence[Value]) -> tuple[Graph, dict[Value, Value]]:
    graph, nodes = Graph(), list(nodes)
    copies = {value: graph.add_input(value.type, value.name) for value in inputs}
    for value in (*wanted, *(value for node in nodes for value in node.inputs)):
        if value.constant is not None and value not in copies:
            copies[value] = Value.of(value.constant, value.name)
    for node in nodes:
        types = [value.type for value in node.outputs]
        copy = graph.insert(Node(node.operator, [copies[value] for value in node.inputs], types, node.origins))
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    return graph, copies


def _constants(program: Program, wanted: Sequence[Value]) -> dict[Value, Array]:
    """Those of `wanted` that are constants, or that nodes compute from constants alone."""
    fixed: dict[Node, None] = {}
    for node in program.graph:
        is_pure = facts_of(node)["kind"] in ("onnx", "tflite") and not node.operator.subgraphs
        if is_pure and all(value.constant is not None or value.producer in fixed for value in node.inputs):
            fixed[node] = None
    wanted = [value for value in wanted if value.constant is not None or value.producer in fixed]
    graph, copies = copied(fixed, (), wanted)
    graph.set_outputs([copies[value] for value in wanted])
    graph.remove_dead_nodes()
    results = specialise(Program(graph, [], [], {})).graph.outputs
    pairs = zip(wanted, results, strict=False)
    return {value: result.constant for value, result in pairs if result.constant is not None}


def find_layers(program: Program) -> list[Layer]:
    """Those of the main graph whose weights are finite float32 or float16 constants."""
    forms = {node: form for node in program.graph if (form := form_of(node))}
    constants = _constants(program, list(dict.fromkeys(value for node in forms for value in node.inputs)))
    layers = []
    for node, form in forms.items():
        weights = constants.get(node.inputs[form.weights_at])
        if weights is None or weights.dtype not in (FLOAT32, FLOAT16) or weights.ndim < 2 or not weights.size:
            continue
        if not np.isfinite(weights).all() or all(value in constants for value in node.inputs):
            continue
        if form.weights_at == 0 and weights.size < _SMALLEST_TABLE:
            continue
        if form.kind == "product" and weights.ndim > 2:
            form = replace(form, kind="stored")
        bias = constants.get(node.inputs[2]) if form.takes_bias and len(node.inputs) > 2 else None
        channels = weights.shape[form.channel_axis]
        if bias is not None and (bias.shape not in ((channels,), (1, channels)) or not np.isfinite(bias).all()):
            bias = None
        bias = None if bias is None else bias.astype(FLOAT32).ravel()
        layers.append(Layer(node, form, weights.astype(FLOAT32, copy=False), weights.dtype, bias))
    return layers

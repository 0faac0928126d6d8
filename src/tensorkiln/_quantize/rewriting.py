"""Builds the quantised program, from ONNX's operators, which a .kiln file stores beside those of any format."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorkiln._quantize import codes
from tensorkiln._quantize.calibration import Calibration
from tensorkiln._quantize.layers import Layer, activation_of, copied, options_of
from tensorkiln.formats.onnx.nodes import unresolved
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import BOOL, FLOAT16, FLOAT32, INT16, INT32, INT64, UINT8, Array, DType, UnknownType

ACTIVATION_TYPES = {"int8": UINT8, "int16": INT16}
MODES = (*ACTIVATION_TYPES, "dynamic", "weights8", "weights4", "float16")

_OPSET = 23
_TYPE_CODES = {FLOAT32: 1, FLOAT16: 10}
_LARGEST_BIAS = 2**29
_CLAMPS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


@dataclass(frozen=True)
class Recipe:
    program: Program
    layers: Sequence[Layer]
    mode: str
    block_size: int
    calibration: Calibration

    def precision(self, layer: Layer) -> str:
        """The mode that this layer gets when it is quantised."""
        if self.mode == "dynamic":
            fits = layer.form.kind == "product" and activation_of(layer.node) in ("NONE", *_CLAMPS)
            return self.mode if fits else "weights8"
        if self.mode == "float16" and np.abs(layer.weights).max() > np.finfo(np.float16).max:
            return "float"
        return "weights8" if self.mode in ACTIVATION_TYPES and layer.form.kind == "stored" else self.mode

    def shared(self) -> dict[Value, list[Layer]]:
        """The tensors that exist only as codes once all of these layers are quantised.

        They are the inputs of convolutions. A product's input is small beside its weights, so the other users of
        one, such as a transformer's residual sum, keep the floats.
        """
        users: dict[Value, list[Layer]] = {}
        for layer in self.layers:
            if self.precision(layer) in ACTIVATION_TYPES:
                users.setdefault(layer.source, []).append(layer)
        return {x: group for x, group in users.items() if any(each.form.kind == "convolution" for each in group)}

    def switches(self, kept: Collection[Layer]) -> dict[str, Array]:
        """The further inputs that make the switched program compute what `build(kept)` does."""
        groups = [*([layer] for layer in self.layers), *self.shared().values()]
        return {_switch(at): np.array(not any(layer in kept for layer in group)) for at, group in enumerate(groups)}

    def build(self, kept: Collection[Layer] = (), *, switched: bool = False) -> tuple[Program, list[Value]]:
        """With each layer's result. The `kept` layers stay as they are; in a switched program, inputs say which."""
        graph, copies = copied(self.program.graph, self.program.graph.inputs, self.program.graph.outputs)
        for value, copy in copies.items():
            copy.name = value.name
        graph.set_outputs([copies[value] for value in self.program.graph.outputs])
        ports = [Port(name, BOOL, ()) for name in self.switches(()) if switched]
        switches = [graph.add_input(UnknownType(), port.name) for port in ports]
        editor = _Editor(self, graph)
        for at, (source, group) in enumerate(self.shared().items(), len(self.layers)):
            if not any(layer in kept for layer in group):
                editor.share(copies[source], group[0], switches[at] if switched else None)
        for at, layer in enumerate(self.layers):
            if layer not in kept and self.precision(layer) != "float":
                old = copies[layer.node.output]
                copies[layer.node.output] = editor.replace(layer, old, switches[at] if switched else None)
        graph.remove_dead_nodes()
        tensors = {name: copies[value] for name, value in self.program.tensors.items() if value in copies}
        program = replace(self.program, graph=graph, inputs=[*self.program.inputs, *ports], tensors=tensors)
        return program, [copies[layer.node.output] for layer in self.layers]


def _switch(number: int) -> str:
    return f"\0switch {number}"


class _Editor:
    """Adds nodes in front of one node at a time."""

    _place: Node

    def __init__(self, recipe: Recipe, graph: Graph) -> None:
        self._recipe, self._graph = recipe, graph
        self._pairs: dict[Value, Value] = {}
        self._dynamic: dict[Value, Sequence[Value]] = {}
        self._stored: dict[object, Array] = {}

    def _add(self, operator: Any, inputs: Sequence[Value | Array], count: int = 1) -> Node:
        values = [item if isinstance(item, Value) else Value.of(item) for item in inputs]
        node = Node(operator, values, [UnknownType()] * count, self._place.origins)
        return self._graph.insert(node, self._place)

    def _onnx(self, name: str, *inputs: Value | Array, **attributes: Any) -> Value:
        return self._add(unresolved("", name, _OPSET, attributes, (True,) * len(inputs), 1), inputs).output

    def _dequantize(self, dtype: DType, *inputs: Value | Array, **attributes: int) -> Value:
        return self._onnx("DequantizeLinear", *inputs, output_dtype=_TYPE_CODES[dtype], **attributes)

    def _cast(self, x: Value | Array, dtype: DType) -> Value:
        return self._onnx("Cast", x, to=_TYPE_CODES[dtype])

    def _once(self, layer: Layer, stored: Array) -> Array:
        """Layers that share weights share their codes."""
        key = layer.node.inputs[layer.form.weights_at], stored.shape, hash(stored.tobytes())
        earlier = self._stored.setdefault(key, stored)
        return earlier if np.array_equal(earlier, stored) else stored

    def _parameters(self, layer: Layer) -> tuple[Array, Array]:
        extremes = self._recipe.calibration.ranges[layer.source]
        return codes.activation_parameters(*extremes, ACTIVATION_TYPES[self._recipe.mode])

    def _pair(self, x: Value, layer: Layer) -> Value:
        """The tensor, divided by its factors and rounded."""
        if x not in self._pairs:
            parameters, factors = self._parameters(layer), self._recipe.calibration.factors.get(layer.source)
            even = x if factors is None else self._onnx("Mul", x, (1 / factors).astype(layer.dtype))
            self._pairs[x] = self._dequantize(layer.dtype, self._onnx("QuantizeLinear", even, *parameters), *parameters)
        return self._pairs[x]

    def share(self, x: Value, layer: Layer, switch: Value | None) -> None:
        """Gives the rounded tensor to all of its users, but not to the model's caller."""
        users = [node for node in self._graph if node in x.users]
        self._place = users[0]
        rounded = self._pair(x, layer)
        if (factors := self._recipe.calibration.factors.get(layer.source)) is not None:
            rounded = self._onnx("Mul", rounded, factors.astype(layer.dtype))
        self._pairs[rounded] = self._pairs[x]
        if switch:
            rounded = self._onnx("Where", switch, rounded, x)
        for user in users:
            user.set_inputs([rounded if value is x else value for value in user.inputs])

    def replace(self, layer: Layer, old: Value, switch: Value | None) -> Value:
        assert old.producer
        self._place, users = old.producer, list(old.users)
        precision, inputs = self._recipe.precision(layer), list(old.producer.inputs)
        if precision in ACTIVATION_TYPES:
            new = self._static(layer, inputs)
        elif precision == "dynamic":
            new = self._dynamic_product(layer, inputs)
        else:
            inputs[layer.form.weights_at] = self._stored_weights(layer, precision)
            new = self._add(layer.node.operator, inputs).output
        if switch:
            self._place = self._place.following
            new = self._onnx("Where", switch, new, old)
        new.name = old.name
        for user in users:
            user.set_inputs([new if value is old else value for value in user.inputs])
        return new

    def _static(self, layer: Layer, inputs: list[Value]) -> Value:
        weights, axis, bias = layer.weights, layer.form.channel_axis, layer.bias
        if (factors := self._recipe.calibration.factors.get(layer.source)) is not None:
            weights = layer.weights_times(factors)
        x_scale, _ = self._parameters(layer)
        scales = codes.channel_scales(weights, axis)
        has_integer_bias = self._recipe.mode == "int8"
        if bias is not None and has_integer_bias:
            scales = np.maximum(scales, np.abs(bias) / _LARGEST_BIAS / x_scale)
        spread = codes.along(scales, axis, weights.ndim)
        whole = self._once(layer, codes.rounded(weights, spread))
        inputs[:2] = self._pair(inputs[0], layer), self._dequantize(layer.dtype, whole, scales, axis=axis)
        if (means := self._recipe.calibration.means.get(layer)) is not None:
            correction = layer.response(weights - whole * spread, means).astype(FLOAT32)
            bias = correction if bias is None else bias + correction
        if bias is None:
            return self._add(layer.node.operator, inputs).output
        if has_integer_bias:
            steps = np.rint(bias / (x_scale * scales)).astype(INT32)
            term = self._dequantize(layer.dtype, steps, x_scale * scales, axis=0)
        else:
            term = Value.of(bias.astype(layer.dtype))
        if layer.bias is not None:
            return self._add(layer.node.operator, [*inputs[:2], term]).output
        if layer.form.data_axis == 1:
            term = self._onnx("Reshape", term, np.array([-1] + [1] * (weights.ndim - 2), INT64))
        return self._onnx("Add", self._add(layer.node.operator, inputs).output, term)

    def _dynamic_product(self, layer: Layer, inputs: list[Value]) -> Value:
        x, weights = inputs[0], np.moveaxis(layer.weights, layer.form.channel_axis, -1)
        if layer.node.operator.name == "FULLY_CONNECTED" and not options_of(layer.node).get("keep_num_dims"):
            x = self._onnx("Reshape", x, np.array([-1, len(weights)], INT64))
        if x not in self._dynamic:
            operator = unresolved("", "DynamicQuantizeLinear", _OPSET, {}, (True,), 3)
            self._dynamic[x] = self._add(operator, [self._cast(x, FLOAT32)], 3).outputs
        (x_codes, x_scale, x_zero), scales = self._dynamic[x], codes.channel_scales(weights, -1)
        sums = self._onnx("MatMulInteger", x_codes, self._once(layer, codes.rounded(weights, scales)), x_zero)
        result = self._cast(
            self._onnx("Mul", self._cast(sums, FLOAT32), self._onnx("Mul", x_scale, scales)), layer.dtype
        )
        if len(inputs) > 2:
            result = self._onnx("Add", result, inputs[2])
        if bounds := _CLAMPS.get(activation_of(layer.node)):
            result = self._onnx("Clip", result, *(np.array(bound, layer.dtype) for bound in bounds))
        return result

    def _stored_weights(self, layer: Layer, precision: str) -> Value:
        """In blocks along the input's channels, in the modes for weights alone and if those channels fill a block."""
        weights, size = layer.weights, self._recipe.block_size
        if precision == "float16":
            return self._cast(self._once(layer, weights.astype(FLOAT16)), layer.dtype)
        bits, axis = 4 if precision == "weights4" else 8, layer.form.depth_axis
        attributes: Mapping[str, int]
        if precision == self._recipe.mode and weights.shape[axis] >= size:
            scales, attributes = codes.block_scales(weights, axis, size, bits), {"axis": axis, "block_size": size}
            spread = scales.take(np.arange(weights.shape[axis]) // size, axis)
        else:
            axis = layer.form.channel_axis
            scales, attributes = codes.channel_scales(weights, axis, bits), {"axis": axis}
            spread = codes.along(scales, axis, weights.ndim)
        whole, scales = codes.rounded(weights, spread), self._once(layer, scales)
        if bits == 8:
            return self._dequantize(layer.dtype, self._once(layer, whole), scales, **attributes)
        packed = self._once(layer, codes.nibbles(whole))
        low = self._onnx("BitwiseAnd", packed, np.array(15, UINT8))
        high = self._onnx("BitShift", packed, np.array(4, UINT8), direction="RIGHT")
        flat = self._onnx("Slice", self._onnx("Concat", low, high, axis=0), *np.array([[0], [whole.size]], INT64))
        unpacked = self._onnx("Reshape", flat, np.array(whole.shape, INT64))
        return self._dequantize(layer.dtype, unpacked, scales, np.array(8, UINT8), **attributes)

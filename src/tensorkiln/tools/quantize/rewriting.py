"""Builds the quantised program, by adding native operators to those of its source."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.composites.weights.rounding import quantize_rows
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.cuts import copied
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, Array, UnknownType
from tensorkiln.model.layers import Layer
from tensorkiln.ops.packed import SMALLEST_BLOCK
from tensorkiln.ops.unresolved import operator_of
from tensorkiln.tools.quantize import codes
from tensorkiln.tools.quantize.calibration import Calibration

ACTIVATION_TYPES = {"int8": UINT8, "int16": INT16}
MODES = (*ACTIVATION_TYPES, "dynamic", "weights8", "weights4", "float16")

_BITS = {"weights8": 8, "weights4": 4}
_LARGEST_BIAS = 2**29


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
            return self.mode if layer.form.kind == "product" and layer.form.clamp else "weights8"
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
        graph, copies = copied(list(self.program.graph), self.program.graph.inputs, self.program.graph.outputs)
        ports = [Port(name, BOOL, ()) for name in self.switches(()) if switched]
        switches = [graph.add_input(UnknownType(), port.name) for port in ports]
        editor = _Editor(self, graph)
        with editor.build.active():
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

    def __init__(self, recipe: Recipe, graph: Graph) -> None:
        self._recipe, self.build = recipe, NativeBuilder(graph)
        self._pairs: dict[Value, Value] = {}
        self._dynamic: dict[Value, Sequence[Value]] = {}
        self._stored: dict[object, Array] = {}

    def _stand_before(self, node: Node) -> None:
        self.build.before, self.build.origin = node, node.origins

    def _layer(self, layer: Layer, inputs: Sequence[Value]) -> Value:
        return self.build.apply(operator_of(layer.node), inputs)[0]

    def _dequantize(self, layer: Layer, whole: Value | Array, scale: Array, zero_point: Array) -> Value:
        return self.build("dequantize", whole, scale, zero_point, dtype=layer.dtype.name)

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
            even = x if factors is None else x * (1 / factors).astype(layer.dtype)
            self._pairs[x] = self._dequantize(layer, self.build("quantize", even, *parameters), *parameters)
        return self._pairs[x]

    def share(self, x: Value, layer: Layer, switch: Value | None) -> None:
        """Gives the rounded tensor to all of its users, but not to the model's caller."""
        users = [node for node in self.build.graph if node in x.users]
        self._stand_before(users[0])
        rounded = self._pair(x, layer)
        if (factors := self._recipe.calibration.factors.get(layer.source)) is not None:
            rounded = rounded * factors.astype(layer.dtype)
        self._pairs[rounded] = self._pairs[x]
        if switch:
            rounded = self.build("where", switch, rounded, x)
        for user in users:
            user.replace_input(x, rounded)

    def replace(self, layer: Layer, old: Value, switch: Value | None) -> Value:
        assert old.producer
        self._stand_before(old.producer)
        precision, inputs, users = self._recipe.precision(layer), list(old.producer.inputs), list(old.users)
        if precision in ACTIVATION_TYPES:
            new = self._static(layer, inputs)
        elif precision == "dynamic" or self._is_block_product(layer, precision):
            new = self._own_product(layer, inputs, precision)
        else:
            inputs[layer.form.weights_at] = self._stored_weights(layer, precision)
            new = self._layer(layer, inputs)
        if switch:
            self.build.before = old.producer.following
            new = self.build("where", switch, new, old)
        new.name = old.name
        for user in users:
            user.replace_input(old, new)
        return new

    def _static(self, layer: Layer, inputs: list[Value]) -> Value:
        weights, bias = layer.weights, layer.bias
        if (factors := self._recipe.calibration.factors.get(layer.source)) is not None:
            weights = layer.weights_times(factors)
        x_scale, _ = self._parameters(layer)
        scales = codes.channel_scales(weights, layer.form.channel_axis)
        has_integer_bias = self._recipe.mode == "int8"
        if bias is not None and has_integer_bias:
            scales = np.maximum(scales, np.abs(bias).reshape(scales.shape) / _LARGEST_BIAS / x_scale)
        whole = self._once(layer, codes.rounded(weights, scales))
        inputs[:2] = self._pair(inputs[0], layer), self._dequantize(layer, whole, scales, np.zeros((), INT8))
        if (means := self._recipe.calibration.means.get(layer)) is not None:
            correction = layer.response(weights - whole * scales, means).astype(FLOAT32)
            bias = correction if bias is None else bias + correction
        if bias is None:
            return self._layer(layer, inputs)
        if has_integer_bias:
            step = x_scale * scales.ravel()
            term = self._dequantize(layer, np.rint(bias / step).astype(INT32), step, np.zeros((), INT32))
        else:
            term = Value.of(bias.astype(layer.dtype))
        if layer.bias is not None:
            return self._layer(layer, [*inputs[:2], term])
        if layer.form.data_axis == 1:
            term = self.build("reshape", term, -1, *[1] * (weights.ndim - 2))
        return self._layer(layer, inputs) + term

    def _has_blocks(self, layer: Layer, precision: str) -> bool:
        """They lie along the input's channels, in the modes for weights alone and if those channels fill a block."""
        is_deep = layer.weights.shape[layer.form.depth_axis] >= self._recipe.block_size
        return precision in _BITS and precision == self._recipe.mode and is_deep

    def _is_block_product(self, layer: Layer, precision: str) -> bool:
        has_kernel = layer.form.kind == "product" and self._recipe.block_size % SMALLEST_BLOCK == 0
        return has_kernel and bool(layer.form.clamp) and self._has_blocks(layer, precision)

    def _blocks(self, layer: Layer, weights: Array, precision: str, size: int) -> list[Array]:
        """The codes and the scales, along the last axis."""
        parts = quantize_rows(weights.reshape(-1, weights.shape[-1]), _BITS[precision], size)
        return [self._once(layer, part.reshape(*weights.shape[:-1], *part.shape[1:])) for part in parts]

    def _own_product(self, layer: Layer, inputs: list[Value], precision: str) -> Value:
        build, x, weights = self.build, inputs[0], np.moveaxis(layer.weights, layer.form.channel_axis, -1)
        if layer.form.flattens:
            x = build("reshape", x, -1, len(weights))
        if precision == "dynamic":
            if x not in self._dynamic:
                self._dynamic[x] = build.add("quantize_dynamically", x, count=3)
            (x_codes, x_scale, x_zero), scales = self._dynamic[x], codes.channel_scales(weights, -1).ravel()
            sums = build("integer_matmul", x_codes, self._once(layer, codes.rounded(weights, scales)), x_zero)
            result = build("cast", build("cast", sums, dtype="float32") * (x_scale * scales), dtype=layer.dtype.name)
        else:
            blocks = self._blocks(layer, weights.T, precision, self._recipe.block_size)
            result = build("block_linear", x, *blocks, bits=_BITS[precision])
        if len(inputs) > 2:
            result = result + inputs[2]
        for function, bound in zip(("maximum", "minimum"), layer.form.clamp or (), strict=True):
            result = build(function, result, np.array(bound, layer.dtype)) if np.isfinite(bound) else result
        return result

    def _stored_weights(self, layer: Layer, precision: str) -> Value:
        weights, dtype, channel_axis = layer.weights, layer.dtype.name, layer.form.channel_axis
        if precision == "float16":
            return self.build("cast", self._once(layer, weights.astype(FLOAT16)), dtype=dtype)

        def decoded(rows: Array, size: int, axis: int) -> Value:
            layout = {"bits": _BITS[precision], "block_size": size, "extent": rows.shape[-1], "axis": axis}
            return self.build("dequantize_blocks", *self._blocks(layer, rows, precision, size), **layout, dtype=dtype)

        if self._has_blocks(layer, precision):
            return decoded(
                np.moveaxis(weights, layer.form.depth_axis, -1), self._recipe.block_size, layer.form.depth_axis
            )
        if precision == "weights8":
            scales = self._once(layer, codes.channel_scales(weights, channel_axis))
            return self._dequantize(
                layer, self._once(layer, codes.rounded(weights, scales)), scales, np.zeros((), INT8)
            )
        order = np.roll(range(weights.ndim), -channel_axis)  # each channel is one block
        channels = weights.transpose(order)
        flat = decoded(channels.reshape(len(channels), -1), channels[0].size, -1)
        return self.build(
            "transpose", self.build("reshape", flat, *channels.shape), axes=tuple(np.argsort(order).tolist())
        )

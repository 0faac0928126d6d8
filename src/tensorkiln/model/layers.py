"""Finds the nodes of a program that have weights, whichever format they came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.ir.cuts import copied
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT16, FLOAT32, Array, DType
from tensorkiln.ops.roles import UNCLAMPED, Role, Weighted
from tensorkiln.ops.unresolved import operator_of
from tensorkiln.passes.specialise import specialise

_SMALLEST_TABLE = 1 << 12


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    form: Weighted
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
        while (node := value.producer) and role_of(node) == "selects" and value is node.outputs[0]:
            earlier = node.inputs[0].producer  # before a max pool, padding is minus infinity, which no range holds
            if node.inputs[0].constant is not None or (earlier and role_of(earlier) == "pads"):
                break
            value = node.inputs[0]
        return value

    @property
    def is_bias_correctable(self) -> bool:
        return self.bias is not None or (len(self.node.inputs) == 2 and self.form.clamp == UNCLAMPED)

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


def role_of(node: Node) -> Role | None:
    return operator_of(node).role


def form_of(node: Node) -> Weighted | None:
    return role if isinstance(role := role_of(node), Weighted) else None


def quantized_node(program: Program) -> Node | None:
    return next((node for node in program.graph.walk() if role_of(node) == "quantized"), None)


def exposing(program: Program, values: Sequence[Value]) -> Program:
    """A copy whose outputs are these values, named by their positions."""
    graph, _ = copied(list(program.graph), program.graph.inputs, values)
    graph.remove_dead_nodes()
    return replace(program, graph=graph, outputs=[Port(str(at), None, None) for at in range(len(values))], tensors={})


def _constants(program: Program, wanted: Sequence[Value]) -> dict[Value, Array]:
    """Those of `wanted` that are constants, or that nodes compute from constants alone."""
    fixed: dict[Node, None] = {}
    for node in program.graph:
        is_pure = role_of(node) != "has state" and not node.operator.has_effect and not node.operator.subgraphs
        if is_pure and all(value.constant is not None or value.producer in fixed for value in node.inputs):
            fixed[node] = None
    wanted = [value for value in wanted if value.constant is not None or value.producer in fixed]
    graph, _ = copied(list(fixed), (), wanted)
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

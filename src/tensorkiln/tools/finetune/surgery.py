"""Finds where a program's features are, and puts a new head on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.cuts import upstream
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.layout import estimate
from tensorkiln.ir.program import HEAD_KEY, PROBABILITIES, Port, Program
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT32, Array, TensorType, is_float
from tensorkiln.model.layers import exposing, find_layers, quantized_node
from tensorkiln.ops.matmul import MatMul
from tensorkiln.ops.movement import Reshape, Transpose
from tensorkiln.ops.packed import PackedMatMul
from tensorkiln.ops.windows import Conv, ConvTranspose, Pool
from tensorkiln.passes.specialise import specialise

_OF_OUTPUTS = (HEAD_KEY, "task", "names")
"""The metadata, ours and Ultralytics', that tells how the old outputs are read."""


@dataclass(frozen=True)
class Features:
    value: Value
    """[batch, width] in float32."""
    name: str
    """Of the model's own tensor."""


def find_features(program: Program, inputs: Sequence[Port], sample: Sequence[Array], name: str | None) -> Features:
    """Adds the nodes that average them over a picture or a text. The `inputs` have the sample's fixed shapes."""
    if name is not None and name not in program.tensors:
        raise ModelError(f"tensor={name!r}: the model has no tensor of that name. `tensorkiln inspect` lists them")
    nodes = upstream([program.tensors[name]] if name else program.graph.outputs)
    values = [
        *program.graph.inputs,
        *(value for node in program.graph if node in nodes for value in node.outputs if value.users),
    ]
    values += [program.tensors[name]] if name else []
    typed = specialise(replace(exposing(program, values), inputs=list(inputs)), sample).graph
    twins = dict(zip(values, typed.outputs, strict=False))
    value, depth = (program.tensors[name], None) if name else _last_dense_input(program, twins, typed.inputs)
    while not is_float(twins[value].dtype) and value.producer and (earlier := twins.get(value.producer.inputs[0])):
        if not is_float(earlier.dtype) or earlier.shape != twins[value].shape:
            break
        value = value.producer.inputs[0]  # what was quantised, perhaps with a scale for each example
    own = next((key for key, each in program.tensors.items() if each is value), value.name)
    if (
        twins[value].constant is not None
        or not isinstance(twins[value].type, TensorType)
        or twins[value].dtype.kind in "Oc"
    ):
        raise InputError(f"the tensor {own!r} does not hold numbers that depend on the input")
    return Features(_pooled(program, value, twins[value], depth, len(sample[0]) if sample[0].ndim > 1 else 1), own)


def _last_dense_input(program: Program, twins: dict[Value, Value], inputs: Sequence[Value]) -> tuple[Value, Size]:
    """With its channels. What a node does shows in the core operators that it becomes, whatever its format."""

    def varies(value: Value) -> bool:
        return value in inputs or any(x in inputs for node in upstream([value]) for x in node.inputs)

    for node in reversed(list(program.graph)):
        given = {twins[x] for x in node.inputs if x in twins}
        results = [twins[x] for x in node.outputs if x in twins]
        for inner in upstream(results, lambda each, given=given: given.isdisjoint(each.outputs)):  # type: ignore[misc]
            if (
                isinstance(inner.operator, MatMul | PackedMatMul | Conv)
                and not varies(inner.inputs[1])
                and varies(inner.inputs[0])
            ):
                return next(x for x in node.inputs if x in twins and varies(twins[x])), inner.inputs[0].shape[-1]
    raise UnsupportedError("the model has no dense layer to replace: name the tensor for the head with --tensor")


def _pooled(program: Program, value: Value, twin: Value, depth: Size | None, batch: int) -> Value:
    """Codes are taken as they are, since the head learns their scale. A dense layer may flatten its input."""
    (build := NativeBuilder(program.graph)).origin, shape = "features", twin.shape
    x = build("cast", value, dtype="float32")
    if len(shape) > 2 and twin.tensor.count != batch * (depth or 0):
        channels = len(shape) - 1 if shape[1] != depth == shape[-1] else _channel_axis(twin)
        x = build("mean", x, axes=tuple(axis for axis in range(1, len(shape)) if axis != channels))
    return build("reshape", x, build("size", x, axis=0) if len(shape) > 1 else 1, -1)


def _channel_axis(value: Value) -> int:
    """Where the layer that computed it has put its channels. Past a reshape, a picture's are taken to be the more."""
    shape, axes = value.shape, list(range(value.rank))
    while node := value.producer:
        if isinstance(node.operator, Conv | ConvTranspose | Pool | MatMul):
            return axes[-1]
        if isinstance(node.operator, Transpose):
            axes = [axes[axis] for axis in np.argsort(node.operator.permutation)]
        sources = [x for x in node.inputs if x.constant is None and x.rank == len(shape)]
        if not sources or isinstance(node.operator, Reshape):
            break
        value = sources[0]
    return 1 if len(shape) > 3 and estimate(shape[1]) > estimate(shape[-1]) else len(shape) - 1


@dataclass(frozen=True)
class Standard:
    """What gives the features the mean 0 and a usual size of 1."""

    mean: Array
    scale: Array

    def __call__(self, features: Array) -> Array:
        return np.asarray((features - self.mean) * self.scale)


def add_head(program: Program, features: Value, standard: Standard, head: Sequence[Array]) -> tuple[Value, list[Value]]:
    """The logits, and the constants that are the head's weights and biases."""
    (build := NativeBuilder(program.graph)).origin, (weights, biases) = "head", map(Value.of, head)
    x = build("multiply", build("subtract", features, standard.mean), standard.scale)
    return build("add", build("matmul", x, weights), biases), [weights, biases]


def end_with(program: Program, logits: Value, kept: int = 0) -> Program:
    """The classes' probabilities follow so many of the outputs. What else the model computed is dropped."""
    (build := NativeBuilder(program.graph)).origin, graph = "head", program.graph
    graph.set_outputs([*graph.outputs[:kept], build("softmax", logits, axis=-1)])
    graph.remove_dead_nodes()
    outputs = [*program.outputs[:kept], Port(PROBABILITIES, FLOAT32, None)]
    tensors = {**program.tensors, PROBABILITIES: graph.outputs[-1]}
    metadata = {key: text for key, text in program.metadata.items() if key not in _OF_OUTPUTS}
    return replace(program, outputs=outputs, tensors=tensors, metadata=metadata)


def loosen_layers(program: Program, features: Value, count: int | None) -> tuple[list[str], list[Value]]:
    """The last layers' names, and their weights and biases as float32 constants that nothing else uses."""
    before = upstream([features])
    if (node := quantized_node(exposing(program, [features]))) is not None:
        raise UnsupportedError(f"--layers needs a float model, but {node.describe()} is quantised: leave it out")
    layers = [layer for layer in find_layers(program) if layer.node in before and layer.form.kind != "stored"]
    if not layers or (count or 0) > len(layers):
        raise InputError(f"--layers is {count or 'all'}, but the model has {len(layers)} layers before its head")
    constants = []
    for layer in (layers := layers[-(count or len(layers)) :]):
        for at, array in ((layer.form.weights_at, layer.weights), (2, layer.bias)):
            if array is not None:
                constants.append(Value.of(array))
                _set_operand(program, layer.node, at, constants[-1], layer.dtype.name)
    return [layer.name for layer in layers], constants


def _set_operand(program: Program, node: Node, at: int, constant: Value, dtype: str) -> None:
    operand = constant if dtype == "float32" else NativeBuilder(program.graph, node)("cast", constant, dtype=dtype)
    node.set_inputs([*node.inputs[:at], operand, *node.inputs[at + 1 :]])

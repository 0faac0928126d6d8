"""The forward pass, the backward pass and AdamW, compiled into one step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import builder
from tensorkiln.backends import Compiler, Executable
from tensorkiln.builder import Builder
from tensorkiln.ir.cuts import boundary, copied, upstream
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32, Array, TensorType
from tensorkiln.ops.movement import Transpose
from tensorkiln.passes.batching import batched_shape, rebuild
from tensorkiln.passes.differentiation import check_differentiable, gradients
from tensorkiln.passes.specialise import specialise

BETAS, EPSILON, WEIGHT_DECAY = (0.9, 0.999), 1e-8, 0.01
"""As PyTorch's."""


@dataclass(frozen=True)
class Trainable:
    """For one example, in core operators: the frozen part, and the nodes that depend on what is trained."""

    frozen: Graph
    """From the program's inputs to the `inputs`."""
    inputs: Sequence[Value]
    parameters: Sequence[Value]
    orders: Sequence[Sequence[int]]
    """For each parameter, how the program's constant is transposed to be it. No step then has to do that."""
    nodes: Sequence[Node]
    logits: Value

    @staticmethod
    def of(program: Program, logits: Value, constants: Sequence[Value]) -> Trainable:
        """The program's inputs have fixed shapes."""
        needed, own = upstream([logits]), len(program.inputs)
        graph, _ = copied(
            [node for node in program.graph if node in needed], [*program.graph.inputs, *constants], [logits]
        )
        ports = [
            *program.inputs,
            *(Port(f"weights {at}", FLOAT32, np.shape(np.asarray(x.constant))) for at, x in enumerate(constants)),
        ]
        graph = specialise(Program(graph, ports, [Port("logits", None, None)], {})).graph
        parameters, orders = zip(*map(_as_used, graph.inputs[own:]), strict=True)
        given, trained = set(graph.inputs[:own]), set(parameters)
        for node in graph:
            given.update(node.outputs if not given.isdisjoint(node.inputs) else ())
            if not trained.isdisjoint(node.inputs):
                trained.update(node.outputs)
        fixed = given - trained
        tail = upstream(
            graph.outputs, lambda node: fixed.isdisjoint(node.outputs) and set(parameters).isdisjoint(node.outputs)
        )
        nodes = [node for node in graph if node in tail]
        inputs = [value for value in boundary(nodes) if value in fixed]
        before = upstream(inputs)
        frozen, _ = copied([node for node in graph if node in before], graph.inputs[:own], inputs)
        return Trainable(frozen, inputs, parameters, orders, nodes, graph.outputs[0])

    def check(self, batch_size: int) -> None:
        """Raises if an operator has no rule for its gradient, or cannot take a batch."""
        check_differentiable(self.logits, self.parameters)
        with Builder(graph := Graph()).active():
            self.build(graph, batch_size)

    def build(self, graph: Graph, count: int) -> tuple[Value, list[Value]]:
        """For so many examples: the logits, and the parameters, which follow the `inputs` among the graph's."""
        batched = {x: graph.add_input(TensorType(x.dtype, batched_shape(x, count))) for x in self.inputs}
        shared = {x: graph.add_input(x.type) for x in self.parameters}
        logits = rebuild(self.nodes, shared, batched, count)[self.logits]
        return builder.pick(builder.reshape(logits, (count, -1, logits.shape[-1])), 1, 0), list(shared.values())

    def to_parameters(self, arrays: Sequence[Array]) -> list[Array]:
        return [np.ascontiguousarray(array.transpose(order)) for array, order in zip(arrays, self.orders, strict=True)]

    def to_constants(self, arrays: Sequence[Array]) -> list[Array]:
        return [array.transpose(np.argsort(order)).copy() for array, order in zip(arrays, self.orders, strict=True)]


def _as_used(value: Value) -> tuple[Value, list[int]]:
    order = list(range(value.rank))
    while len(value.users) == 1 and isinstance(operator := (user := next(iter(value.users))).operator, Transpose):
        value, order = user.output, [order[axis] for axis in operator.permutation]
    return value, order


class Trainer:
    """Its state is the weights and their two moments. A step replaces the arrays, and never writes into them."""

    def __init__(self, network: Trainable, batch_size: int, compiler: Compiler, paces: Sequence[float] = ()) -> None:
        """`paces` has a factor on the learning rate for each parameter. By default it is 1."""
        self._paces = paces or [1.0] * len(network.parameters)
        self._network, self.batch_size, self._compiler = network, batch_size, compiler
        self.weights: list[Array] = []
        self._moments: list[Array] = []
        self._steps = 0

    def start(self, weights: Sequence[Array]) -> None:
        self.weights, self._steps = list(weights), 0
        self._moments = [np.zeros(array.shape, FLOAT32) for _ in range(2) for array in weights]

    def step(self, inputs: Sequence[Array], targets: Array, rate: float) -> float:
        """Gives the cross entropy with the `targets`, [batch, classes], which have the examples' shares."""
        self._steps += 1
        first, second = (1 - beta**self._steps for beta in BETAS)
        factors = np.array([1 - rate * WEIGHT_DECAY, rate * second**0.5 / first, EPSILON * second**0.5], FLOAT32)
        loss, *state = self._step.run([*inputs, *self.weights, *self._moments, targets, factors])
        self.weights, self._moments = state[: len(self.weights)], state[len(self.weights) :]
        return float(loss)

    def logits(self, inputs: Sequence[Array], weights: Sequence[Array]) -> Array:
        return np.asarray(self._forward.run([*inputs, *weights])[0])

    @functools.cached_property
    def _forward(self) -> Executable:
        with Builder(graph := Graph()).active():
            graph.set_outputs([self._network.build(graph, self.batch_size)[0]])
        return self._compiler.compile(graph)

    @functools.cached_property
    def _step(self) -> Executable:
        with Builder(graph := Graph()).active():
            logits, weights = self._network.build(graph, self.batch_size)
            means, squares = ([graph.add_input(x.type) for x in weights] for _ in range(2))
            targets, factors = graph.add_input(logits.type), graph.add_input(TensorType(FLOAT32, (3,)))
            kept, rate, epsilon = (builder.pick(factors, 0, at) for at in range(3))
            loss = -builder.reduce("add", targets * builder.softmax(logits, 1, logarithm=True), [0, 1], keep=False)
            updated = []
            slopes = gradients(loss, weights)
            for x, mean, square, slope, pace in zip(weights, means, squares, slopes, self._paces, strict=True):
                mean = mean + (slope - mean) * (1 - BETAS[0])
                square = square * BETAS[1] + slope * slope * (1 - BETAS[1])
                updated.append((x * kept - rate * pace * mean / (builder.sqrt(square) + epsilon), mean, square))
            graph.set_outputs([loss, *(each[part] for part in range(3) for each in updated)])
        graph.remove_dead_nodes()
        return self._compiler.compile(graph)

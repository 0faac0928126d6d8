"""Recurrent layers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import activations as functions
from tensorkiln.composites import recurrent
from tensorkiln.composites.indexing import checked_lengths
from tensorkiln.composites.recurrent import Activation, Cell
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.importer import Attributes
from tensorkiln.formats.onnx.table import imports
from tensorkiln.ir.graph import Value

Direction = Literal["forward", "reverse", "bidirectional"]
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

_ACTIVATIONS: Mapping[str, tuple[Callable[..., Value], tuple[float | None, ...]]] = {
    "relu": (functions.relu, ()),
    "tanh": (builder.tanh, ()),
    "sigmoid": (builder.sigmoid, ()),
    "affine": (functions.affine, (1.0, 0.0)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (functions.thresholded_relu, (1.0,)),
    "scaledtanh": (functions.scaled_tanh, (None, None)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "elu": (functions.elu, (1.0,)),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
}
"""Each function, with the defaults of the alpha and beta that it takes."""


@dataclass(frozen=True, kw_only=True)
class Options(Attributes):
    activations: tuple[str, ...] = ()
    activation_alpha: tuple[float, ...] = ()
    activation_beta: tuple[float, ...] = ()
    clip: float | None = None
    direction: Direction = "forward"
    hidden_size: int | None = None


def _activations(options: Options, *defaults: str) -> list[list[Activation]]:
    """The functions of each direction. Only those that take an alpha or a beta use one up."""
    supplies = iter(options.activation_alpha), iter(options.activation_beta)

    def activation(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r}")
        function, fallbacks = _ACTIVATIONS[name.lower()]
        parameters = [next(supply, fallback) for supply, fallback in zip(supplies, fallbacks, strict=False)]
        if None in parameters:
            raise ModelError(f"the activation {name} needs an alpha and a beta")
        return lambda x: function(x, *parameters)

    each, count = len(defaults), len(_REVERSALS[options.direction])
    names = options.activations or defaults * count
    if len(names) not in (each * count, each * 2):
        raise ModelError(f"{each * count} activations are needed, not {len(names)}")
    return [list(map(activation, names[start : start + each])) for start in range(0, each * count, each)]


def _clipped(activation: Activation, clip: float | None) -> Activation:
    """Some generators write 0 for no clipping."""
    return activation if clip is None or clip <= 0 else lambda x: activation(builder.clip(x, -clip, clip))


@dataclass(frozen=True)
class Recurrence:
    """What the three operators share. `weights`, `recurrence` and `bias` have the directions as their first axis."""

    gates: int
    weights: Value
    recurrence: Value
    bias: Value | None
    options: Options

    def __post_init__(self) -> None:
        count, units = len(_REVERSALS[self.options.direction]), self.options.hidden_size or self.recurrence.shape[-1]
        same_shape = functools.partial(builder.active().same_shape, what="a layer's weights and what it needs")
        same_shape(self.weights.shape[:-1], (count, self.gates * units))
        same_shape(self.recurrence.shape, (count, self.gates * units, units))
        if self.bias is not None:
            same_shape(self.bias.shape, (count, 2 * self.gates * units))

    def matrix(self, weights: Value, side: int) -> Value:
        return builder.transpose(builder.widened(builder.pick(weights, 0, side)), (1, 0))

    def biases(self, side: int) -> list[Value]:
        """The input's and the state's, or none."""
        if self.bias is None:
            return []
        return builder.split(builder.widened(builder.pick(self.bias, 0, side)), 0, [self.weights.shape[1]] * 2)

    def summed_bias(self, side: int) -> Value | None:
        return biases[0] + biases[1] if (biases := self.biases(side)) else None

    def run(
        self,
        x: Value,
        cells: Sequence[tuple[Cell, Value | None]],
        lengths: Value | None,
        initial: Sequence[Value | None],
        layout: int,
    ) -> list[Value]:
        """`cells` has each direction's cell and the bias of its input projection."""
        builder.active().equal(x.rank, 3, "the ranks of the input and a batch of sequences")
        sequence = builder.move_axis(builder.widened(x), layout, 0)
        steps, batch, _ = sequence.shape
        shape = (len(cells), batch, self.recurrence.shape[-1])
        states = [
            builder.full(shape, 0, sequence.dtype) if state is None else builder.move_axis(state, layout, 0)
            for state in initial
        ]
        for state in states:
            builder.active().same_shape(state.shape, shape, "an initial state and what the layer needs")
        lengths = lengths and checked_lengths(lengths, batch, steps)
        sides = []
        for side, ((cell, bias), reverse) in enumerate(zip(cells, _REVERSALS[self.options.direction], strict=True)):
            projected = recurrent.affine(sequence, self.matrix(self.weights, side), bias)
            first = [builder.widened(builder.pick(state, 0, side)) for state in states]
            outputs, last = recurrent.run_cell(cell, projected, first, reverse=reverse, lengths=lengths)
            if lengths is not None:  # as in ONNX Runtime, an empty sequence ends in zeros
                last = [builder.where(builder.unsqueeze(lengths, 1) > 0, state, 0) for state in last]
            sides.append([builder.move_axis(outputs, 0, layout), *last])
        axes = [1 + layout, *[layout] * len(states)]
        return [
            builder.narrowed(builder.stack(parts, axis), x.dtype) for axis, *parts in zip(axes, *sides, strict=True)
        ]


@imports("RNN")
def rnn(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    options: Options,
    layout: Literal[0, 1] = 0,
) -> list[Value]:
    layer = Recurrence(1, weights, recurrence, bias, options)
    cells = []
    for side, [activation] in enumerate(_activations(options, "Tanh")):
        cell = recurrent.PlainCell(layer.matrix(recurrence, side), _clipped(activation, options.clip))
        cells.append((cell, layer.summed_bias(side)))
    return layer.run(x, cells, lengths, [initial_h], layout)


@imports("GRU")
def gru(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    options: Options,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    layer, units = Recurrence(3, weights, recurrence, bias, options), recurrence.shape[-1]
    chosen = _activations(options, "Sigmoid", "Tanh")
    cells = []
    for side, pair in enumerate(chosen):
        outer_bias, inner_bias = layer.summed_bias(side), None
        if linear_before_reset and bias is not None:
            input_bias, state_bias = layer.biases(side)
            gate_bias, inner_bias = builder.split(state_bias, 0, (2 * units, units))
            outer_bias = input_bias + builder.pad(gate_bias, (0,), (units,))
        matrix, clipped = layer.matrix(recurrence, side), [_clipped(activation, options.clip) for activation in pair]
        cells.append((recurrent.GruCell(matrix, bool(linear_before_reset), inner_bias, *clipped), outer_bias))
    return layer.run(x, cells, lengths, [initial_h], layout)


def lstm_cells(layer: Recurrence, peepholes: Value | None, input_forget: int) -> list[tuple[Cell, Value | None]]:
    """As in ONNX Runtime, `clip` bounds what enters the gates, and not the memory."""
    chosen, units = _activations(layer.options, "Sigmoid", "Tanh", "Tanh"), layer.recurrence.shape[-1]
    if peepholes is not None:
        builder.active().same_shape(peepholes.shape, (len(chosen), 3 * units), "peepholes and gates")
    cells: list[tuple[Cell, Value | None]] = []
    for side, (gate, candidate, output) in enumerate(chosen):
        applied = _clipped(gate, layer.options.clip), _clipped(candidate, layer.options.clip), output
        own = peepholes and builder.widened(builder.pick(peepholes, 0, side))
        cell = recurrent.LstmCell(layer.matrix(layer.recurrence, side), own, *applied, coupled=bool(input_forget))
        cells.append((cell, layer.summed_bias(side)))
    return cells


@imports("LSTM")
def lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    options: Options,
    input_forget: Literal[0, 1] = 0,
    layout: Literal[0, 1] = 0,
) -> list[Value]:
    layer = Recurrence(4, weights, recurrence, bias, options)
    return layer.run(x, lstm_cells(layer, peepholes, input_forget), lengths, [initial_h, initial_c], layout)

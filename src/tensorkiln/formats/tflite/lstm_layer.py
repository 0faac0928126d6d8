"""One direction of a fused LSTM, on floats or in the integer form.

The integer form computes in float32 too, and rounds and saturates wherever the format stores an integer: gates with 12
fractional bits, activations with 15, and the two states and the hidden value by their own scales.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln import compose
from tensorkiln.compose import recurrent
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.calls import as_hybrid_weights, dequantized, quantized
from tensorkiln.formats.tflite.tensors import Quantization, Tensor
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT8, INT16, Array, is_float

_INPUT, _FORGET, _CANDIDATE, _OUTPUT = range(4)
_GATE_SCALE, _ACTIVATION_SCALE = 2.0**-12, 2.0**-15
_NORM_BIAS_SCALE = 2.0**-10  # times the scale of the norm's weights
_NORM_EPSILON = 1e-8
_INTERMEDIATES = 5  # the four gates before their norms, then the hidden value


class Operand(NamedTuple):
    stored: Value
    quantization: Quantization | None

    @property
    def real(self) -> Value:
        if is_float(self.stored.dtype):
            return compose.widened(self.stored)
        return dequantized(self.stored, self.parameters)

    @property
    def as_weights(self) -> Operand:
        return Operand(*as_hybrid_weights(self.stored, self.quantization)) if self.quantization else self

    @property
    def parameters(self) -> Quantization:
        if self.quantization is None:
            raise UnsupportedError(f"an operand of {self.stored.dtype} that has no scale")
        return self.quantization


Gates = Sequence[Operand | None]
"""For the input, forget, candidate and output gates. Without the first, the input gate is one minus the second."""


def _fixed_point(x: Value, scale: float | Array) -> Value:
    """The nearest number that int16 holds at that scale."""
    return compose.clip(compose.elementwise("round", x * (1 / scale)), -(2**15), 2**15 - 1) * scale


def _side_by_side(gates: Gates) -> Value:
    """[inputs, gates * units]. Integer weights stay integers under one dequantisation."""
    given = [gate for gate in gates if gate]
    if any(is_float(gate.stored.dtype) for gate in given):
        return compose.transpose(compose.concat([gate.real for gate in given], 0), (1, 0))
    signed = [gate.as_weights for gate in given]
    columns = [(*compose.fixed(gate.stored.shape[:1]), 1) for gate in signed]
    scale, zero_point = (
        np.concatenate(
            [
                np.broadcast_to(getattr(gate.parameters, field), shape)
                for gate, shape in zip(signed, columns, strict=True)
            ]
        )
        for field in ("scale", "zero_point")
    )
    weights = compose.concat([gate.stored for gate in signed], 0)
    return compose.transpose(dequantized(weights, Quantization(scale, zero_point)), (1, 0))


@dataclass(frozen=True)
class Layer:
    input_weights: Gates
    recurrent_weights: Gates
    peepholes: Gates
    biases: Gates
    norm_weights: Gates
    projection: Operand | None
    projection_bias: Operand | None
    hidden: Operand
    memory: Operand
    activation: Callable[[Value], Value]
    memory_clip: float
    projection_clip: float
    intermediates: Sequence[Tensor] = ()

    def __post_init__(self) -> None:
        for gates in (self.input_weights, self.recurrent_weights, self.biases):
            if not all(gates[gate] for gate in self.gates):
                raise ModelError("the weights or the bias of a gate are missing")
        if any(self.norm_weights) and not all(self.norm_weights[gate] for gate in self.gates):
            raise ModelError("only some of the gates are normalised")
        if self.is_integer and (self.memory.stored.dtype != INT16 or len(self.intermediates) != _INTERMEDIATES):
            raise UnsupportedError(
                f"a memory of {self.memory.stored.dtype} with {len(self.intermediates)} intermediates"
            )

    @property
    def gates(self) -> range:
        return range(_INPUT if self.input_weights[_INPUT] else _FORGET, 4)

    @property
    def is_integer(self) -> bool:
        return not is_float(self.hidden.stored.dtype)

    def run(
        self, x: Operand, *, reverse: bool = False, auxiliary: tuple[Operand, Gates] | None = None
    ) -> tuple[Value, list[Value]]:
        """Of [time, batch, inputs], the outputs and the last two states, all as they are stored."""
        if is_float(x.stored.dtype) == self.is_integer:
            raise UnsupportedError(f"an input of {x.stored.dtype} with a state of {self.hidden.stored.dtype}")
        projected = compose.matmul(x.real, _side_by_side(self._used(self.input_weights)))
        if auxiliary:
            projected = projected + compose.matmul(auxiliary[0].real, _side_by_side(self._used(auxiliary[1])))
        if not any(self.norm_weights):
            projected = projected + compose.concat([self._bias(gate, x) for gate in self.gates], 0)
        states = [state.stored if self.is_integer else state.real for state in (self.hidden, self.memory)]
        initial = [compose.reshape(state, (x.stored.shape[1], -1)) for state in states]
        outputs, last = recurrent.run_cell(self._step, projected, initial, reverse=reverse)
        pairs = zip(last, (self.hidden.stored, self.memory.stored), strict=True)
        kept = [compose.reshape(compose.narrowed(new, old.dtype), old.shape) for new, old in pairs]
        return compose.narrowed(outputs, x.stored.dtype), kept

    def _used(self, gates: Gates) -> Gates:
        return gates[self.gates.start :]

    def _bias(self, gate: int, x: Operand | None = None) -> Value:
        bias, weights, norm = self.biases[gate], self.input_weights[gate], self.norm_weights[gate]
        assert bias and weights
        if not self.is_integer:
            return bias.real
        scale = (
            x.parameters.scale * weights.parameters.scale if x else norm and norm.parameters.scale * _NORM_BIAS_SCALE
        )
        return compose.cast(bias.stored, FLOAT32) * np.ravel(np.asarray(scale))

    def _rounded(self, x: Value, scale: float | Array) -> Value:
        return _fixed_point(x, scale) if self.is_integer else x

    def _intermediate(self, position: int) -> Quantization:
        if (quantization := self.intermediates[position].quantization) is None:
            raise ModelError(f"its intermediate {position} has no scale")
        return quantization

    def _recalled(self, hidden: Value) -> Value:
        weights = self._used(self.recurrent_weights)
        if all(gate and gate.stored.rank == 1 for gate in weights):  # diagonal matrices
            return compose.concat([hidden * gate.real for gate in weights if gate], 1)
        return compose.matmul(hidden, _side_by_side(weights))

    def _gate(self, gate: int, terms: Sequence[Value], memory: Value) -> Value:
        norm, peephole = self.norm_weights[gate], self.peepholes[gate]
        scale = self._intermediate(gate).scale if norm and self.is_integer else _GATE_SCALE
        units = memory.shape[1]
        total, recalled = (compose.narrow(term, 1, self.gates.index(gate) * units, units) for term in terms)
        total = self._rounded(self._rounded(total, scale) + recalled, scale)
        if peephole:
            total = self._rounded(total + peephole.as_weights.real * memory, scale)
        if norm:
            total = compose.normalize(total, [1], _NORM_EPSILON) * norm.real + self._bias(gate)
            total = self._rounded(total, _GATE_SCALE)
        return self._rounded(self._squashed(total) if gate == _CANDIDATE else compose.sigmoid(total), _ACTIVATION_SCALE)

    def _squashed(self, x: Value) -> Value:
        return compose.tanh(x) if self.is_integer else self.activation(x)

    def _step(self, projected: Value, states: Sequence[Value]) -> list[Value]:
        hidden, memory = self.hidden._replace(stored=states[0]).real, self.memory._replace(stored=states[1]).real
        compose.builder().equal(
            projected.shape[1], len(self.gates) * memory.shape[1], "the gates' and the state's sizes"
        )
        terms = (projected, self._recalled(hidden))
        kept = self._gate(_FORGET, terms, memory)
        one = 1 - _ACTIVATION_SCALE if self.is_integer else 1
        admitted = self._gate(_INPUT, terms, memory) if _INPUT in self.gates else one - kept
        scale = self.memory.parameters.scale if self.is_integer else 1
        added = self._rounded(admitted * self._gate(_CANDIDATE, terms, memory), scale)
        memory = self._rounded(self._rounded(kept * memory, scale) + added, scale)
        if self.memory_clip > 0:
            memory = compose.clip(memory, -self.memory_clip, self.memory_clip)
        hidden = self._gate(_OUTPUT, terms, memory) * self._rounded(self._squashed(memory), _ACTIVATION_SCALE)
        if self.is_integer:
            return [self._integer_output(hidden), quantized(memory, self.memory.parameters)]
        if self.projection:
            bias = self.projection_bias.real if self.projection_bias else None
            hidden = recurrent.affine(hidden, _side_by_side([self.projection]), bias)
            if self.projection_clip > 0:
                hidden = compose.clip(hidden, -self.projection_clip, self.projection_clip)
        return [hidden, memory]

    def _integer_output(self, hidden: Value) -> Value:
        """Without a projection the hidden integers become the state's as they are. The clip ignores the zero point."""
        inner = self._intermediate(_INTERMEDIATES - 1)
        inner = Quantization(inner.scale, inner.zero_point.astype(self.hidden.stored.dtype))
        stored = quantized(hidden, inner)
        if not self.projection:
            return stored
        result = compose.matmul(dequantized(stored, inner), _side_by_side([self.projection]))
        if self.projection_bias:
            scale = np.ravel(inner.scale * self.projection.parameters.scale)
            result = result + compose.cast(self.projection_bias.stored, FLOAT32) * scale
        stored = quantized(result, self.hidden.parameters)
        steps = min(int(self.projection_clip / self.hidden.parameters.scale), np.iinfo(INT8).max)
        return compose.clip(stored, -steps, steps) if steps > 0 else stored

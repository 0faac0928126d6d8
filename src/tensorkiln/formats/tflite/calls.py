"""What surrounds every importer: dequantised operands, the fused activation, and quantised results.

Between operators a quantised tensor is a plain integer value. The passes fuse these pairs into integer kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites.activations import relu
from tensorkiln.composites.microscaling import microscaled
from tensorkiln.composites.weights.ggml import decode_rows
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tflite.table import TfliteImporter
from tensorkiln.formats.tflite.tensors import Quantization, Tensor
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT8, INT32, INT64, UINT8, is_float, is_integer

Activation = Literal["NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH"]
ACTIVATIONS: Mapping[str, Callable[[Value], Value]] = {
    "NONE": lambda x: x,
    "RELU": relu,
    "RELU_N1_TO_1": lambda x: builder.clip(x, -1 if x.dtype.kind != "u" else 0, 1),
    "RELU6": lambda x: builder.clip(x, 0, 6),
    "TANH": builder.tanh,
}


def dequantized(x: Value, quantization: Quantization) -> Value:
    return builder.dequantize(x, builder.tensor(quantization.scale), builder.tensor(quantization.zero_point))


def quantized(x: Value, quantization: Quantization) -> Value:
    scale, zero_point = builder.tensor(quantization.scale), builder.tensor(quantization.zero_point)
    return builder.quantize(builder.widened(x), scale, zero_point)


def decoded(x: Value, tensor: Tensor, take: Callable[[Value], Value] = lambda rows: rows) -> Value:
    """What `take` chooses of a tensor. One that is quantised in blocks becomes floats, and must keep its last axis."""
    if tensor.blocks and tensor.is_packed(x.dtype):
        return tensor.blocks.decoded(x, take)
    format = tensor.block_format(x.dtype)
    return decode_rows(take(x), format) if format else take(x)


def as_hybrid_weights(weights: Value, quantization: Quantization) -> tuple[Value, Quantization]:
    """Old files declare as uint8 the symmetric int8 weights of an operator on floats."""
    if weights.dtype != UINT8 or quantization.zero_point.any():
        return weights, quantization
    return builder.bitcast(weights, INT8), Quantization(quantization.scale, np.zeros((), INT8))


def _dequantized_bias(bias: Value, x: Quantization, weights: Quantization) -> Value:
    """A bias is added to the integer sums, whatever scale the file gives it."""
    scale = x.scale * (weights.scale.ravel() if weights.scale.ndim else weights.scale)
    if bias.dtype == INT64 and (bias.constant is None or (bias.constant != bias.constant.astype(INT32)).any()):
        return builder.cast(bias, FLOAT32) * builder.tensor(scale)
    return dequantized(builder.cast(bias, INT32), Quantization(np.asarray(scale), np.zeros((), INT32)))


@dataclass(frozen=True)
class Call:
    """`outputs` are the operator's outputs, then the variable tensors that it updates."""

    importer: TfliteImporter
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    activation: str

    def __call__(self, *operands: Value | None, **options: Any) -> list[Value]:
        operands = tuple(map(self._decoded, range(len(operands)), operands))
        built = self.importer(*(operands if self.importer.raw else self._real(operands)), **options)
        results = [built] if isinstance(built, Value) else list(built)
        results[:1] = map(ACTIVATIONS[self.activation], results[:1])
        return results if self.importer.raw else list(map(self._stored, results, self.outputs))

    def _decoded(self, position: int, x: Value | None) -> Value | None:
        tensor = self.inputs[position] if position < len(self.inputs) and position != self.importer.packed else None
        return decoded(x, tensor) if x and tensor else x

    def _real(self, operands: Sequence[Value | None]) -> list[Value | None]:
        real = [
            dequantized(x, tensor.quantization) if x and tensor and tensor.quantization and tensor.is_quantized else x
            for x, tensor in zip(operands, self.inputs, strict=True)
        ]
        names = self.importer.operand_names[: len(real)]
        known = {name: tensor.quantization for name, tensor in zip(names, self.inputs, strict=False) if tensor}
        for position, (name, stored) in enumerate(zip(names, operands, strict=False)):
            if name.endswith("weights") and stored and (own := known[name]) and not known.get("x", True):
                real[position] = dequantized(*as_hybrid_weights(stored, own))
        if "bias" in known and (bias := real[position := names.index("bias")]) and is_integer(bias.dtype):
            if (x := known.get("x")) and (weights := known.get("weights")):
                real[position] = _dequantized_bias(bias, x, weights)
            elif own := known["bias"]:
                real[position] = dequantized(bias, own)
        return real

    def _stored(self, result: Value, tensor: Tensor) -> Value:
        if tensor.microscaled_axis is not None and is_float(result.dtype):
            return microscaled(result, tensor.microscaled_axis, as_integers=tensor.type_name == "MXINT8")
        if tensor.dtype is None or result.dtype == tensor.dtype:
            return result
        if is_float(result.dtype) and is_float(tensor.dtype):
            return builder.narrowed(result, tensor.dtype)
        inherited = (source.quantization for source in self.inputs if source and source.dtype == tensor.dtype)
        if is_float(result.dtype) and (quantization := tensor.quantization or next(inherited, None)):
            return quantized(result, quantization)
        types = ", ".join(source.type_name for source in self.inputs if source)
        raise UnsupportedError(f"a result of the type {tensor.type_name} from operands of the types {types}")

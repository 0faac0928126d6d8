"""A TFLite or Circle operator, from a source file or a saved model, checked against its importer."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorkiln.formats.importer import checked
from tensorkiln.formats.tflite.blockwise import Blocks
from tensorkiln.formats.tflite.calls import ACTIVATIONS, Call
from tensorkiln.formats.tflite.flatbuffer import flexible_options
from tensorkiln.formats.tflite.roles import role_of
from tensorkiln.formats.tflite.table import TfliteImporter, importers
from tensorkiln.formats.tflite.tensors import Quantization, Tensor
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, is_integer, named_dtype
from tensorkiln.ops.unresolved import Closure, CustomCall, Unresolved

KIND = "tflite"
_ACTIVATION = "fused_activation_function"
_KERNEL_HINTS = ("asymmetric_quantize_inputs", "quantized_bias_type", "pot_scale_int16")
"""Options that choose among ways to approximate the same real result."""
_UNDEFINED = dict.fromkeys(
    ("BCQ_FULLY_CONNECTED", "BCQ_GATHER"),
    "binary-coded weights, whose order of bits ONE does not publish; convert the model without its BCQ option",
)


@dataclass(frozen=True)
class Operation:
    """All that the file says of an operator, whether or not its importer uses it. The tensors hold no handles."""

    name: str
    is_custom: bool
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    intermediates: Sequence[Tensor]
    options: Mapping[str, Any]
    defaulted: tuple[str, ...]
    """The options that have the schema's default."""
    custom_options: bytes
    subgraphs: Mapping[str, Closure] = field(default_factory=dict)
    """Each stands for the option of its name and `_index`."""

    def chosen_options(self, importer: TfliteImporter) -> dict[str, Any]:
        """Those that the importer takes, and those that are gaps."""
        parameters, options, defaulted = importer.signature.parameters, self.options, self.defaulted
        if self.is_custom:
            options = {} if "custom_options" in parameters else flexible_options(self.custom_options)
            defaulted = tuple(name for name, option in options.items() if option is None)
        harmless = {*defaulted, *_KERNEL_HINTS, *importer.ignores}
        return {
            name: option
            for name, option in options.items()
            if (name.removesuffix("_index") in parameters or name not in harmless)
            and name.removesuffix("_index") not in self.subgraphs
        }

    def updated(self, importer: TfliteImporter) -> list[Tensor]:
        named = dict([*enumerate(self.inputs), *zip(importer.operand_names, self.inputs, strict=False)])
        return [tensor for name in importer.updates if (tensor := named.get(name))]

    def unresolved(self, importer: TfliteImporter, variable_count: int, gaps: Sequence[str] = ()) -> Unresolved:
        """The subgraphs' variables follow its operands. Its results are followed by `updated`, then by those."""
        parameters = importer.signature.parameters
        extras: dict[str, Any] = {
            "input_tensors": tuple(self.inputs),
            "output_tensors": tuple(self.outputs),
            "output_count": len(self.outputs),
            "intermediates": tuple(self.intermediates),
            "custom_options": self.custom_options,
        }
        options = self.chosen_options(importer) | {name: extras[name] for name in extras if name in parameters}
        activation = "NONE" if _ACTIVATION in parameters else options.pop(_ACTIVATION, "NONE")
        gaps = [*gaps, *importer.gaps(options)]
        options |= self.subgraphs
        if activation not in ACTIVATIONS:
            gaps.append(f"{_ACTIVATION}={activation!r}")
        given = tuple(tensor is not None for tensor in self.inputs) + (True,) * variable_count
        if not gaps:
            importer.check_call(given, options)
        call = Call(importer, self.inputs, [*self.outputs, *self.updated(importer)], activation)
        role = None if gaps else role_of(self.name, options | {_ACTIVATION: activation}, (*self.inputs, *self.outputs))
        return Unresolved(self.name, call, given, options, tuple(gaps), self._facts(), role, self._custom_call())

    def unknown(self, gaps: Sequence[str] = (), kind: type[Unresolved] = Unresolved) -> Unresolved:
        """For one that has no importer."""
        custom, given = self._custom_call(), tuple(tensor is not None for tensor in self.inputs)
        gaps = (*gaps, custom.gap() if custom else _UNDEFINED.get(self.name, "the operator"))
        return kind(self.name, tuple, given, {}, gaps, self._facts(), custom=custom)

    def _custom_call(self) -> CustomCall | None:
        def port(tensor: Tensor) -> Port:
            return tensor.port() if tensor.is_quantized else Port(tensor.name, tensor.dtype, None)

        if not self.is_custom:
            return None
        options = functools.partial(flexible_options, self.custom_options)
        return CustomCall(
            KIND, self.name, options, [port(x) if x else None for x in self.inputs], list(map(port, self.outputs))
        )

    def _facts(self) -> dict[str, Any]:
        return {
            "kind": KIND,
            "operator": self.name,
            "custom_options": self.custom_options if self.is_custom else None,
            "options": self.options,
            "defaulted": self.defaulted,
            "subgraphs": self.subgraphs,
            "operands": tuple(tensor and describe_tensor(tensor) for tensor in self.inputs),
            "results": tuple(map(describe_tensor, self.outputs)),
            "intermediates": tuple(map(describe_tensor, self.intermediates)),
        }


def restore(facts: Mapping[str, Any], given: tuple[bool, ...], output_count: int) -> Unresolved:
    is_custom = facts["custom_options"] is not None
    operation = Operation(
        checked(facts["operator"], str),
        is_custom,
        [None if tensor is None else restore_tensor(tensor) for tensor in facts["operands"]],
        list(map(restore_tensor, facts["results"])),
        list(map(restore_tensor, facts["intermediates"])),
        checked(facts["options"], dict),
        checked(facts["defaulted"], tuple),
        checked(facts["custom_options"], bytes) if is_custom else b"",
        {name: checked(closure, Closure) for name, closure in facts["subgraphs"].items()},
    )
    if not (importer := importers().get((operation.name, is_custom))):
        return operation.unknown()
    variable_count = len(given) - len(operation.inputs)
    if output_count != len(operation.outputs) + len(operation.updated(importer)) + variable_count:
        raise ValueError(f"{operation.name} has {output_count} outputs for {len(operation.outputs)} results")
    return operation.unresolved(importer, variable_count)


def describe_tensor(tensor: Tensor) -> dict[str, Any]:
    """Without its content."""
    facts: dict[str, Any] = {"name": tensor.name, "type": tensor.type_name, "shape": tensor.shape}
    facts["dtype"] = None if tensor.dtype is None else tensor.dtype.name
    if tensor.signature != tensor.shape:
        facts["signature"] = tensor.signature
    if tensor.quantization:
        facts |= {"scale": tensor.quantization.scale, "zero_point": tensor.quantization.zero_point}
    if tensor.blocks:
        facts["blocks"] = vars(tensor.blocks)
    if tensor.microscaled_axis is not None:
        facts["microscaled_axis"] = tensor.microscaled_axis
    return facts | ({"is_variable": True} if tensor.is_variable else {})


def restore_tensor(facts: Mapping[str, Any]) -> Tensor:
    name, dtype = checked(facts["name"], str), None if facts["dtype"] is None else named_dtype(facts["dtype"])
    shape = tuple(checked(size, int) for size in facts["shape"])
    signature = tuple(checked(size, int) for size in facts.get("signature", shape))
    if min(shape, default=0) < 0 or len(signature) != len(shape):
        raise ValueError(f"the tensor {name!r} has the shape {shape} and the signature {signature}")
    quantization = None
    if "scale" in facts:
        scale, zero_point = checked(facts["scale"], np.ndarray), checked(facts["zero_point"], np.ndarray)
        types_fit = dtype is not None and is_integer(dtype) and (scale.dtype, zero_point.dtype) == (FLOAT32, dtype)
        if not types_fit or not np.isfinite(scale).all() or zero_point.shape not in ((), scale.shape):
            raise ValueError(f"the tensor {name!r} has the scales {scale} and the zero points {zero_point}")
        quantization = Quantization(scale, zero_point)
    is_variable = checked(facts.get("is_variable", False), bool)
    tensor = Tensor(name, checked(facts["type"], str), dtype, shape, signature, quantization, is_variable=is_variable)
    if "microscaled_axis" in facts:
        return replace(tensor, microscaled_axis=checked(facts["microscaled_axis"], int))
    return replace(tensor, blocks=_restore_blocks(facts["blocks"])) if "blocks" in facts else tensor


def _restore_blocks(facts: Mapping[str, Any]) -> Blocks:
    bits, scales = checked(facts["bits"], int), checked(facts["scales"], np.ndarray)
    zero_points = None if facts["zero_points"] is None else checked(facts["zero_points"], np.ndarray)
    if bits not in (2, 4, 8) or not scales.ndim or (zero_points is not None and zero_points.shape != scales.shape):
        raise ValueError(f"codes of {bits} bits have scales of the shape {scales.shape}, or zero points of another")
    return Blocks(bits, checked(facts["is_signed"], bool), scales, zero_points)

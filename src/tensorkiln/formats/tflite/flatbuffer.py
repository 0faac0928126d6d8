"""Unpacks a file with Circle's schema, which covers TFLite's, and checks the offsets and indices in it."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from flatbuffers import flexbuffers, number_types

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite import CIRCLE

Item = TypeVar("Item")

_SCHEMA_VERSION = 3
_OFFSET_BYTES = 4
_SEE_BUILTIN_CODE = 127
_EXTERNAL_BUFFERS_SLOT = 22  # a field of TFLite's model that Circle's schema lacks
_TFLITE_BLOCKWISE, _CIRCLE_MX, _CIRCLE_BLOCKWISE = 2, 2, 3
_BLOCK_SHAPE_SLOT = 10
_TFLITE_TYPES = {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_ENUMERATIONS = {
    "fused_activation_function": "ActivationFunctionType",
    "padding": "Padding",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "combiner": "CombinerType",
    "type": "LSHProjectionType",
    "comparison_direction": "StablehloComparisonDirection",
    "compare_type": "StablehloComparisonType",
    "reduce_function": "ReduceWindowFunction",
    "algorithm": "RngAlgorithm",
    "MirrorPadOptionsT.mode": "MirrorPadMode",
    "RoPEOptionsT.mode": "RoPEMode",
}


class Blockwise(NamedTuple):
    """The first two are indices of tensors. Where there is no `block_shape`, `block_size` is along the last axis."""

    scales: int
    zero_points: int
    block_size: int
    block_shape: tuple[int, ...] = ()


def _schema() -> Any:
    """A saved model is read without it."""
    from circle_schema.v0_10 import circle

    return circle


@functools.cache
def enumeration(name: str) -> dict[int, str]:
    members = vars(getattr(getattr(_schema(), name), name))
    return {code: member for member, code in members.items() if not member.startswith("_")}


@contextmanager
def unpacking(what: str) -> Iterator[None]:
    """The generated readers check nothing themselves, but cannot read outside the bytes."""
    try:
        yield
    except (struct.error, ArithmeticError, LookupError, TypeError, ValueError, AssertionError, RecursionError) as error:
        raise ModelError(f"{what} is damaged or cut short: {error}") from None


def item(items: Sequence[Item] | None, index: int, what: str) -> Item:
    if items is None or not 0 <= index < len(items):
        raise ModelError(f"{what} {index} is named, but there are only {len(items or ())}")
    return items[index]


def numbers(vector: Any) -> tuple[Any, ...]:
    return () if vector is None else tuple(np.asarray(vector).tolist())


def text(string: bytes | None) -> str:
    """A string whose length is wrong takes in its own terminator."""
    if string and b"\0" in string:
        raise ModelError(f"the name {string[:40]!r} runs past its end")
    return (string or b"").decode(errors="replace")


def _check_counts(root: Any, size: int) -> None:
    """Lists may overlap, so that unpacking a small file would take the square of its size."""
    subgraphs, signatures = (
        map(root.Subgraphs, range(root.SubgraphsLength())),
        map(root.SignatureDefs, range(root.SignatureDefsLength())),
    )
    entries = sum(each.TensorsLength() + each.OperatorsLength() for each in subgraphs)
    entries += sum(each.InputsLength() + each.OutputsLength() for each in signatures)
    if entries * _OFFSET_BYTES > size:
        raise ValueError(f"{size} bytes cannot hold {entries} tensors and operators")


class File:
    """`model` is the schema's object tree, whose vectors are views of `data`."""

    def __init__(self, data: memoryview, name: str, namespace: str = "") -> None:
        self.data, self.is_circle = data, data[4:8] == CIRCLE
        self.namespace = namespace
        """Starts the name of each variable, to keep it apart from those of other files in one program."""
        with unpacking(name):
            root = _schema().Model.Model.GetRootAs(data)
            _check_counts(root, len(data))
            self.model: Any = _schema().Model.ModelT.InitFromObj(root)
            self._read_blockwise(root)
            slot = root._tab.Offset(_EXTERNAL_BUFFERS_SLOT)
            if not self.is_circle and slot and root._tab.VectorLen(slot):
                raise UnsupportedError(f"{name} keeps its weights in external buffers")
        if not self.model.subgraphs:
            raise ModelError(f"{name} is damaged: it has no subgraph")
        if not self.is_circle and self.model.version != _SCHEMA_VERSION:
            raise ModelError(f"{name} is damaged: its schema's version is {self.model.version}, not {_SCHEMA_VERSION}")

    def _read_blockwise(self, root: Any) -> None:
        """Makes such details a `Blockwise`. TFLite's have another tag than Circle's, and one more field."""
        tag = _CIRCLE_BLOCKWISE if self.is_circle else _TFLITE_BLOCKWISE
        for number, subgraph in enumerate(self.model.subgraphs or ()):
            for index, tensor in enumerate(subgraph.tensors or ()):
                if tensor.quantization and tensor.quantization.details and tensor.quantization.detailsType == tag:
                    table = root.Subgraphs(number).Tensors(index).Quantization().Details()
                    (fields := _schema().BlockwiseQuantization.BlockwiseQuantization()).Init(table.Bytes, table.Pos)
                    slot = not self.is_circle and table.Offset(_BLOCK_SHAPE_SLOT)
                    shape = numbers(table.GetVectorAsNumpy(number_types.Int32Flags, slot)) if slot else ()
                    tensor.quantization.details = Blockwise(
                        fields.Scales(), fields.ZeroPoints(), fields.BlockSize(), shape
                    )

    def microscaled_axis(self, quantization: Any) -> int:
        is_given = quantization and quantization.details and quantization.detailsType == _CIRCLE_MX
        return int(quantization.details.axis) if is_given else -1

    def _bytes(self, inline: Any, offset: int, size: int) -> memoryview:
        """What does not fit a flatbuffer's 2 GB lies behind it. The offsets 0 and 1 mean that nothing does."""
        if offset <= 1:
            return memoryview(b"" if inline is None else inline)
        if offset + size > len(self.data):
            raise ModelError(f"a buffer of {size} bytes at {offset} ends outside the file's {len(self.data)} bytes")
        return self.data[offset : offset + size]

    def buffer(self, index: int) -> memoryview:
        if index == 0 and not self.model.buffers:
            return memoryview(b"")
        buffer = item(self.model.buffers, index, "buffer")
        return self._bytes(buffer.data, buffer.offset, buffer.size)

    def type_name(self, code: int) -> str:
        if not self.is_circle and code in _TFLITE_TYPES:
            return _TFLITE_TYPES[code]
        known = enumeration("TensorType") if self.is_circle or code >= 0 else {}
        return known.get(code, f"number {code}")

    def operator_name(self, operator: Any) -> tuple[str, bool]:
        """The name, and whether it is a custom operator's. Circle's own codes are negative."""
        entry = item(self.model.operatorCodes, operator.opcodeIndex, "operator code")
        byte, word = entry.deprecatedBuiltinCode, entry.builtinCode
        code = word if byte in (0, _SEE_BUILTIN_CODE) else byte
        name = enumeration("BuiltinOperator").get(code, f"builtin operator {code}")
        return (text(entry.customCode), True) if name == "CUSTOM" else (name, False)

    def options(self, operator: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """A builtin operator's options as plain values, and the schema's defaults for them."""
        table = operator.builtinOptions or operator.builtinOptions2
        return (self._plain(table), self._plain(type(table)())) if table else ({}, {})

    def _plain(self, table: Any) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for field, option in vars(table).items():
            name = re.sub(r"(?=[A-Z])", "_", field).lower()
            members = _ENUMERATIONS.get(f"{type(table).__name__}.{name}", _ENUMERATIONS.get(name))
            if isinstance(option, bytes):
                option = text(option)
            elif isinstance(option, np.ndarray):
                option = numbers(option)
            elif members and option is not None:
                option = enumeration(members).get(option, f"number {option}")
            elif name.endswith(("_type", "_dtype")):
                option = self.type_name(option)
            if name == "branch_subgraph_indices":
                options |= {f"branch{number}_subgraph_index": index for number, index in enumerate(option or ())}
            elif option is not None:
                options[name] = option
        return options

    def custom_options(self, operator: Any) -> bytes:
        offset, size = operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize
        return bytes(self._bytes(operator.customOptions, offset, size))


def flexible_options(encoded: bytes) -> dict[str, Any]:
    """The options of most custom operators are a FlexBuffers map."""
    with unpacking("the map of its options"):
        if not encoded:
            return {}
        options, budget = flexbuffers.GetRoot(encoded), iter(range(len(encoded)))
        return dict(_flexible(options, budget))


def _flexible(reference: Any, budget: Iterator[int]) -> Any:
    """Each item takes a byte or more, unless lists share their items, which can make exponentially many."""
    if next(budget, None) is None:
        raise ValueError("it has more items than bytes")
    if reference.IsMap:
        table = reference.AsMap
        return {key.AsKey: _flexible(item, budget) for key, item in zip(table.Keys, table.Values, strict=True)}
    if reference.IsVector or reference.IsTypedVector:
        return tuple(
            _flexible(item, budget) for item in (reference.AsVector if reference.IsVector else reference.AsTypedVector)
        )
    plain = reference.Value
    return tuple(plain) if isinstance(plain, list) else plain

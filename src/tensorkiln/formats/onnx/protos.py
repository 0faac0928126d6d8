"""Tensors and types of an ONNX file as NumPy arrays and ports."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.onnx.dtypes import dtype_of
from tensorkiln.formats.source import Source
from tensorkiln.ir.narrow_types import BFLOAT16
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import BOOL, STRING, Array
from tensorkiln.system import limits

_FIRST_ATTRIBUTE_TYPES = {"f": "FLOAT", "i": "INT", "s": "STRING", "t": "TENSOR", "g": "GRAPH"} | {
    field: field.upper() for field in ("floats", "ints", "strings", "tensors", "graphs")
}


def text(name: str | bytes) -> str:
    """Protobuf hands over a string field that is not UTF-8 as bytes."""
    if isinstance(name, bytes):
        raise ModelError(f"the model is damaged: the name {name!r} is not UTF-8")
    return name


def typed(attribute: onnx.AttributeProto) -> onnx.AttributeProto:
    """In files of IR version 1, only the field that is set tells an attribute's type."""
    for field, _ in () if attribute.type else attribute.ListFields():
        if field.name in _FIRST_ATTRIBUTE_TYPES:
            attribute.type = getattr(onnx.AttributeProto, _FIRST_ATTRIBUTE_TYPES[field.name])
    return attribute


def read_tensor(tensor: onnx.TensorProto, source: Source, raw: memoryview | None = None) -> Array:
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    try:
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raw = _external_data(tensor, source)
        if raw is not None and dtype != STRING and (dtype.isbuiltin == 1 or dtype == BFLOAT16):
            array = np.frombuffer(raw, dtype, math.prod(shape) if tensor.external_data else -1).reshape(shape)
            return array.view(np.uint8) != 0 if dtype == BOOL else array
        if raw is not None:
            tensor = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(raw))
        return np.asarray(onnx.numpy_helper.to_array(tensor), dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(f"the data of tensor {tensor.name!r} is damaged: {error}") from None


def _external_data(tensor: onnx.TensorProto, source: Source) -> memoryview:
    entries = {entry.key: text(entry.value) for entry in tensor.external_data}
    data = source.beside(entries.get("location", ""))
    offset = int(entries.get("offset", 0))
    length = int(entries.get("length", len(data) - offset))
    if offset < 0 or length < 0 or offset + length > len(data):
        raise ValueError(f"{entries['location']} has {len(data)} bytes, not {offset + length}")
    return data[offset : offset + length]


def read_sparse_tensor(tensor: onnx.SparseTensorProto, source: Source) -> Array:
    values, indices = read_tensor(tensor.values, source), read_tensor(tensor.indices, source)
    limits.FOLDING_BYTES.check(f"the sparse tensor {tensor.values.name!r}", math.prod(tensor.dims) * values.itemsize)
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        (dense.reshape(-1) if indices.ndim == 1 else dense)[indices if indices.ndim == 1 else tuple(indices.T)] = values
    except (ValueError, IndexError) as error:
        raise ModelError(f"the sparse tensor {tensor.values.name!r} is damaged: {error}") from None
    return dense


def read_port(name: str, type: onnx.TypeProto) -> Port:
    name, wrappers = text(name), []
    while (field := type.WhichOneof("value")) in ("optional_type", "sequence_type"):
        wrappers.append(field.removesuffix("_type"))
        type = getattr(type, field).elem_type
    kind: Any = " ".join(wrappers) or "tensor"
    if field == "map_type" and kind in ("tensor", "sequence"):
        values = read_port(name, type.map_type.value_type)
        if values.kind != "tensor":
            raise UnsupportedError(f"{name!r} is a map whose values are of the kind {values.kind}")
        return Port(name, values.dtype, (), "sequence map" if wrappers else "map", dtype_of(type.map_type.key_type))
    if field != "tensor_type" or not type.tensor_type.elem_type:
        return Port(name, None, None, kind)
    if kind not in ("tensor", "sequence", "optional", "optional sequence"):
        raise UnsupportedError(f"{name!r} is a nested {kind}")
    shape = None
    if type.tensor_type.HasField("shape"):
        shape = tuple(_dimension(dim, f"{name}_{axis}") for axis, dim in enumerate(type.tensor_type.shape.dim))
    return Port(name, dtype_of(type.tensor_type.elem_type), shape, kind)


def _dimension(dim: onnx.TensorShapeProto.Dimension, own_name: str) -> int | str:
    """Exporters write an unknown size as -1, "?" or nothing, and do not mean that two of them are equal."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return own_name if dim.dim_param in ("", "?", "-1", "None") else str(dim.dim_param)

"""What a file declares about its tensors, and the contents of its constants."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.flatbuffer import File, numbers, text
from tensorkiln.formats.tflite.ggml import GGML_TYPES, block_rows
from tensorkiln.formats.tflite.sparse import densified
from tensorkiln.ir import types
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, HIGHEST_RANK, INT8, INT64, STRING, UINT8, Array, DType
from tensorkiln.system.limits import LimitError

_NUMPY_TYPES = "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 FLOAT32 FLOAT64 COMPLEX64 COMPLEX128"
DTYPES: dict[str, DType] = {
    **{name: np.dtype(name.lower()) for name in _NUMPY_TYPES.split()},
    **{
        name: np.dtype(getattr(ml_dtypes, name.lower()))
        for name in ("BFLOAT16", "INT2", "INT4", "UINT4", "FLOAT8_E4M3FN", "FLOAT8_E5M2")
    },
    "STRING": STRING,
}
_PACKED_BITS = {"INT2": 2, "INT4": 4, "UINT4": 4}


@dataclass(frozen=True, eq=False)
class Quantization:
    """The arrays are scalars, or broadcast against the tensor. `zero_point` has the tensor's type."""

    scale: Array
    zero_point: Array


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` holds 1 for an open size, which is -1 in `signature`. Constants of under 8 bits are held as bytes."""

    name: str
    type_name: str
    dtype: DType | None
    shape: tuple[int, ...]
    signature: tuple[int, ...]
    quantization: Quantization | None = None
    constant: Array | None = None
    is_variable: bool = False
    gap: str = ""
    """What is unsupported about it."""

    @property
    def is_handle(self) -> bool:
        return self.type_name == "RESOURCE"

    @property
    def is_quantized(self) -> bool:
        """Indices and shapes often carry leftover parameters, so those of wide integers count only in a bias."""
        return self.quantization is not None and self.quantization.zero_point.itemsize <= 2

    def block_format(self, stored: DType) -> str | None:
        """The GGML format of its value, if that is bytes. A saved model may hold it decoded."""
        return GGML_TYPES.get(self.type_name) if stored == UINT8 else None

    def port(self) -> Port:
        shape = tuple(f"{self.name}_{axis}" if size < 0 else size for axis, size in enumerate(self.signature))
        if self.quantization is None:
            return Port(self.name, self.dtype, shape)
        scale, zero_point = (
            array.item() if array.ndim == 0 else numbers(array.ravel())
            for array in np.broadcast_arrays(self.quantization.scale, self.quantization.zero_point)
        )
        return Port(self.name, self.dtype, shape, scale=scale, zero_point=zero_point)


def read_tensors(file: File, subgraph: Any) -> list[Tensor]:
    """Each gets a name of its own: files repeat names, and leave them out."""
    tensors, taken = [], set()
    ports = {*numbers(subgraph.inputs), *numbers(subgraph.outputs)}
    for index, stored in sorted(enumerate(subgraph.tensors or ()), key=lambda pair: pair[0] not in ports):
        name = text(stored.name) or f"tensor_{index}"
        while name in taken:
            name += f"_{index}"
        taken.add(name)
        try:
            tensors.append((index, _read_tensor(file, stored, name)))
        except ModelError as error:
            raise ModelError(f"the tensor {name!r} is damaged: {error}") from None
    return [tensor for _, tensor in sorted(tensors)]


def _read_tensor(file: File, stored: Any, name: str) -> Tensor:
    shape, signature, type_name = numbers(stored.shape), numbers(stored.shapeSignature), file.type_name(stored.type)
    if len(signature) != len(shape):
        signature = shape
    if min(shape, default=0) < -1 or len(shape) > HIGHEST_RANK:
        raise ModelError(f"its shape is {shape[: HIGHEST_RANK + 1]}")
    signature = tuple(-1 if declared < 0 else size for size, declared in zip(shape, signature, strict=True))
    shape = tuple(map(abs, shape))
    tensor = Tensor(name, type_name, DTYPES.get(type_name), shape, signature, is_variable=stored.isVariable)
    data = file.buffer(stored.buffer)
    if tensor.is_handle:
        return tensor
    try:
        if file.is_circle and stored.compressionType:
            raise UnsupportedError("compressed weights")
        if type_name in GGML_TYPES and len(data) and not tensor.is_variable:
            return replace(tensor, constant=block_rows(data, type_name, shape), dtype=FLOAT32)
        if tensor.dtype is None:
            raise UnsupportedError(f"tensors of the type {type_name}")
        if len(data):
            constant = _read_constant(data, tensor, stored.sparsity)
            tensor = replace(tensor, constant=constant, dtype=constant.dtype)
        return replace(tensor, quantization=_read_quantization(stored.quantization, tensor))
    except LimitError:
        raise
    except UnsupportedError as error:
        return replace(tensor, gap=f"{error} ({name!r})")


def _read_constant(data: memoryview, tensor: Tensor, sparsity: Any) -> Array:
    assert tensor.dtype is not None
    count, bits = math.prod(tensor.shape), _PACKED_BITS.get(tensor.type_name, 8 * tensor.dtype.itemsize)
    if tensor.dtype == STRING:
        return _strings(data, count).reshape(tensor.shape)
    if sparsity:
        count = len(data) * 8 // bits
    if len(data) != (expected := -(-count * bits // 8)):
        raise ModelError(f"its buffer has {len(data)} bytes, where {tensor.type_name} {tensor.shape} takes {expected}")
    if bits < 8:
        elements = _unpacked(np.frombuffer(data, UINT8), bits, signed=types.kind_of(tensor.dtype) == "signed")[:count]
    elif types.kind_of(tensor.dtype) == "bool":
        elements = np.frombuffer(data, UINT8) != 0
    else:
        elements = np.require(np.frombuffer(data, tensor.dtype), requirements="A")
    return densified(elements, tensor.shape, sparsity) if sparsity else elements.reshape(tensor.shape)


def _unpacked(packed: Array, bits: int, *, signed: bool) -> Array:
    """The first element of a byte is in its lowest bits."""
    topmost = packed[:, None] << np.arange(8 - bits, -1, -bits, dtype=UINT8)
    return np.ravel(topmost.view(INT8 if signed else UINT8) >> (8 - bits))


def _strings(data: memoryview, count: int) -> Array:
    """The count, then where each string starts and where the last one ends, then their bytes."""
    header = np.frombuffer(data[: len(data) // 4 * 4], "<i4")[: count + 2].tolist()
    ends = header[1:]
    if len(header) != count + 2 or header[0] != count or ends != sorted(ends) or ends[0] < 0 or ends[-1] > len(data):
        raise ModelError(f"its buffer does not hold {count} strings")
    return np.array([bytes(data[a:b]).decode(errors="surrogateescape") for a, b in itertools.pairwise(ends)], STRING)


def _read_quantization(stored: Any, tensor: Tensor) -> Quantization | None:
    if stored is None or tensor.dtype is None:
        return None
    if stored.detailsType:
        raise UnsupportedError("custom, blockwise or multi-axis quantisation")
    scale, zero_point = np.array(numbers(stored.scale), FLOAT32), np.array(numbers(stored.zeroPoint) or [0], INT64)
    if not types.is_integer(tensor.dtype) or not scale.size or (scale.size == 1 and scale[0] == 0):
        return None
    lowest, highest = types.value_range(tensor.dtype)
    if zero_point.size not in (1, scale.size) or zero_point.min() < lowest or zero_point.max() > highest:
        raise ModelError(f"its zero points {zero_point} do not fit {scale.size} scales and the type {tensor.dtype}")
    if not np.isfinite(scale).all():
        raise ModelError(f"its scales are {scale}")
    shape: tuple[int, ...] = ()
    if scale.size > 1:
        axis = stored.quantizedDimension if len(tensor.shape) > 1 else 0  # a bias may name its weights' axis
        if not 0 <= axis < len(tensor.shape) or tensor.shape[axis] != scale.size:
            raise ModelError(f"it has {scale.size} scales for axis {axis} of the shape {tensor.shape}")
        shape = (scale.size,) + (1,) * (len(tensor.shape) - axis - 1)
    zero_point = zero_point[:1].reshape(()) if (zero_point == zero_point[0]).all() else zero_point.reshape(shape)
    return Quantization(scale.reshape(shape), zero_point.astype(tensor.dtype))

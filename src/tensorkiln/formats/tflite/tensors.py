"""What a file declares about its tensors, and the contents of its constants."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.blockwise import Blocks, block_counts, dequantized
from tensorkiln.formats.tflite.flatbuffer import Blockwise, File, item, numbers, text
from tensorkiln.formats.tflite.ggml import GGML_TYPES, block_rows
from tensorkiln.formats.tflite.sparse import densified
from tensorkiln.ir import types
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, HIGHEST_RANK, INT8, INT64, STRING, UINT8, Array, DType
from tensorkiln.ops.ggml import LAYOUTS
from tensorkiln.system.limits import FOLDING_BYTES, LimitError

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
MICROSCALED_TYPES = ("MXFP4", "MXINT8")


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
    blocks: Blocks | None = None
    microscaled_axis: int | None = None
    """Of the blocks of one of Circle's MX types, whose numbers are held as float32."""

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

    def is_packed(self, stored: DType) -> bool:
        """Whether its value is rows of bytes that stand for floats."""
        return stored == UINT8 and bool(self.blocks or self.block_format(stored))

    def unpacked(self, rows: Array) -> Array:
        if not (blocks := self.blocks):
            return LAYOUTS[GGML_TYPES[self.type_name]].decode(rows)
        codes = _unpacked(rows.ravel(), blocks.bits, signed=blocks.is_signed).reshape(self.shape)
        block_shape = tuple(size // count for size, count in zip(self.shape, blocks.scales.shape, strict=True))
        return dequantized(codes, block_shape, blocks.scales, blocks.zero_points)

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
            tensors.append((index, _read_tensor(file, subgraph, stored, name)))
        except ModelError as error:
            raise ModelError(f"the tensor {name!r} is damaged: {error}") from None
    return [tensor for _, tensor in sorted(tensors)]


def _declared(file: File, stored: Any, name: str) -> Tensor:
    shape, signature, type_name = numbers(stored.shape), numbers(stored.shapeSignature), file.type_name(stored.type)
    if len(signature) != len(shape):
        signature = shape
    if min(shape, default=0) < -1 or len(shape) > HIGHEST_RANK:
        raise ModelError(f"its shape is {shape[: HIGHEST_RANK + 1]}")
    signature = tuple(-1 if declared < 0 else size for size, declared in zip(shape, signature, strict=True))
    shape = tuple(map(abs, shape))
    return Tensor(name, type_name, DTYPES.get(type_name), shape, signature, is_variable=stored.isVariable)


def _read_tensor(file: File, subgraph: Any, stored: Any, name: str) -> Tensor:
    tensor, data = _declared(file, stored, name), file.buffer(stored.buffer)
    type_name, details = tensor.type_name, stored.quantization and stored.quantization.details
    if tensor.is_handle:
        return tensor
    try:
        if file.is_circle and stored.compressionType:
            raise UnsupportedError("compressed weights")
        if type_name in GGML_TYPES and len(data) and not tensor.is_variable:
            return replace(tensor, constant=block_rows(data, type_name, tensor.shape), dtype=FLOAT32)
        if type_name in MICROSCALED_TYPES:
            if len(data) or tensor.is_variable:
                raise UnsupportedError(
                    f"stored tensors of the type {type_name}, for whose scales Circle defines no place"
                )
            return replace(tensor, dtype=FLOAT32, microscaled_axis=file.microscaled_axis(stored.quantization))
        if tensor.dtype is None:
            raise UnsupportedError(f"tensors of the type {type_name}")
        if isinstance(details, Blockwise) and len(data) and not (tensor.is_variable or stored.sparsity):
            return _read_blockwise(file, subgraph, tensor, data, details)
        if len(data):
            constant = _read_constant(data, tensor, stored.sparsity)
            tensor = replace(tensor, constant=constant, dtype=constant.dtype)
        return replace(tensor, quantization=_read_quantization(stored.quantization, tensor))
    except LimitError:
        raise
    except UnsupportedError as error:
        return replace(tensor, gap=f"{error} ({name!r})")


def _read_blockwise(file: File, subgraph: Any, tensor: Tensor, data: memoryview, details: Blockwise) -> Tensor:
    """It stays packed where whole blocks of whole bytes lie along its last axis."""

    def parameters(index: int) -> Array | None:
        stored = item(subgraph.tensors, index, "tensor")
        declared, content = _declared(file, stored, ""), file.buffer(stored.buffer)
        is_numbers = declared.dtype is not None and (types.is_float(declared.dtype) or types.is_integer(declared.dtype))
        return _read_constant(content, declared, stored.sparsity) if len(content) and is_numbers else None

    assert tensor.dtype is not None
    shape, scales = tensor.shape, parameters(details.scales)
    if scales is None or not types.is_float(scales.dtype) or not types.is_integer(tensor.dtype):
        raise UnsupportedError("blocks that are not integers with constant scales of a float type")
    block_shape = details.block_shape or (*(1,) * (len(shape) - 1), details.block_size)
    counts = block_counts(shape, block_shape, scales)
    if scales.ndim == len(shape) and scales.shape != counts and not details.block_shape:
        raise UnsupportedError(f"scales of the shape {scales.shape} for {counts} blocks along the last axis")
    zero_points = parameters(details.zero_points) if details.zero_points >= 0 else None
    is_given = zero_points is not None and zero_points.size in (1, scales.size)
    if details.zero_points == 0 and not (is_given and zero_points is not None and types.is_integer(zero_points.dtype)):
        zero_points = None  # the first quantisers left the field unset
    elif details.zero_points > 0 and not is_given:
        raise ModelError(f"its zero points are not {scales.size} constants")
    if zero_points is not None:
        zero_points = np.resize(zero_points, counts) if zero_points.any() else None
    scales, bits = scales.reshape(counts), _PACKED_BITS.get(tensor.type_name, 8 * tensor.dtype.itemsize)
    is_regular = math.prod(block_shape[:-1]) == 1 and not (shape[-1] % block_shape[-1] or block_shape[-1] * bits % 8)
    if is_regular and bits <= 8 and len(data) * 8 == math.prod(shape) * bits:
        blocks = Blocks(bits, types.kind_of(tensor.dtype) == "signed", scales, zero_points)
        return replace(
            tensor, constant=np.frombuffer(data, UINT8).reshape(*shape[:-1], -1), dtype=FLOAT32, blocks=blocks
        )
    codes = _read_constant(data, tensor, None)
    FOLDING_BYTES.check(f"the tensor {tensor.name!r}", codes.size * FLOAT32.itemsize)
    return replace(tensor, constant=dequantized(codes, block_shape, scales, zero_points), dtype=FLOAT32)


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
        raise UnsupportedError("custom or multi-axis quantisation, or blocks that are not a dense constant")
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

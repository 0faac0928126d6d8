"""Element types, and the types of values."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from tensorkiln.ir.symbols import Shape, Size, product

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Kind = Literal["bool", "signed", "unsigned", "float", "complex", "string"]

BOOL, STRING = np.dtype(bool), np.dtype(object)
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))

HIGHEST_RANK = 32
"""NumPy broadcasts no more axes."""

_KINDS: dict[str, Kind] = {"b": "bool", "i": "signed", "u": "unsigned", "c": "complex", "O": "string"}


@functools.cache
def kind_of(dtype: DType) -> Kind:
    """NumPy's own `kind` says "void" for most types of `ml_dtypes`, which take a byte an element or more."""
    if dtype.kind in _KINDS:
        return _KINDS[dtype.kind]
    return "signed" if dtype.name.startswith("int") else "unsigned" if dtype.name.startswith("uint") else "float"


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def named_dtype(name: str) -> DType:
    """The inverse of `dtype.name`."""
    if not re.fullmatch(r"bool|object|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)", name):
        if not re.fullmatch(r"bfloat16|u?int[24]|float[468]_[a-z0-9]+", name):
            raise ValueError(f"{name!r} is no element type")
        import ml_dtypes  # slow to import

        extension: DType = np.dtype(getattr(ml_dtypes, name))
        return extension
    return np.dtype(name)


def is_float(dtype: DType) -> bool:
    return kind_of(dtype) == "float"


def is_integer(dtype: DType) -> bool:
    return kind_of(dtype) in ("signed", "unsigned")


def is_narrow_float(dtype: DType) -> bool:
    """Whether the type is stored in fewer than 32 bits and computed in float32."""
    return dtype.itemsize < 4 and is_float(dtype)


def value_range(dtype: DType) -> tuple[Any, Any]:
    """The identities of maximum and of minimum."""
    if dtype == BOOL:
        return False, True
    if is_float(dtype):
        return -np.inf, np.inf
    import ml_dtypes  # slow to import

    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    def with_shape(self, shape: Shape) -> TensorType:
        return TensorType(self.dtype, shape)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class SequenceType:
    """A list of tensors, whose shapes may differ. `rank` is set where they are known to share one."""

    dtype: DType
    rank: int | None = None

    def __str__(self) -> str:
        return f"sequence<{self.dtype.name}>"


@dataclass(frozen=True)
class OptionalType:
    """None, or a value: a tensor of any shape, or a sequence."""

    dtype: DType
    rank: int | None = None
    holds_sequence: bool = False

    def __str__(self) -> str:
        return f"optional<{SequenceType(self.dtype) if self.holds_sequence else self.dtype.name}>"


@dataclass(frozen=True)
class MapType:
    """A dict whose keys and values are Python's numbers or strings, or a list of such dicts."""

    key_dtype: DType
    dtype: DType
    is_listed: bool = False

    def __str__(self) -> str:
        text = f"map<{dtype_name(self.key_dtype)}, {dtype_name(self.dtype)}>"
        return f"sequence<{text}>" if self.is_listed else text


@dataclass(frozen=True)
class UnknownType:
    """The type of what an unresolved operator gives."""

    def __str__(self) -> str:
        return "unknown"


Type: TypeAlias = TensorType | SequenceType | OptionalType | MapType | UnknownType

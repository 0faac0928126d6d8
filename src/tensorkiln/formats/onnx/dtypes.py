"""ONNX's numbers for element types."""

import ml_dtypes
import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.types import DType

_NUMPY_NAMES = (
    "float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 complex64 complex128"
)
_EXTENSION_NAMES = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu "
    "uint2 int2 float6_e2m3fn float6_e3m2fn"
)
_TYPES = [*_NUMPY_NAMES.split(), *(getattr(ml_dtypes, name) for name in _EXTENSION_NAMES.split())]
DTYPES: dict[int, DType] = {code: np.dtype(type) for code, type in enumerate(_TYPES, start=1)}


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise UnsupportedError(f"the element type numbered {code}")
    return DTYPES[code]

"""TensorFlow's element types. An attribute holds one by its name."""

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.types import STRING, DType, named_dtype

_NAMES = """
    invalid float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 bfloat16 qint16
    quint16 uint16 complex128 float16 resource variant uint32 uint64
"""
_BY_CODE = dict(enumerate(_NAMES.split()))
_REFERENCES = 100  # added to a type's code for a reference to such a variable


def type_name(code: int) -> str:
    return _BY_CODE.get(code - _REFERENCES if code > _REFERENCES else code, f"number {code}")


def dtype_of(name: str) -> DType:
    try:
        return STRING if name == "string" else named_dtype(name)
    except ValueError:
        raise UnsupportedError(f"tensors of the type {name}") from None

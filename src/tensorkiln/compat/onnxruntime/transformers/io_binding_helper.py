"""Translates the type that a session gives for an input or an output."""

from typing import Any

from tensorkiln.compat._errors import InvalidArgument
from tensorkiln.compat.onnxruntime._declarations import ELEMENT_CODES, element_name
from tensorkiln.ir.types import DType

_DTYPES = {f"tensor({element_name(dtype)})": dtype for dtype in ELEMENT_CODES if not dtype.hasobject}


def _dtype(ort_type: str) -> DType:
    if ort_type not in _DTYPES:
        raise InvalidArgument(f"{ort_type} is not a tensor of numbers")
    return _DTYPES[ort_type]


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _dtype(ort_type).type

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return ELEMENT_CODES[_dtype(ort_type)]

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        if not hasattr(torch, name := _dtype(ort_type).name):
            raise InvalidArgument(f"PyTorch has no type for {ort_type}")
        return getattr(torch, name)

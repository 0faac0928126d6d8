"""Arrays that view the tensors of other libraries, through DLPack."""

import ctypes
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.types import Array, named_dtype

_HOST_DEVICES = (1, 3, 11)  # the CPU's memory, and that which CUDA and ROCm have pinned
_DEVICE_NAMES = {2: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 13: "CUDA", 14: "oneAPI", 15: "WebGPU"}
_UNSIGNED_CODE = 1
_NARROW_FLOATS = {
    4: "bfloat16",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Where `dtype.code` lies in a DLManagedTensor and in a DLManagedTensorVersioned."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def has_dlpack(given: Any) -> bool:
    return hasattr(given, "__dlpack__") or _is_capsule(given)


def _is_capsule(given: Any) -> bool:
    return type(given).__name__ == "PyCapsule"


def from_dlpack(tensor: Any, what: str) -> Array:
    """Raises `InputError` for a tensor on another device, and otherwise passes on the errors of its library."""
    # PyTorch exports no tensor that has a gradient or a lazy conjugation, and exports a lazy negation unnegated.
    for method in ("detach", "resolve_conj", "resolve_neg") if hasattr(tensor, "resolve_neg") else ():
        tensor = getattr(tensor, method)()
    try:
        device, number = tensor.__dlpack_device__() if hasattr(tensor, "__dlpack_device__") else (_HOST_DEVICES[0], 0)
        if device not in _HOST_DEVICES:
            place = f"{_DEVICE_NAMES.get(device, f'DLPack type {int(device)}')} device {number}"
            raise InputError(f"{what} is on {place}, where the CPU's memory is expected: copy it to the CPU")
        export = _Export(tensor)
        array = np.from_dlpack(export)
    except (TypeError, ValueError, RuntimeError, BufferError):
        if not hasattr(tensor, "__array__"):
            raise
        return np.asarray(tensor)  # DLPack has no strings, and no packed booleans
    return array.view(named_dtype(export.narrow_type)) if export.narrow_type else array


class _Export:
    """Hands NumPy the floats that it lacks as unsigned integers. A capsule's consumer owns what it describes."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.narrow_type: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor if _is_capsule(self._tensor) else self._tensor.__dlpack__(**options)
        if (name := _capsule_name(capsule)) in _TYPE_CODE_OFFSETS:
            code = ctypes.c_uint8.from_address(_capsule_address(capsule, name) + _TYPE_CODE_OFFSETS[name])
            if code.value in _NARROW_FLOATS:
                self.narrow_type, code.value = _NARROW_FLOATS[code.value], _UNSIGNED_CODE
        return capsule

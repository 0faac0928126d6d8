"""Compiles CUDA text, which takes no GPU and no driver."""

from __future__ import annotations

from typing import Any

from cuda.bindings import nvrtc

from tensorkiln.backends.gpu.device import NoDeviceError
from tensorkiln.errors import Error


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise Error(f"NVRTC failed: {returned[0].name}")
    return returned[-1]


def architectures() -> list[int]:
    """Those that it compiles for, as ten times their compute capability."""
    try:
        return list(_checked(nvrtc.nvrtcGetSupportedArchs()))
    except RuntimeError:
        raise NoDeviceError("no NVRTC: pip install 'tensorkiln[gpu]'") from None


def compile_cuda(source: str, architecture: int) -> bytes:
    """Machine code; or, for a GPU that this NVRTC does not know, PTX for its driver to compile."""
    known = max(each for each in architectures() if each <= architecture)
    options = [f"--gpu-architecture={'sm' if known == architecture else 'compute'}_{known}", "--fmad=false", "-w"]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"model.cu", 0, [], []))

    def product(kind: str) -> bytes:
        content = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, content))
        return bytes(content)

    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Error(f"NVRTC failed: {product('ProgramLog').decode(errors='replace')}")
        return product("CUBIN" if known == architecture else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)

"""NVIDIA's devices, through their driver."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from cuda.bindings import driver

from tensorkiln.backends.gpu import dialects, nvrtc
from tensorkiln.backends.gpu.device import Call, Device, Memory, NoDeviceError
from tensorkiln.backends.gpu.kernel import THREADS
from tensorkiln.backends.gpu.traits import Traits
from tensorkiln.errors import Error
from tensorkiln.ir.types import UINT64, Array

Owner = TypeVar("Owner")
_SUCCESS = driver.CUresult.CUDA_SUCCESS


class _DriverError(Error):
    def __init__(self, status: Any, wanted: str) -> None:
        super().__init__(f"the CUDA driver failed: {status.name}")
        self.status, self.wanted = status, wanted


def _checked(returned: tuple[Any, ...], wanted: str = "the driver's own needs") -> Any:
    """Any call may run out of memory, as the driver loads kernels and sizes their stacks when they are first used."""
    if returned[0] != _SUCCESS:
        raise _DriverError(returned[0], wanted)
    return returned[-1]


@contextmanager
def _parameters(call: Call) -> Iterator[int]:
    """The address of an array of their addresses. Every parameter is 8 bytes wide."""
    words = np.array([item.handle if isinstance(item, Memory) else item % 2**64 for item in call.arguments], UINT64)
    addresses = words.ctypes.data + 8 * np.arange(len(words), dtype=UINT64)
    yield addresses.ctypes.data


def find_devices() -> list[Device]:
    try:
        [status] = driver.cuInit(0)
    except RuntimeError:
        raise NoDeviceError("no driver: install NVIDIA's, if you have one of their GPUs") from None
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise NoDeviceError("the driver finds no device: check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    if status != _SUCCESS:
        raise NoDeviceError(f"the driver cannot start ({status.name}): check `nvidia-smi`, or install it again")
    if (offered := _checked(driver.cuDriverGetVersion()) // 1000) < (needed := driver.CUDA_VERSION // 1000):
        packages = f"'cuda-bindings=={offered}.*' nvidia-cuda-nvrtc-cu{offered}"
        raise NoDeviceError(
            f"the driver is for CUDA {offered}: install one for CUDA {needed}, or pip install {packages}"
        )
    oldest, devices = min(nvrtc.architectures()), list(map(CudaDevice, range(_checked(driver.cuDeviceGetCount()))))
    if not (usable := [device for device in devices if device.architecture >= oldest]):
        raise NoDeviceError(f"no device has a compute capability of {oldest / 10} or more: use it through OpenCL")
    return [*usable]


@dataclass(eq=False)
class _Held:
    """A handle of the driver's, and what must live as long."""

    handle: Any
    needs: object = None


class CudaDevice(Device):
    """It shares the device's primary context with other libraries in the process, and has a stream of its own."""

    def __init__(self, number: int) -> None:
        device = self._device = _checked(driver.cuDeviceGet(number))

        def attribute(name: str) -> int:
            kind = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(driver.cuDeviceGetAttribute(kind, device)))

        self.architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        tensor_cores = dialects.TENSOR_CORES if self.architecture >= 75 else ""
        traits = Traits(dialects.CUDA, attribute("MULTIPROCESSOR_COUNT"), tensor_cores=tensor_cores)
        model = _checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        super().__init__(f"cuda:{number}", model, _checked(driver.cuDeviceTotalMem(device)), traits)
        self._dropped: list[tuple[Callable[[Any], object], Any]] = []

    @functools.cached_property
    def _context(self) -> Any:
        return _checked(driver.cuDevicePrimaryCtxRetain(self._device), "a context")

    @functools.cached_property
    def _stream(self) -> Any:
        return _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    @contextmanager
    def _driving(self) -> Iterator[None]:
        try:
            _checked(driver.cuCtxPushCurrent(self._context))
            try:
                self._release()
                yield
                self._release()
            finally:
                driver.cuCtxPopCurrent()
        except _DriverError as error:
            if error.status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise self.out_of_memory(f"there is no room for {error.wanted}") from None
            raise Error(f"the driver of {self} failed: {error.status.name}") from None

    def _owning(self, owner: Owner, release: Callable[[Any], object], handle: Any) -> Owner:
        weakref.finalize(owner, self._drop, release, handle).atexit = False
        return owner

    def _drop(self, release: Callable[[Any], object], handle: Any) -> None:
        """The collector may run at any moment, and on any thread. While the device is in use, freeing waits."""
        self._dropped.append((release, handle))
        if os.getpid() == self._process and self._lock.acquire(blocking=False):
            try:
                with suppress(Error), self._driving():
                    pass
            finally:
                self._lock.release()

    def _release(self) -> None:
        while self._dropped:
            release, handle = self._dropped.pop()
            self.finish()
            release(handle)

    def allocate(self, size: int) -> Memory:
        self._release()
        address = int(_checked(driver.cuMemAlloc(size), f"{size} more bytes"))
        return self._owning(Memory(address, size), driver.cuMemFree, address)

    def write(self, memory: Memory, offset: int, source: Array) -> None:
        _checked(driver.cuMemcpyHtoDAsync(memory.handle + offset, source.ctypes.data, source.nbytes, self._stream))
        self.finish()  # from pinned memory, such as another library's, the copy has not even begun

    def read(self, memory: Memory, offset: int, destination: Array) -> None:
        address = memory.handle + offset
        _checked(driver.cuMemcpyDtoHAsync(destination.ctypes.data, address, destination.nbytes, self._stream))
        self.finish()

    def copy(self, source: Memory, destination: Memory) -> None:
        _checked(driver.cuMemcpyDtoDAsync(destination.handle, source.handle, source.size, self._stream))

    def build(self, source: str, names: Sequence[str]) -> dict[str, Any]:
        image = np.frombuffer(nvrtc.compile_cuda(source, self.architecture), np.uint8)
        handle = _checked(driver.cuModuleLoadData(image.ctypes.data), "the kernels")
        module = self._owning(_Held(handle), driver.cuModuleUnload, handle)
        return {name: _Held(_checked(driver.cuModuleGetFunction(handle, name.encode())), module) for name in names}

    def launch(self, call: Call) -> None:
        grid = (call.groups, 1, 1, THREADS, 1, 1)
        with _parameters(call) as parameters:
            _checked(driver.cuLaunchKernel(call.function.handle, *grid, 0, self._stream, parameters, 0))

    @functools.cached_property
    def _events(self) -> list[Any]:
        return [_checked(driver.cuEventCreate(0)) for _ in range(2)]

    def timed(self, call: Call) -> float:
        start, end = self._events
        _checked(driver.cuEventRecord(start, self._stream))
        self.launch(call)
        _checked(driver.cuEventRecord(end, self._stream))
        self.finish()
        return float(1e-3 * _checked(driver.cuEventElapsedTime(start, end)))

    def finish(self) -> None:
        _checked(driver.cuStreamSynchronize(self._stream))

    def recorded(self, calls: Sequence[Call]) -> Callable[[], None]:
        """As one graph, built node by node.

        If it were captured, another library that synchronised the context meanwhile would fail, and spoil the capture.
        """
        graph, before = _checked(driver.cuGraphCreate(0)), list[Any]()
        try:
            for call in calls:
                before = [_add_node(graph, before, call)]
            handle = _checked(driver.cuGraphInstantiate(graph, 0), "a graph of the kernels")
        finally:
            driver.cuGraphDestroy(graph)
        held = self._owning(_Held(handle, calls), driver.cuGraphExecDestroy, handle)
        return lambda: _checked(driver.cuGraphLaunch(held.handle, self._stream))


def _add_node(graph: Any, before: list[Any], call: Call) -> Any:
    node = driver.CUDA_KERNEL_NODE_PARAMS()
    node.func = call.function.handle
    node.gridDimX, node.gridDimY, node.gridDimZ = call.groups, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = THREADS, 1, 1
    with _parameters(call) as parameters:
        node.kernelParams = parameters
        return _checked(driver.cuGraphAddKernelNode(graph, before, len(before), node))

"""Finds the devices, and chooses one."""

from __future__ import annotations

import functools
import importlib
import warnings
from dataclasses import dataclass

from tensorkiln.backends.gpu.device import Device, NoDeviceError

_INTERFACES = {"cuda": "cuda-bindings", "opencl": "pyopencl"}


@dataclass(frozen=True)
class Found:
    devices: list[Device]
    problem: str = ""
    """Why there are none."""


@functools.cache
def _find(interface: str) -> Found:
    try:
        return Found(importlib.import_module(f"tensorkiln.backends.gpu.{interface}").find_devices())
    except ImportError:
        return Found([], f"no {_INTERFACES[interface]}: pip install 'tensorkiln[gpu]'")
    except NoDeviceError as error:
        return Found([], str(error))


def find_all() -> dict[str, Found]:
    """By interface, the preferred one first."""
    return {interface: _find(interface) for interface in _INTERFACES}


def default_device() -> Device | None:
    """The first real GPU, or else a CPU that OpenCL drives."""
    gpus = (device for interface in _INTERFACES for device in _find(interface).devices if not device.is_cpu)
    return next(gpus, None) or next(iter(_find("opencl").devices), None)


def choose_device(name: str | None) -> Device:
    """An interface's name stands for its first device."""
    if name is None:
        device = default_device()
        if device and device.is_cpu:
            warnings.warn(f"there is no GPU, so the GPU kernels run on the CPU, as {device}", stacklevel=5)
    else:
        interface = str(name).partition(":")[0]
        devices = _find(interface).devices if interface in _INTERFACES else []
        device = next((each for each in devices if name in (interface, each.name)), None)
    if device:
        return device
    lines = [f"\n  {key}: {', '.join(map(str, found.devices)) or found.problem}" for key, found in find_all().items()]
    raise NoDeviceError(("no GPU was found" if name is None else f"device={name!r} was not found") + "".join(lines))

"""Devices for the tests. Without a GPU, OpenCL runs the kernels on the CPU through PoCL."""

from dataclasses import replace

import pytest

from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.gpu import compiler, dialects, nvrtc
from tensorkiln.backends.gpu.backend import GpuBackend
from tensorkiln.backends.gpu.devices import find_all
from tensorkiln.backends.gpu.traits import Traits

GPU_TARGETS = ["opencl", "cuda"]
CUDA_TRAITS = Traits(dialects.CUDA, 4, tensor_cores=dialects.TENSOR_CORES)


def first_device(interface):
    found = find_all()[interface]
    if not found.devices:
        pytest.skip(f"this test needs {'an NVIDIA GPU' if interface == 'cuda' else 'OpenCL'}: {found.problem}")
    return found.devices[0]


class CheckedGpuBackend(GpuBackend):
    """Whatever it compiles for an OpenCL device, NVRTC must compile too."""

    def generate(self, graph, release_source=lambda: None):
        compiled = super().generate(graph, release_source)
        if self.device.traits.preamble != dialects.CUDA and compiled.functions:
            traits = replace(CUDA_TRAITS, units=self.device.traits.units)
            source = compiler.generate(graph, traits, self.precision, release_source).source
            assert nvrtc.compile_cuda(source, 10_000)  # no GPU is that new, so this stops at PTX, in half the time
        return compiled


def gpu_backend(interface, precision="f32"):
    return CheckedGpuBackend(first_device(interface), CpuBackend(None, 1, guarded=True), precision)

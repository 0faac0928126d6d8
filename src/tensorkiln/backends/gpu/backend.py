"""The GPU backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.gpu import compiler
from tensorkiln.backends.gpu.device import Device
from tensorkiln.backends.gpu.executable import GpuExecutable
from tensorkiln.ir.graph import Graph


class GpuBackend:
    def __init__(self, device: Device, host: CpuBackend, precision: str = "f32") -> None:
        """`host` runs what has no kernel. If it is guarded, tensors lie apart, for a checker to tell stray accesses."""
        if precision == "f16" and not device.traits.tensor_cores:
            warnings.warn(f"precision='f16' needs CUDA's tensor cores: {device} computes in f32", stacklevel=5)
            precision = "f32"
        self.device, self.host, self.precision = device, host, precision
        self.passes = compiler.passes_for(device.traits)

    def compile(self, graph: Graph, release_source: Callable[[], None] = lambda: None) -> GpuExecutable:
        for each in self.passes:
            each.run(graph)
        return self.load(self.generate(graph, release_source))

    def generate(self, graph: Graph, release_source: Callable[[], None] = lambda: None) -> compiler.Compiled:
        """For a graph that has been through the passes."""
        return compiler.generate(graph, self.device.traits, self.precision, release_source, guarded=self.host.guarded)

    def load(self, compiled: compiler.Compiled) -> GpuExecutable:
        parts = list(map(self.host.compile, compiled.host_graphs))
        return GpuExecutable(compiled, self.device, parts)

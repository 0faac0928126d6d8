"""Reads what a timed schedule records of each launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cpu.executable import CpuExecutable
from tensorkiln.backends.cpu.limits import Limits
from tensorkiln.backends.cpu.schedule import BYTES, CALLS, MULTIPLY_ADDS, RECORD_WORDS, STARTED, TICKS
from tensorkiln.backends.steps import Launch
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.narrow_types import BFLOAT16
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT32, INT8, INT64, UINT8, Array

_ARITHMETIC = {FLOAT32: "f32", BFLOAT16: "bf16", INT8: "int8", UINT8: "int8"}


@dataclass(frozen=True)
class Measurement:
    """One launch. In a loop, the amounts are sums over its calls, and the shapes are those of the last."""

    launch: Launch
    shapes: list[list[int | str]]
    """Of `launch.types`. A size that the launch itself finds out stays a name."""
    calls: int
    multiply_adds: int
    bytes: int
    seconds: float
    """The median over the runs."""
    span: tuple[float, float]
    """The first start and the duration, in seconds, within the one run of median length."""

    @property
    def arithmetic(self) -> str | None:
        """Which of the limits on multiply-adds applies."""
        return _ARITHMETIC.get(self.launch.types[0].dtype) if self.multiply_adds else None


class Profiler:
    """A backend that keeps the records of its newest executable's runs, which one thread makes through `sample`."""

    def __init__(self, backend: CpuBackend) -> None:
        assert backend.timed
        self._backend = backend
        self._samples: list[Array] = []

    def compile(self, graph: Graph, release_source: Callable[[], None] = lambda: None) -> CpuExecutable:
        self._executable = executable = self._backend.compile(graph, release_source)
        firsts = [executable.compiled.frame.word(("launch", n)) for n in range(len(executable.compiled.launches))]
        self._places = np.array(firsts, INT64)[:, None] + np.arange(RECORD_WORDS)
        self._samples.clear()
        return executable

    def _words(self) -> Array:
        return np.asarray(self._executable.arenas[-1].words)

    def sample(self, run: Callable[[], object]) -> None:
        """The model has run before."""
        self._words()[self._places] = 0
        run()
        self._samples.append(self._words()[self._places])

    def measurements(self, limits: Limits) -> list[Measurement]:
        """In the schedule's order, without the launches that the run of median length did not reach."""
        compiled, words, samples = self._executable.compiled, self._words(), np.stack(self._samples)
        typical = samples[np.argsort(samples[..., TICKS].sum(1))[len(samples) // 2]].tolist()
        origin = min((record[STARTED] for record in typical if record[CALLS]), default=0)

        def extent(number: int, size: Size) -> int | str:
            if (key := ("launch", number, size)) in compiled.frame:
                return int(words[compiled.frame.word(key)])
            return size if isinstance(size, int) else str(size)

        return [
            Measurement(
                launch,
                [[extent(number, size) for size in type.shape] for type in launch.types],
                record[CALLS],
                record[MULTIPLY_ADDS],
                record[BYTES],
                float(np.median(samples[samples[:, number, CALLS] > 0, number, TICKS])) / limits.ticks,
                ((record[STARTED] - origin) / limits.ticks, record[TICKS] / limits.ticks),
            )
            for number, (launch, record) in enumerate(zip(compiled.launches, typical, strict=True))
            if record[CALLS]
        ]

"""Runs models on samples, and compares their answers and their speed."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.backends.profiling import Peaks, Profiler
from tensorkiln.errors import InputError
from tensorkiln.ir.types import FLOAT64, Array, is_float
from tensorkiln.model.model import Model
from tensorkiln.tools.quantize.boxes import BoxDifference, Gauge
from tensorkiln.tools.quantize.samples import Feeds, Samples

_TIMING_SECONDS = 0.5
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 50


def answers(model: Model, name: str, feeds: Feeds) -> list[Any]:
    """Every sample starts from a fresh state."""
    try:
        return list(model.run(feeds, model.new_state()).values())
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


@dataclass
class Difference:
    """Of one tensor, over all the samples. One of the wrong shape, or with new NaNs, counts as all zeros."""

    squared_error: float = 0.0
    squared_norm: float = 0.0
    has_floats: bool = False
    agreeing: int = 0
    choices: int = 0

    def add(self, exact: Any, rough: Any) -> None:
        if not isinstance(exact, np.ndarray):
            if not (exact := _flattened(exact)).size:
                return
            rough = _flattened(rough)
        fits = exact.shape == rough.shape
        if not is_float(exact.dtype):
            self.agreeing += int(np.count_nonzero(exact == rough)) if fits else 0
            self.choices += exact.size
            return
        if exact.ndim and exact.shape[-1] > 1:
            self.agreeing += int(np.count_nonzero(exact.argmax(-1) == rough.argmax(-1))) if fits else 0
            self.choices += exact.size // exact.shape[-1]
        finite = np.isfinite(exact)
        wanted = exact[finite].astype(FLOAT64)
        error = wanted - rough[finite] if fits else wanted
        self.has_floats = True
        self.squared_error += float(np.square(error if np.isfinite(error).all() else wanted).sum())
        self.squared_norm += float(np.square(wanted).sum())

    @property
    def error(self) -> float | None:
        """Relative, in the L2 norm; for a tensor that should be zero, absolute."""
        return math.sqrt(self.squared_error / (self.squared_norm or 1)) if self.has_floats else None

    @property
    def agreement(self) -> float | None:
        """Of the largest entry along the last axis; for a tensor that is not of floats, of the elements."""
        return self.agreeing / self.choices if self.choices else None


def _flattened(output: Any) -> Array:
    """The elements of a sequence or a map, as one column."""
    items = [] if output is None else list(output.values()) if isinstance(output, dict) else output
    if not isinstance(items, list):
        return np.reshape(items, (-1, 1))
    return np.concatenate([_flattened(item) for item in items]) if items else np.empty((0, 1))


def worst(differences: Sequence[Difference]) -> float:
    """Of the outputs of floats. For a model that has none, the share of an output's elements that changed."""
    errors = [each.error for each in differences if each.error is not None]
    return max(errors or [1 - each.agreement for each in differences if each.agreement is not None], default=0.0)


def has_signal(differences: Sequence[Difference]) -> bool:
    """Whether the float model gave anything to be far from."""
    floats = [each for each in differences if each.has_floats]
    return any(each.squared_norm for each in floats) if floats else any(each.choices for each in differences)


class Tally:
    """Of a model's outputs, over all the samples. With a `gauge`, boxes stand for the outputs that give them."""

    def __init__(self, count: int, gauge: Gauge | None) -> None:
        self.differences, self.boxes = [Difference() for _ in range(count)], gauge and BoxDifference(gauge)

    def add(self, feeds: Feeds, exact: Sequence[Any], rough: Sequence[Any]) -> None:
        for difference, wanted, got in zip(self.differences, exact, rough, strict=True):
            difference.add(wanted, got)
        if self.boxes:
            self.boxes.add(feeds, exact, rough)

    @property
    def error(self) -> float:
        if not self.boxes:
            return worst(self.differences)
        return max(self.boxes.error, worst([self.differences[at] for at in self.boxes.gauge.unread]))


def compare(
    exact: Model, rough: Model, samples: Samples, activity: str, gauge: Gauge | None = None, extra: Feeds | None = None
) -> Tally:
    tally = Tally(len(rough.outputs), gauge)
    for name, feeds in samples.stream(activity):
        wanted = answers(exact, name, feeds)[: len(rough.outputs)]
        tally.add(feeds, wanted, answers(rough, name, feeds | (extra or {})))
    return tally


def milliseconds(models: Sequence[Model], feeds: Feeds) -> list[float]:
    """Medians. The models take turns, so that a busy machine slows them alike; each runs twice, to fill the caches."""
    times: list[list[float]] = [[] for _ in models]
    deadline = time.perf_counter() + _TIMING_SECONDS * len(models)
    while len(times[0]) < (_MOST_ROUNDS if time.perf_counter() < deadline else _FEWEST_ROUNDS):
        for model, own in zip(models, times, strict=True):
            model.run(feeds)
            start = time.perf_counter()
            model.run(feeds)
            own.append(1e3 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


def integer_share(model: Model, profiler: Profiler, feeds: Feeds) -> float:
    """Of the multiply-adds that the kernels count in one run."""
    model.run(feeds)
    profiler.sample(lambda: model.run(feeds))
    launches = profiler.measurements(Peaks({}, 1, 1))
    total = sum(launch.multiply_adds for launch in launches)
    return sum(launch.multiply_adds for launch in launches if launch.arithmetic == "int8") / (total or 1)

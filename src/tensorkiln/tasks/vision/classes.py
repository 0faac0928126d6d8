"""A classifier's best classes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, Array


@dataclass(frozen=True)
class Classification:
    label: str | None
    index: int
    score: float
    """A probability."""
    output: float = field(repr=False)
    """As the model gives it, which may be a logit."""

    def to_json(self) -> dict[str, Any]:
        """There the score is the model's own."""
        return {"class": self.index, "label": self.label, "score": self.output, "probability": self.score}


def real_outputs(arrays: Mapping[str, Array], ports: Sequence[Port]) -> dict[str, Array]:
    """What the outputs of numbers stand for, in float32. Those with a scale for each channel are left out."""
    outputs = {}
    for port in ports:
        if port.name in arrays and arrays[port.name].dtype.kind not in "Oc" and not isinstance(port.scale, tuple):
            floats = arrays[port.name].astype(FLOAT32, copy=False)
            outputs[port.name] = (floats - (port.zero_point or 0)) * port.scale if port.scale else floats
    return outputs


def scores_name(
    outputs: Mapping[str, Array], labels: Mapping[int, str] | None, *, over_time: bool, may_be_single: bool = False
) -> str:
    """Of the output that is one vector; of several, that which has a score for each label."""
    vectors = {name: array for name, each in outputs.items() if (array := np.squeeze(each)).size > 1}
    counts = {name: array.shape[-1] for name, array in vectors.items() if array.ndim == 1 or over_time}
    if may_be_single and [array.size for array in outputs.values()] == [1]:
        return next(iter(outputs))
    if not counts:
        shapes = ", ".join(f"{name!r} has the shape {array.shape}" for name, array in outputs.items())
        raise InputError(f"no output is one score for each class: {shapes or 'none holds numbers'}")
    return min(counts, key=lambda name: abs(counts[name] - len(labels)) if labels else 0)


def best_classes(scores: Array, count: int | None) -> list[int]:
    finite = np.flatnonzero(np.isfinite(scores))
    if np.isnan(scores).any() or np.isposinf(scores).any():
        warnings.warn("some of the model's scores are NaN or infinite, and are left out", stacklevel=3)
    return list(finite[np.argsort(-scores[finite], kind="stable")[:count]].tolist())


def check_top(top: int | None) -> None:
    if top is not None and (not hasattr(top, "__index__") or top < 1):
        raise InputError(f"top={top!r}: it must be a positive integer")


def ranked(outputs: Array, probabilities: Array, labels: Mapping[int, str], top: int | None) -> list[Classification]:
    places = best_classes(outputs, top)
    return [Classification(labels.get(at), at, float(probabilities[at]), float(outputs[at])) for at in places]

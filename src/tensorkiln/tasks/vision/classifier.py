"""A loaded classifier of pictures."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.formats.configs import MODEL_CONFIG
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import Array
from tensorkiln.model.preprocessing.detectors import possible_heads
from tensorkiln.ops.unresolved import operator_of
from tensorkiln.tasks.vision import Labels
from tensorkiln.tasks.vision.classes import best_classes, real_outputs, scores_name
from tensorkiln.tasks.vision.frames import Frame, Picture
from tensorkiln.tasks.vision.labels import aligned_labels, choose_labels
from tensorkiln.tasks.vision.subject import Subject
from tensorkiln.tasks.vision.viewer import Viewer

_BOUNDING = re.compile(r"(?i)(?!.*log_?softmax).*(softmax|sigmoid|logistic)")
_KEEPING = re.compile(r"(?i).*(identity|cast|quantize|reshape|squeeze|flatten|transpose|dropout|view)")


@dataclass(frozen=True)
class Classification:
    label: str | None
    index: int
    score: float
    """A probability."""
    output: float = field(repr=False)
    """As the model gives it, which may be a logit."""


class Classifier:
    """`tensorkiln.load_classifier` makes one. It is for any number of threads."""

    def __init__(self, subject: Subject, labels: Labels | None) -> None:
        if possible_heads(subject.outputs, subject.layout.size, subject.metadata):
            raise UnsupportedError("the model is a detector, not a classifier: use `tensorkiln.load_detector`")
        names, self._ports = choose_labels(labels, subject.metadata), subject.outputs
        is_batched = bool(subject.layout.batch) and subject.layout.batch != (1,)
        self._row = slice(1 if is_batched else None)
        self.viewer = Viewer(subject, None)
        blank, _ = self.viewer.run(_blank_frame(subject.preprocessing.frames))
        self._name = scores_name(outputs := self._real(blank), names, over_time=False, may_be_single=True)
        self.labels: Mapping[int, str] = aligned_labels(names, outputs[self._name].size) if names else {}
        """By the class's number."""
        value = subject.program.graph.outputs[[port.name for port in subject.outputs].index(self._name)]
        self._is_bounded, self._are_independent = _is_bounded(value), outputs[self._name].size == 1
        with suppress(ValueError, LookupError, TypeError):
            self._are_independent |= "multi_label" in json.loads(subject.metadata[MODEL_CONFIG])["problem_type"]

    def classify(self, picture: Picture | Iterable[Picture], top: int | None = 5, *, frames: str | None = None) -> Any:
        """The `top` classes, best first, or with None all. Several pictures get such a list each.

        A picture is a path, a file's bytes, a Pillow picture, or an array of uint8 in the format `frames`.
        """
        if top is not None and (not hasattr(top, "__index__") or top < 1):
            raise InputError(f"top={top!r}: it must be a positive integer")
        return self.viewer.each(picture, frames, lambda frame: self.decode(self.viewer.run(frame)[0], top))

    def decode(self, arrays: Mapping[str, Array], top: int | None) -> list[Classification]:
        """The model's outputs."""
        outputs = self._real(arrays)[self._name].ravel()
        scores = self._probabilities(outputs)
        return [
            Classification(self.labels.get(at), at, float(scores[at]), float(outputs[at]))
            for at in best_classes(outputs, top)
        ]

    def _real(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: np.atleast_1d(array)[self._row] for name, array in real_outputs(arrays, self._ports).items()}

    def _probabilities(self, outputs: Array) -> Array:
        """A softmax may be spelt out in other operators, and then shows in its sum."""
        if self._is_bounded or (outputs.min() >= 0 and abs(outputs.sum() - 1) < 1e-4):
            return outputs
        logits = np.nan_to_num(outputs.astype(float), nan=-np.inf, posinf=-np.inf)
        return np.asarray(
            np.exp(logits - (np.logaddexp(0, logits) if self._are_independent else np.logaddexp.reduce(logits)))
        )


def _blank_frame(format: str) -> Frame:
    return Frame(np.full((96, 64) if format in ("nv12", "i420") else (64, 64, 3), 128, np.uint8), format)


def _is_bounded(value: Value) -> bool:
    """Whether a softmax or a sigmoid makes it, by the names that every format gives those."""
    while value.producer and not _BOUNDING.match(name := operator_of(value.producer).name):
        if not _KEEPING.match(name):
            return False
        value = value.producer.inputs[0]
    return value.producer is not None and not operator_of(value.producer).attributes.get("logarithm")

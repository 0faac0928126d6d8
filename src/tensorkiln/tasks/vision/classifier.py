"""A loaded classifier of pictures."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.configs import MODEL_CONFIG
from tensorkiln.ir.graph import Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import Array
from tensorkiln.model.preprocessing.detectors import possible_heads
from tensorkiln.ops.unresolved import operator_of
from tensorkiln.tasks.vision import Labels
from tensorkiln.tasks.vision.classes import Classification, check_top, ranked, real_outputs, scores_name
from tensorkiln.tasks.vision.frames import Frame, Picture
from tensorkiln.tasks.vision.labels import aligned_labels, choose_labels
from tensorkiln.tasks.vision.subject import Subject
from tensorkiln.tasks.vision.viewer import Viewer

_BOUNDING = re.compile(r"(?i)(?!.*log_?softmax).*(softmax|sigmoid|logistic)")
_KEEPING = re.compile(r"(?i).*(identity|cast|quantize|reshape|squeeze|flatten|transpose|dropout|view)")


class Scores:
    """From a model's outputs to its classes. It needs no compiled model.

    Of a `batch`, the first row counts. Rows `over_time` are averaged.
    """

    def __init__(
        self,
        program: Program,
        ports: Sequence[Port],
        metadata: Mapping[str, str],
        labels: Mapping[int, str],
        batch: tuple[int | str, ...] = (),
        *,
        over_time: bool = False,
    ) -> None:
        self._ports, self._labels, self._over_time = ports, labels, over_time
        self._row = slice(1 if batch and batch != (1,) else None)
        outputs = zip(program.outputs, program.graph.outputs, strict=True)
        self._bounded = {port.name for port, value in outputs if _is_bounded(value)}
        self._aligned: dict[int, Mapping[int, str]] = {}
        self._are_independent = False
        with suppress(ValueError, LookupError, TypeError):
            self._are_independent = "multi_label" in json.loads(metadata[MODEL_CONFIG])["problem_type"]

    def decode(self, arrays: Mapping[str, Array], top: int | None) -> list[Classification]:
        """Best first."""
        name, outputs = self.vector(arrays)
        return ranked(outputs, self._probabilities(name, outputs), self.labels_for(len(outputs)), top)

    def vector(self, arrays: Mapping[str, Array]) -> tuple[str, Array]:
        """The output that has a number for each class, and its name."""
        real = {name: np.atleast_1d(array)[self._row] for name, array in real_outputs(arrays, self._ports).items()}
        name = scores_name(real, self._labels, over_time=self._over_time, may_be_single=True)
        rows = np.atleast_2d(np.squeeze(real[name]))
        return name, rows.reshape(-1, rows.shape[-1]).mean(0)

    def labels_for(self, count: int) -> Mapping[int, str]:
        if count not in self._aligned:
            self._aligned[count] = aligned_labels(self._labels, count) if self._labels else {}
        return self._aligned[count]

    def _probabilities(self, name: str, outputs: Array) -> Array:
        """A softmax may be spelt out in other operators, and then shows in its sum."""
        if name in self._bounded or (outputs.min() >= 0 and abs(outputs.sum() - 1) < 1e-4):
            return outputs
        logits = np.nan_to_num(outputs.astype(float), nan=-np.inf, posinf=-np.inf)
        are_independent = self._are_independent or len(logits) == 1
        with np.errstate(invalid="ignore"):
            totals = np.logaddexp(0, logits) if are_independent else np.logaddexp.reduce(logits)
            return np.asarray(np.exp(logits - totals))


class Classifier:
    """`tensorkiln.load_classifier` makes one. It is for any number of threads."""

    def __init__(self, subject: Subject, labels: Labels | None) -> None:
        if possible_heads(subject.outputs, subject.layout.size, subject.metadata):
            raise UnsupportedError("the model is a detector, not a classifier: use `tensorkiln.load_detector`")
        names = choose_labels(labels, subject.metadata)
        self.reader = Scores(subject.program, subject.outputs, subject.metadata, names, subject.layout.batch)
        self.viewer = Viewer(subject, None)
        blank, _ = self.viewer.run(_blank_frame(subject.preprocessing.frames))
        self.labels: Mapping[int, str] = self.reader.labels_for(len(self.reader.vector(blank)[1]))
        """By the class's number."""

    def classify(self, picture: Picture | Iterable[Picture], top: int | None = 5, *, frames: str | None = None) -> Any:
        """The `top` classes, best first, or with None all. Several pictures get such a list each.

        A picture is a path, a file's bytes, a Pillow picture, or an array of uint8 in the format `frames`.
        """
        check_top(top)
        return self.viewer.each(picture, frames, lambda frame: self.reader.decode(self.viewer.run(frame)[0], top))


def _blank_frame(format: str) -> Frame:
    return Frame(np.full((96, 64) if format in ("nv12", "i420") else (64, 64, 3), 128, np.uint8), format)


def _is_bounded(value: Value) -> bool:
    """Whether a softmax or a sigmoid makes it, by the names that every format gives those."""
    while value.producer and not _BOUNDING.match(name := operator_of(value.producer).name):
        if not _KEEPING.match(name):
            return False
        value = value.producer.inputs[0]
    return value.producer is not None and not operator_of(value.producer).attributes.get("logarithm")

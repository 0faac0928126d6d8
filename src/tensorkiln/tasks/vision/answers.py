"""Whether a command's answer is boxes, classes or only the model's outputs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import Array
from tensorkiln.model.preprocessing.detectors import possible_heads
from tensorkiln.model.preprocessing.geometry import Placement
from tensorkiln.model.preprocessing.picture_input import takes_frames
from tensorkiln.tasks.vision import THRESHOLD
from tensorkiln.tasks.vision.classes import Classification
from tensorkiln.tasks.vision.classifier import Scores
from tensorkiln.tasks.vision.detections import Detection
from tensorkiln.tasks.vision.detector import Head
from tensorkiln.tasks.vision.labels import aligned_labels, choose_labels
from tensorkiln.tasks.vision.subject import MASK_INPUT, SIZES_INPUT, Subject

USUAL_TOP = 5


@dataclass(frozen=True)
class Question:
    """None where the user has not said. Outputs that cannot be read are an error only if an answer `is_asked` for."""

    labels: Mapping[int, str] | None = None
    top: int | None = None
    threshold: float | None = None
    head: str | None = None
    overlap: float | None = None
    draws: bool = False

    @property
    def is_asked(self) -> bool:
        return self != Question()

    @property
    def needs_boxes(self) -> bool:
        return self.draws or self.head is not None or self.overlap is not None


class Boxes:
    key: ClassVar[str] = "detections"

    def __init__(self, subject: Subject, question: Question) -> None:
        self._reader, self.top = Head(subject, question.labels, question.head), question.top
        self.head: str | None = self._reader.name
        self.labels = self._reader.labels
        self.threshold = THRESHOLD if question.threshold is None else question.threshold
        self.overlap: float | None = question.overlap

    def read(self, arrays: Mapping[str, Array], placement: Placement | None) -> list[Detection]:
        assert placement is not None
        given = {} if self.overlap is None else {"overlap": self.overlap}
        return self._reader.decode(arrays, placement, self.threshold, **given)[: self.top]


class Classes:
    key: ClassVar[str] = "classes"
    head = overlap = None

    def __init__(self, scores: Scores, labels: Mapping[int, str], question: Question) -> None:
        self._reader, self.labels = scores, labels
        self.top, self.threshold = question.top or USUAL_TOP, question.threshold or 0.0

    def read(self, arrays: Mapping[str, Array], placement: Placement | None) -> list[Classification]:
        return [each for each in self._reader.decode(arrays, self.top) if each.score >= self.threshold]


Reader = Boxes | Classes


def picture_reader(subject: Subject, question: Question) -> Reader | None:
    if not question.needs_boxes and not possible_heads(subject.outputs, subject.layout.size, subject.metadata):
        return classes_reader(subject.program, subject.outputs, subject.metadata, question, subject.layout.batch)
    try:
        return Boxes(subject, question)
    except InputError as error:
        pass_over(error, question)
        return None


def classes_reader(
    program: Program,
    outputs: Sequence[Port],
    metadata: Mapping[str, str],
    question: Question,
    batch: tuple[int | str, ...] = (),
    *,
    over_time: bool = False,
) -> Classes | None:
    """A model's own labels count only if an output has a score for each: an encoder may keep a classifier's."""
    if not (labels := question.labels):
        labels = choose_labels(None, metadata)
        labels = labels if labels and any(_scores_each(labels, port, over_time) for port in outputs) else {}
    if not labels and not question.is_asked:
        return None
    return Classes(Scores(program, outputs, metadata, labels, batch, over_time=over_time), labels, question)


def _scores_each(labels: Mapping[int, str], port: Port, over_time: bool) -> bool:
    shape = port.shape or ()
    *rows, count = [size for size in shape[1:] or shape if size != 1] or [1]
    with suppress(InputError):
        return isinstance(count, int) and (over_time or not rows) and bool(aligned_labels(labels, count))
    return False


def pass_over(error: InputError, question: Question) -> None:
    """For outputs that cannot be read."""
    if question.is_asked:
        raise error
    warnings.warn(f"only the outputs are given, as {error}", stacklevel=1)


def can_view(subject: Subject) -> bool:
    """Whether a picture is all that it needs, and its preparation can be compiled in."""
    others = {port.name for port in subject.program.inputs} - {subject.preprocessing.input, MASK_INPUT, SIZES_INPUT}
    is_open = [isinstance(side, str) for side in subject.layout.size]
    has_size = not any(is_open) or (all(is_open) and not subject.preprocessing.resize)
    return has_size and not others and not takes_frames(subject.layout.size, "rgb", "bgr")


def records(found: Sequence[Detection | Classification]) -> list[dict[str, Any]]:
    return [each.to_json() for each in found]

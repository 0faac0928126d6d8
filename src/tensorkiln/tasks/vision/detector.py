"""A detector's head with its labels, and a loaded detector."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.ir.program import HEAD_KEY, Port, Program
from tensorkiln.ir.types import Array
from tensorkiln.model.preprocessing.detectors import FAMILIES, family_of, possible_heads
from tensorkiln.model.preprocessing.geometry import Placement
from tensorkiln.model.preprocessing.picture_input import takes_frames
from tensorkiln.ops.unresolved import Unresolved
from tensorkiln.tasks.vision import THRESHOLD, Labels
from tensorkiln.tasks.vision.classes import real_outputs
from tensorkiln.tasks.vision.detections import Detection, in_picture
from tensorkiln.tasks.vision.frames import Picture
from tensorkiln.tasks.vision.heads import Decoder, Reading, grids, lists, queries
from tensorkiln.tasks.vision.labels import aligned_labels, choose_labels
from tensorkiln.tasks.vision.subject import Subject
from tensorkiln.tasks.vision.suppression import MOST_BOXES, suppressed
from tensorkiln.tasks.vision.viewer import Viewer

_DECODERS: dict[str, Decoder] = {
    "ssd": lists.ssd,
    "yolox": grids.yolox,
    "yolov5": grids.yolov5,
    "yolov5-raw": grids.raw_grids,
    "yolov6": grids.yolov5,
    "yolov7-raw": grids.raw_grids,
    "yolov7-nms": lists.yolov7,
    "yolov8": grids.yolov8,
    "yolo26": lists.yolo26,
    "yolonas": lists.yolonas,
    "dfine": lists.dfine,
    "detr": queries.detr,
    "rtdetr": queries.rtdetr,
    "deformable-detr": queries.rtdetr,
    "rfdetr": queries.rtdetr,
    "rtdetr-ultralytics": queries.rtdetr_of_ultralytics,
}
"""A head with extras has that of its first word."""


class Head:
    """From a model's outputs to what they say. It needs no compiled model."""

    def __init__(self, subject: Subject, labels: Labels | None = None, name: str | None = None) -> None:
        if takes_frames(subject.layout.size, "rgb", "bgr"):
            raise InputError("this model resizes pictures itself, so its boxes cannot be placed: run the original one")
        self.labels, self._ports = choose_labels(labels, subject.metadata), subject.outputs
        self._are_own = labels is None
        self.name = _choose_head(subject, name, self.labels)
        self._family = family_of(self.name, subject.metadata)
        if self.name == "ssd" and self.labels and not self._are_own:
            self.labels = _ssd_labels(self.labels, subject.program)
        points = [int(number) for number in re.findall(r"\d{1,6}", subject.metadata.get("kpt_shape", ""))]
        self._keypoint_shape = (points[0], points[1]) if len(points) == 2 else None
        self._aligned: dict[int | None, Mapping[int, str]] = {None: self.labels}

    def decode(
        self,
        arrays: Mapping[str, Array],
        placement: Placement,
        threshold: float = THRESHOLD,
        overlap: float | None = None,
    ) -> list[Detection]:
        """Best first."""
        outputs, count = real_outputs(arrays, self._ports), len(self.labels) or None
        reading = Reading(self.name, outputs, placement.canvas, threshold, count, self._keypoint_shape)
        with np.errstate(all="ignore"):
            try:
                found = (_DECODERS.get(self.name) or _DECODERS[self.name.partition("-")[0]])(reading)
            except (IndexError, ValueError):
                raise InputError(
                    f"the outputs, {_shapes(self._ports)}, are not those of the head {self.name}"
                ) from None
            scores = found.candidates.scores
            passing = np.flatnonzero((scores >= threshold) & np.isfinite(scores))
            best = found.candidates[passing[np.argsort(-scores[passing], kind="stable")]]
            if found.are_overlapping:
                best = suppressed(best, self._family.overlap if overlap is None else overlap)
            labels = self._labels_for(found.class_count)
            return list(islice(in_picture(best, found.masks, placement, self._family, labels), MOST_BOXES))

    def _labels_for(self, count: int | None) -> Mapping[int, str]:
        if count not in self._aligned:
            is_kept = self._are_own or not self.labels or count is None
            self._aligned[count] = self.labels if is_kept else aligned_labels(self.labels, count or 0)
        return self._aligned[count]


class Detector:
    """`tensorkiln.load_detector` makes one. It is for any number of threads."""

    def __init__(
        self,
        subject: Subject,
        labels: Labels | None = None,
        head: str | None = None,
        threshold: float = THRESHOLD,
        overlap: float | None = None,
    ) -> None:
        self._threshold = _share("threshold", threshold)
        self._overlap = None if overlap is None else _share("overlap", overlap)
        self.reader = Head(subject, labels, head)
        self.viewer = Viewer(subject, self.reader.name)
        """These two are for the project's tools."""
        self.head: str = self.reader.name
        self.labels: Mapping[int, str] = self.reader.labels

    def detect(
        self, picture: Picture | Iterable[Picture], threshold: float | None = None, *, frames: str | None = None
    ) -> Any:
        """A list of what is found, best first. Several pictures get such a list each.

        A picture is a path, a file's bytes, a Pillow picture, or an array of uint8 in the format `frames`.
        """
        least = self._threshold if threshold is None else _share("threshold", threshold)
        return self.viewer.each(
            picture, frames, lambda frame: self.reader.decode(*self.viewer.run(frame), least, self._overlap)
        )


def _share(name: str, given: object) -> float:
    if not isinstance(given, numbers.Real) or not 0 <= float(given) <= 1:
        raise InputError(f"{name}={given!r}: it must be from 0 to 1")
    return float(given)


def _shapes(ports: Sequence[Port]) -> str:
    return ", ".join(f"{port.name!r} of the shape {port.shape}" for port in ports)


def _choose_head(subject: Subject, given: str | None, labels: Mapping[int, str]) -> str:
    if given is not None:
        if given not in FAMILIES:
            raise UnsupportedError(f"head={given!r}: it must be one of {', '.join(FAMILIES)}")
        return given
    heads = possible_heads(subject.outputs, subject.layout.size, subject.metadata)
    may_be_transposed = heads[:1] == ["yolox"] and HEAD_KEY not in subject.metadata
    if may_be_transposed and labels and (extra := int((subject.outputs[0].shape or ())[-1]) - len(labels)) in (4, 5):
        heads = ["yolov8" if extra == 4 else "yolox"]  # only YOLOX has a column for "any object"
    if len(heads) > 1:
        options = " or ".join(f"--head {head}" for head in heads)
        raise InputError(
            f"the outputs, {_shapes(subject.outputs)}, can be read in several ways: give {options} (in Python, head=)"
        )
    if not heads:
        is_open = any(isinstance(side, str) for side in subject.layout.size)
        advice = "Fix the input's size with --shape (in Python, size=)" if is_open else "If it is one, give --head"
        raise InputError(f"the model is no known detector: its outputs are {_shapes(subject.outputs)}. {advice}")
    return heads[0]


def _ssd_labels(labels: Mapping[int, str], program: Program) -> Mapping[int, str]:
    """An SSD's outputs do not tell how many classes it has, so labels for another data set would go unnoticed."""
    for node in program.graph:
        if isinstance(node.operator, Unresolved) and (count := node.operator.attributes.get("num_classes")):
            if labels.get(0) == "person" and max(labels) == count:  # COCO's list may end with an unused 91st class
                return labels
            return aligned_labels(labels, count)
    return labels

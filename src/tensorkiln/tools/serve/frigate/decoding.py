"""Frigate's model types, read by our heads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.model.preprocessing.detectors import possible_heads
from tensorkiln.model.preprocessing.geometry import place
from tensorkiln.tasks.vision.detector import Head
from tensorkiln.tasks.vision.heads import Candidates
from tensorkiln.tasks.vision.subject import Subject
from tensorkiln.tasks.vision.suppression import suppressed
from tensorkiln.tools.serve.frigate.messages import ROWS_SHAPE

_THRESHOLD = _OVERLAP = 0.4
_HEADS = {"ssd": "ssd", "yolox": "yolox", "yologeneric": None, "yolonas": "yolonas", "rfdetr": "detr", "dfine": "dfine"}
_ALSO_SUPPRESSED = ("rfdetr", "dfine")
"""By Frigate, though not by their authors."""


class Decoder:
    """For one model type, and frames of one height and width, for which the model gave the `outputs`."""

    def __init__(self, subject: Subject, model_type: str, size: tuple[int, int], outputs: Mapping[str, Array]) -> None:
        if model_type not in _HEADS:
            raise InputError(f"the model_type is {model_type!r:.40}, and must be one of {', '.join(_HEADS)}")
        ports = [replace(port, shape=np.shape(outputs[port.name])) for port in subject.outputs]
        sized = replace(subject, outputs=ports, layout=replace(subject.layout, size=size))
        self._head = Head(sized, name=_HEADS[model_type] or _generic_head(sized))
        self._model_type, self._placement = model_type, place(size, size, "stretch")

    def rows(self, outputs: Mapping[str, Array]) -> Array:
        try:
            found = self._head.decode(self._arranged(dict(outputs)), self._placement, _THRESHOLD, _OVERLAP)
        except InputError as error:
            cause = str(error).partition(". ")[0]  # its advice is for other commands
            raise InputError(f"{cause}: is model_type {self._model_type} right for this model?") from None
        table = np.array([(each.index, each.score, *each.box) for each in found], FLOAT32).reshape(-1, ROWS_SHAPE[1])
        best = Candidates(table[:, 2:], table[:, 0], table[:, 1])
        best = suppressed(best, _OVERLAP) if self._model_type in _ALSO_SUPPRESSED else best
        boxes = best.boxes[:, [1, 0, 3, 2]] / np.tile(self._placement.canvas, 2)
        rows = np.zeros(ROWS_SHAPE, FLOAT32)
        rows[: len(boxes)] = np.column_stack([best.classes, best.scores, boxes])[: len(rows)]
        return rows

    def _arranged(self, outputs: dict[str, Array]) -> dict[str, Array]:
        tables = [name for name, array in outputs.items() if np.ndim(array) == 3]
        if tables and self._model_type == "rfdetr":  # Frigate has "no object" in the first column, DETR in the last
            logits = max(reversed(tables), key=lambda name: outputs[name].shape[2] != 4)
            outputs[logits] = np.roll(outputs[logits], -1, 2)
        if tables and self._head.name == "yolov8" and (table := outputs[tables[0]]).shape[1] > table.shape[2]:
            outputs[tables[0]] = table.swapaxes(1, 2)  # for Frigate, the longer axis has the candidates
        return outputs


def _generic_head(subject: Subject) -> str:
    """Where the outputs can be read in several ways, it is Frigate's."""
    heads = possible_heads(subject.outputs, subject.layout.size, subject.metadata)
    if "yolov7-raw" in heads:
        return "yolov7-raw"
    if own := [head for head in heads if head.startswith(("yolov5", "yolov8", "yolo26", "rtdetr-ultralytics"))]:
        return own[0]
    match shapes := [port.shape for port in subject.outputs]:
        case [(_, _, _)]:
            return "yolov8"
        case [(_, 7)]:
            return "yolov7-nms"
    raise InputError(f"the outputs have the shapes {shapes}: is model_type yologeneric right for this model?")

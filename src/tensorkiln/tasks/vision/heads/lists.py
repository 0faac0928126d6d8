"""Heads that give a finished list of boxes, since they need no suppression or have it inside."""

from __future__ import annotations

import numpy as np

from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.tasks.vision.heads import Candidates, Found, Reading, corners
from tensorkiln.tasks.vision.heads.extras import with_extras
from tensorkiln.tasks.vision.heads.grids import boxes_and_scores

_LARGEST_FRACTION = 2
_MOST_INVERTED = 0.25
"""The share of boxes whose far corner may come first. Of centres and sizes that are read as corners, most do."""


def ssd(reading: Reading) -> Found:
    """Converters put the four outputs in different orders. TensorFlow 2's starts with the scores."""
    outputs = list(reading.outputs.values())
    count, first, second, boxes = sorted(outputs, key=np.ndim)
    classes, scores = _classes_and_scores(first[0], second[0], is_swapped=outputs[0] is not boxes)
    found = slice(int(count[0]))
    return _listed(reading, boxes[0, found][:, [1, 0, 3, 2]] * reading.sides, classes[found], scores[found])


def yolo26(reading: Reading) -> Found:
    """[1, boxes, 6 + extras] of corners, score and class. A rotated box has its centre and size."""
    rows = reading.of_rank(3)[0][0]
    filled, rows = rows[rows[:, 4] > 0], rows[rows[:, 4] >= reading.threshold]
    is_in_fractions = np.abs(filled[:, :4]).max(initial=0) < _LARGEST_FRACTION
    inverted = (filled[:, 2:4] < filled[:, :2]).any(1).sum()
    if is_in_fractions and reading.head == "yolo26" and inverted > _MOST_INVERTED * len(filled):
        raise reading.misfit("its boxes are not corners, as with the head rtdetr-ultralytics")
    sides = reading.sides if is_in_fractions else np.ones(4, FLOAT32)
    boxes = corners(rows[:, :4] * sides) if reading.head.endswith("-obb") else rows[:, :4] * sides
    return with_extras(reading, _listed(reading, boxes, rows[:, 5], rows[:, 4]), rows[:, 6:], sides[:2])


def yolov7(reading: Reading) -> Found:
    """[boxes, 7] of picture, corners, class and score."""
    rows = _of_first_picture(reading)
    return _listed(reading, rows[:, 1:5], rows[:, 5], rows[:, 6])


def yolonas(reading: Reading) -> Found:
    """[boxes, 7] of picture, corners, score and class; or a count, boxes, scores and classes; or no suppression."""
    if len(reading.outputs) == 2:
        return boxes_and_scores(reading)
    if len(reading.outputs) == 1:
        rows = _of_first_picture(reading)
        rows = rows[np.logical_and.accumulate(rows[:, 6] >= 0)]
        return _listed(reading, rows[:, 1:5], rows[:, 6], rows[:, 5])
    count, first, second = sorted(reading.of_rank(2), key=lambda array: array.shape[1])
    classes, scores = _classes_and_scores(first[0], second[0], is_swapped=True)
    found = slice(int(count[0, 0]))
    return _listed(reading, reading.of_rank(3)[0][0, found], classes[found], scores[found])


def dfine(reading: Reading) -> Found:
    """Classes, corners and scores, as the authors of D-FINE and RT-DETR export them."""
    first, second = reading.of_rank(2)
    classes, scores = _classes_and_scores(first[0], second[0], is_swapped=False)
    return _listed(reading, reading.of_rank(3)[0][0], classes, scores)


def _of_first_picture(reading: Reading) -> Array:
    [rows] = reading.of_rank(2)
    return np.asarray(rows[rows[:, 0] == 0])


def _are_whole(numbers: Array) -> bool:
    return bool((numbers == np.rint(numbers)).all())


def _classes_and_scores(first: Array, second: Array, *, is_swapped: bool) -> tuple[Array, Array]:
    """The order counts only where the numbers do not tell."""
    is_swapped = is_swapped if _are_whole(first) == _are_whole(second) else _are_whole(second)
    return (second, first) if is_swapped else (first, second)


def _listed(reading: Reading, boxes: Array, classes: Array, scores: Array) -> Found:
    reading.check_scores(scores[scores >= reading.threshold])
    if not _are_whole(classes[scores >= reading.threshold]):
        raise reading.misfit("its classes are not whole numbers")
    return Found(Candidates(boxes, np.nan_to_num(classes).astype(int), scores))

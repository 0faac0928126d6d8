"""The heads of the DETRs: for each query, a centre and a size in fractions of the input, and the classes' logits."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.tasks.vision.heads import Candidates, Found, Masks, Reading, corners, sigmoid


def detr(reading: Reading) -> Found:
    """A softmax, whose last class is "no object"."""
    boxes, logits = _boxes_and_logits(reading)
    table = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))[:, :-1]
    return Found(Candidates(boxes, table.argmax(1), table.max(1)), table.shape[1])


def rtdetr(reading: Reading) -> Found:
    """A sigmoid, so that a query may give several classes. No more boxes are given than there are queries."""
    boxes, logits = _boxes_and_logits(reading)
    queries, classes = np.nonzero((table := sigmoid(logits)) >= reading.threshold)
    best = np.argsort(-table[queries, classes], kind="stable")[: len(boxes)]
    queries, classes = queries[best], classes[best]
    found = Candidates(boxes[queries], classes, table[queries, classes])
    if not reading.head.endswith("-segment"):
        return Found(found, table.shape[1])
    found = replace(found, coefficients=np.eye(len(boxes), dtype=FLOAT32)[queries])  # each query has its own mask
    return Found(found, table.shape[1], masks=Masks(reading.of_rank(4)[0][0], are_cut_to_boxes=False))


def rtdetr_of_ultralytics(reading: Reading) -> Found:
    """[1, queries, 4 + classes] of scores, or [1, queries, 6] that ends in the best score and its class."""
    rows = reading.of_rank(3)[0][0]
    boxes, table = corners(rows[:, :4] * reading.sides), rows[:, 4:]
    if table.shape[1] == 2 and (table[:, 1] == np.rint(table[:, 1])).all():
        return Found(Candidates(boxes, table[:, 1].astype(int), table[:, 0]))
    reading.check_scores(table)
    return Found(Candidates(boxes, table.argmax(1), table.max(1)), table.shape[1])


def _boxes_and_logits(reading: Reading) -> tuple[Array, Array]:
    """Four classes have the shape of a box, but not its range."""
    named = [reading.outputs.get(name) for name in ("pred_boxes", "logits")]
    both = [array[0] for array in named if array is not None and array.ndim == 3]
    if len(both) < 2:
        both = [array[0] for array in reading.of_rank(3)]
        both.sort(key=lambda array: (array.shape[1] != 4, array.min() < 0 or array.max() > 1))
    boxes, logits = both
    return corners(boxes * reading.sides), logits

"""Of the boxes of one class that overlap, keeps the best."""

from __future__ import annotations

import numpy as np

from tensorkiln.ir.symbols import Symbol
from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.ops.selection import NonMaxSuppression
from tensorkiln.tasks.vision.heads import Candidates

MOST_BOXES = 1000
_MOST_ROTATED_CANDIDATES, _TINY = 3000, 1e-7


def suppressed(found: Candidates, overlap: float) -> Candidates:
    """The candidates come best first, and stay so."""
    kept = [np.empty(0, int)]
    for each in set(found.classes.tolist()):
        places = np.flatnonzero(found.classes == each)
        if len(places) == 1:
            kept.append(places)
        elif found.angles is None:
            boxes, scores = found.boxes[None, places].astype(FLOAT32), found.scores[None, None, places]
            [rows] = NonMaxSuppression(MOST_BOXES, Symbol("boxes")).evaluate(
                [boxes, scores, np.array(overlap, FLOAT32)]
            )
            kept.append(places[rows[:, 2]])
        else:
            places = places[:_MOST_ROTATED_CANDIDATES]
            overlaps = _rotated_overlaps(found.boxes[places], found.angles[places])
            kept.append(places[(np.triu(overlaps, 1) <= overlap).all(0)])
    return found[np.sort(np.concatenate(kept))]


def _rotated_overlaps(boxes: Array, angles: Array) -> Array:
    """ProbIoU, with which these heads are trained: one less Hellinger's distance between the boxes as Gaussians."""
    (x, y), (along, across) = (boxes[:, :2] + boxes[:, 2:]).T / 2, (boxes[:, 2:] - boxes[:, :2]).T ** 2 / 12
    cos, sin = np.cos(angles), np.sin(angles)
    moments = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin
    xx, yy, xy = (np.add.outer(each, each) for each in moments)
    dx, dy = np.subtract.outer(x, x), np.subtract.outer(y, y)
    joint, own = xx * yy - xy**2 + _TINY, np.sqrt(along * across)
    apart = (xx * dy**2 + yy * dx**2 - 2 * xy * dx * dy) / (4 * joint)
    distances = apart + np.log(joint / (4 * np.outer(own, own) + _TINY)) / 2
    return np.asarray(1 - np.sqrt(1 - np.exp(-np.maximum(distances, 0))))

"""What a detector has found, in the pixels of the picture that it was given."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.model.preprocessing.geometry import Placement
from tensorkiln.tasks.vision.heads import Candidates

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Detection:
    label: str | None
    index: int
    score: float
    box: Box
    """Left, top, right and bottom. For a rotated box, what encloses it."""
    keypoints: Array | None = field(default=None, repr=False, compare=False)
    """A pose's: [points, (x, y and perhaps a score)]."""
    corners: Array | None = field(default=None, repr=False, compare=False)
    """A rotated box's: [4, (x, y)]."""
    mask: Array | None = field(default=None, repr=False, compare=False)
    """Booleans of the picture's height and width."""

    def to_json(self) -> dict[str, Any]:
        """Without the mask."""
        points = {name: getattr(self, name) for name in ("keypoints", "corners")}
        record = {
            "class": self.index,
            "label": self.label,
            "score": self.score,
            "box": [round(edge, 1) for edge in self.box],
        }
        return record | {
            name: array.astype(float).round(3).tolist() for name, array in points.items() if array is not None
        }


def in_picture(
    found: Candidates, prototypes: Array | None, placement: Placement, labels: Mapping[int, str]
) -> list[Detection]:
    """Those that have any part in it."""
    source, target = placement.source, placement.target
    scale = np.divide(source.size, target.size)[::-1]
    shift = source.start[::-1] - scale * target.start[::-1]
    outlines = found.boxes.reshape(-1, 2, 2) if found.angles is None else _turned(found.boxes, found.angles)
    outlines = outlines * scale + shift
    ends = outlines if found.angles is None else np.stack([outlines.min(1), outlines.max(1)], 1)
    boxes, detections = ends.clip(0, placement.picture[::-1]).reshape(-1, 4).tolist(), []
    for at, (box, index, score) in enumerate(zip(boxes, found.classes.tolist(), found.scores.tolist(), strict=True)):
        if box[0] < box[2] and box[1] < box[3]:
            extras = {} if found.angles is None else {"corners": outlines[at]}
            if found.keypoints is not None:
                extras["keypoints"] = np.hstack(
                    [found.keypoints[at, :, :2] * scale + shift, found.keypoints[at, :, 2:]]
                )
            if found.coefficients is not None and prototypes is not None:
                extras["mask"] = _mask(
                    np.tensordot(found.coefficients[at], prototypes, 1), box, placement, scale, shift
                )
            detections.append(Detection(labels.get(index), index, score, tuple(box), **extras))
    return detections


def _turned(boxes: Array, angles: Array) -> Array:
    centres, (width, height) = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).T / 2
    along = np.stack([width * np.cos(angles), width * np.sin(angles)], 1)
    across = np.stack([-height * np.sin(angles), height * np.cos(angles)], 1)
    return np.asarray(centres[:, None] + np.stack([along + across, along - across, -along - across, across - along], 1))


def _mask(logits: Array, box: Box, placement: Placement, scale: Array, shift: Array) -> Array:
    """The logits cover the input. Only the pixels within the box are interpolated."""
    mask, (left, top, right, bottom) = np.zeros(placement.picture, bool), map(math.ceil, box)
    if left < right and top < bottom:
        ends = (np.array([[left, top], [right, bottom]]) - shift) / scale / placement.canvas[::-1]
        x0, y0, x1, y1 = (ends.clip(0, 1) * logits.shape[::-1]).ravel().tolist()
        plane = Image.fromarray(logits.astype(FLOAT32))
        part = plane.resize((right - left, bottom - top), Image.Resampling.BILINEAR, (x0, y0, x1, y1))
        mask[top:bottom, left:right] = np.asarray(part) > 0
    return mask

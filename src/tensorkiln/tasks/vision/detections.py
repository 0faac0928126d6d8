"""What a detector has found, in the pixels of the picture that it was given."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.model.preprocessing.detectors import Family
from tensorkiln.model.preprocessing.geometry import Placement, Window
from tensorkiln.tasks.vision.heads import Candidates, Masks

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
    found: Candidates, masks: Masks | None, placement: Placement, family: Family, labels: Mapping[int, str]
) -> Iterator[Detection]:
    """Those that have any part in it."""
    (scale, shift), size = _way_back(placement, family.way_back), placement.picture[::-1]
    outlines = ends = found.boxes.reshape(-1, 2, 2) * scale + shift
    if found.angles is not None:
        is_upright = _keeps_proportions(placement)  # and then it stays a rectangle
        outlines = _turned(ends.reshape(-1, 4) if is_upright else found.boxes, found.angles)
        outlines = outlines if is_upright else outlines * scale + shift
        ends = np.stack([outlines.min(1), outlines.max(1)], 1)
    boxes = ends.clip(0, size).reshape(-1, 4).tolist()
    for at, (box, index, score) in enumerate(zip(boxes, found.classes.tolist(), found.scores.tolist(), strict=True)):
        if not (box[0] < box[2] and box[1] < box[3]):
            continue
        extras = {} if found.angles is None else {"corners": outlines[at]}
        if found.keypoints is not None:
            points = found.keypoints[at]
            extras["keypoints"] = np.hstack([(points[:, :2] * scale + shift).clip(0, size), points[:, 2:]])
        if found.coefficients is not None and masks is not None:
            plane = Image.fromarray(np.tensordot(found.coefficients[at], masks.prototypes, 1).astype(FLOAT32))
            placed = _unpadded(plane, placement) if masks.are_ultralytics else (plane, placement)
            extras["mask"] = _mask(*placed, box if masks.are_cut_to_boxes else (0, 0, *size), family.way_back)
            if masks.are_ultralytics and not extras["mask"].any():
                continue
        yield Detection(labels.get(index), index, score, tuple(box), **extras)


def _keeps_proportions(placement: Placement) -> bool:
    """But for the rounding of a side."""
    (height, width), (rows, columns) = placement.source.size, placement.target.size
    return bool(abs(height * columns - width * rows) < max(height, width))


@functools.lru_cache(16)
def _way_back(placement: Placement, way: str) -> tuple[Array, Array]:
    """The scale and the shift that bring an x and a y from the input to the picture."""
    source, target = placement.source, placement.target
    scale, start = np.divide(source.size, target.size), np.array(target.start, float)
    if way != "exact" and _keeps_proportions(placement):
        scale[:] = np.divide(source.size, placement.canvas).max()
        if way == "centred" and (start == np.subtract(placement.canvas, target.size) // 2).all():
            start = (placement.canvas - source.size / scale) / 2
    return scale[::-1], (source.start - scale * start)[::-1]


def _turned(boxes: Array, angles: Array) -> Array:
    centres, (width, height) = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).T / 2
    along = np.stack([width * np.cos(angles), width * np.sin(angles)], 1)
    across = np.stack([-height * np.sin(angles), height * np.cos(angles)], 1)
    return np.asarray(centres[:, None] + np.stack([along + across, along - across, -along - across, across - along], 1))


def _unpadded(logits: Image.Image, placement: Placement) -> tuple[Image.Image, Placement]:
    """Enlarged until the padding is of whole cells."""
    target = placement.target
    cell = math.gcd(max(1, placement.canvas[0] // logits.height), *target.start, *target.size)
    (top, left), (rows, columns), whole = (
        [side // cell for side in pair] for pair in (target.start, target.size, placement.canvas)
    )
    part = logits.resize((whole[1], whole[0]), Image.Resampling.BILINEAR).crop((left, top, left + columns, top + rows))
    return part, replace(placement, canvas=target.size, target=Window((0, 0), target.size))


def _mask(logits: Image.Image, placement: Placement, box: Box, way_back: str) -> Array:
    """The logits cover the input. Only the pixels within the box are interpolated."""
    mask, (left, top, right, bottom) = np.zeros(placement.picture, bool), map(math.ceil, box)
    if left < right and top < bottom:
        scale, shift = _way_back(placement, way_back)
        ends = (np.array([[left, top], [right, bottom]]) - shift) / scale / placement.canvas[::-1]
        x0, y0, x1, y1 = (ends.clip(0, 1) * logits.size).ravel().tolist()
        part = logits.resize((right - left, bottom - top), Image.Resampling.BILINEAR, (x0, y0, x1, y1))
        mask[top:bottom, left:right] = np.asarray(part) > 0
    return mask

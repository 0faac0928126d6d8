"""What follows a YOLO's box and scores in a row: keypoints, an angle, or the coefficients of a mask."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorkiln.ir.types import Array
from tensorkiln.tasks.vision.heads import Found, Masks, Reading

_POINT = 3


def extra_width(reading: Reading, columns: int) -> int:
    """Among so many for the classes and the extras. A pose's model has one class unless something says otherwise."""
    if reading.head.endswith("-segment"):
        return len(_prototypes(reading))
    if reading.head.endswith("-pose"):
        return int(np.prod(reading.keypoint_shape)) if reading.keypoint_shape else columns - (reading.class_count or 1)
    return int(reading.head.endswith("-obb"))


def with_extras(reading: Reading, found: Found, extras: Array, sides: Array) -> Found:
    """`sides` turn an x and a y into pixels."""
    if reading.head.endswith("-segment"):
        masks = Masks(_prototypes(reading), are_ultralytics=reading.head != "yolov5-segment")
        return replace(found, candidates=replace(found.candidates, coefficients=extras), masks=masks)
    if reading.head.endswith("-obb"):
        return replace(found, candidates=replace(found.candidates, angles=extras[:, 0]))
    if not reading.head.endswith("-pose"):
        return found
    depth = reading.keypoint_shape[1] if reading.keypoint_shape else _POINT
    if depth not in (2, _POINT) or extras.shape[1] % depth:
        raise reading.misfit(f"{extras.shape[1]} columns are not keypoints of {depth} numbers")
    points = extras.reshape(len(extras), extras.shape[1] // depth, depth) * [*sides, 1][:depth]
    return replace(found, candidates=replace(found.candidates, keypoints=points))


def _prototypes(reading: Reading) -> Array:
    """They have a quarter of the input's height and width, and in TFLite's files their channels last."""
    if not (found := reading.of_rank(4)):
        raise reading.misfit("no output has the prototypes of masks")
    planes, quarter = np.asarray(found[0][0]), tuple(size // 4 for size in reading.canvas)
    return planes.transpose(2, 0, 1) if planes.shape[:2] == quarter != planes.shape[1:] else planes

"""Draws what a detector has found."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from PIL import Image, ImageColor, ImageDraw, ImageFont

from tensorkiln.ir.types import Array
from tensorkiln.tasks.vision.detections import Detection

_MASK_OPACITY, _LEAST_POINT_SCORE, _COCO_POINTS = 100, 0.5, 17
_LIMBS = [(3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12)]
"""Chains of COCO's keypoints."""

_font = functools.cache(ImageFont.load_default)


def class_colour(index: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsv({index * 137 % 360}, 75%, 100%)")


def drawn(picture: Image.Image, found: Sequence[Detection]) -> Image.Image:
    """A copy, with a colour for each class and the best on top."""
    picture = picture.copy()
    picture.info.clear()  # a colour profile would be that of the file's own colours, such as CMYK
    pen, thickness = ImageDraw.Draw(picture), max(2, max(picture.size) // 400)
    for item in reversed(found):
        if item.mask is not None:
            stencil = Image.fromarray(item.mask.astype("uint8") * _MASK_OPACITY)
            picture.paste(class_colour(item.index), mask=stencil)
    for item in reversed(found):
        colour, (left, top) = class_colour(item.index), item.box[:2]
        if item.corners is None:
            pen.rectangle(item.box, outline=colour, width=thickness)
        else:
            pen.line([*item.corners.ravel().tolist(), *item.corners[0].tolist()], colour, thickness, "curve")
            left, top = item.corners[item.corners[:, 1].argmin()].tolist()
        if item.keypoints is not None:
            _draw_pose(pen, item.keypoints, colour, thickness)
        caption, font = f"{item.label or item.index} {item.score:.2f}", _font(7 * thickness)
        _, _, width, height = pen.textbbox((2 * thickness, thickness), caption, font)
        left, top = max(0, min(left, picture.width - width)), max(0, top - height)
        pen.rectangle((left, top, left + width, top + height), colour)
        pen.text((left + thickness, top), caption, "black", font)
    return picture


def _draw_pose(pen: ImageDraw.ImageDraw, keypoints: Array, colour: tuple[int, ...], thickness: int) -> None:
    points = enumerate(keypoints.tolist())
    seen = {at: (x, y) for at, (x, y, *score) in points if min(score, default=1) >= _LEAST_POINT_SCORE}
    for chain in _LIMBS if len(keypoints) == _COCO_POINTS else ():
        for start, end in itertools.pairwise(chain):
            if start in seen and end in seen:
                pen.line([seen[start], seen[end]], colour, thickness)
    for point in seen.values():
        pen.circle(point, 1.5 * thickness, "white", colour)

"""Resizing and cropping images, and suppressing boxes that overlap."""

import math
from collections.abc import Callable
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import image_sizes, sampling, selection
from tensorkiln.composites.slicing import extents
from tensorkiln.composites.soft_suppression import soft_non_max_suppression
from tensorkiln.formats.tensorflow.table import imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT32

imports("ResizeNearestNeighbor")(image_sizes.nearest)


def _in_float32(resize: Callable[..., Value]) -> Callable[..., Value]:
    def importer(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
        return resize(
            builder.cast(x, FLOAT32), size, align_corners=align_corners, half_pixel_centers=half_pixel_centers
        )

    return importer


imports("ResizeBilinear")(_in_float32(image_sizes.bilinear))
imports("ResizeBicubic")(_in_float32(image_sizes.bicubic))


@imports("CropAndResize")
def crop_and_resize(
    x: Value,
    boxes: Value,
    images: Value,
    size: Value,
    *,
    method: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0.0,
) -> Value:
    """A box is (top, left, bottom, right), where 0 is the first pixel's centre and 1 the last one's."""
    axes, inside = [[sampling.Tap(builder.along(images, 0, 3))]], builder.tensor(True)
    for axis, (count, extent) in enumerate(zip(extents(size, 2), x.shape[1:3], strict=True)):
        start, end = (builder.along(builder.pick(boxes, 1, corner), 0, 3) for corner in (axis, axis + 2))
        steps, last = builder.along(builder.cast(builder.iota(count), FLOAT32), axis + 1, 3), extent - 1
        spread = start * last + steps * ((end - start) * last / symbols.maximum(count - 1, 1))
        points = builder.where(symbols.less(1, count), spread, (start + end) * 0.5 * last)
        inside &= (points >= 0) & (points <= last)
        if method == "nearest":
            points = builder.floor(points + 0.5)
        axes.append(sampling.taps_around(points, extent, "linear" if method == "bilinear" else "nearest", "edge"))
    crops = sampling.blend(builder.cast(x, FLOAT32), axes)
    return builder.where(builder.unsqueeze(inside, -1), crops, extrapolation_value)


@imports("NonMaxSuppressionV2 NonMaxSuppressionV3")
def suppression(boxes: Value, scores: Value, limit: Value, overlap: Value, least_score: Value | None = None) -> Value:
    boxes, scores, overlap = (builder.cast(x, FLOAT32) for x in (boxes, scores, overlap))
    corners, classes = builder.unsqueeze(selection.ordered_corners(boxes), 0), builder.unsqueeze(scores, (0, 1))
    least = builder.cast(least_score, FLOAT32) if least_score else builder.tensor(-math.inf, FLOAT32)
    rows = selection.non_max_suppression(corners, classes, builder.size(limit), overlap, least)
    return builder.cast(builder.pick(rows, 1, 2), INT32)


@imports("NonMaxSuppression")
def suppression_by_attribute(boxes: Value, scores: Value, limit: Value, *, iou_threshold: float = 0.5) -> Value:
    return suppression(boxes, scores, limit, builder.tensor(iou_threshold, FLOAT32))


@imports("NonMaxSuppressionV4", results="selected_indices valid_outputs")
def counted_suppression(
    boxes: Value,
    scores: Value,
    limit: Value,
    overlap: Value,
    least_score: Value,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    taken = suppression(boxes, scores, limit, overlap, least_score)
    [count], room = taken.shape, builder.size(limit)
    if pad_to_max_output_size:
        taken = builder.narrow(builder.concat([taken, builder.full((room,), 0, INT32)], 0), 0, 0, room)
    return [taken, builder.tensor(count, INT32)]


@imports("NonMaxSuppressionV5", results="selected_indices selected_scores valid_outputs")
def soft_suppression(
    boxes: Value,
    scores: Value,
    limit: Value,
    overlap: Value,
    least_score: Value,
    sigma: Value,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    """An overlap is fatal only above the threshold, and never with a positive sigma."""
    fatal = builder.where(sigma > 0, math.inf, builder.maximum(overlap * (1 + 2**-23), 2**-126))
    positions, kept, count = soft_non_max_suppression(boxes, scores, builder.size(limit), fatal, least_score, sigma)
    if not pad_to_max_output_size:
        taken = symbols.clamp(builder.size(count), 0, kept.shape[0])
        positions, kept = (builder.narrow(x, 0, 0, taken) for x in (positions, kept))
    return [builder.cast(positions, INT32), kept, builder.cast(count, INT32)]

"""The anchors and the last stages of detectors."""

import math
from typing import Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites import detection, regions, selection
from tensorkiln.errors import ModelError
from tensorkiln.formats.mnn.table import imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT32, INT64

Floats = tuple[float, ...]
_MOST_PRIORS = 1 << 10  # at one position


def _sides(min_sizes: Floats, max_sizes: Floats, aspect_ratios: Floats, flip: bool) -> list[tuple[float, float]]:
    """The width and the height of each box of a position, in Caffe's order."""
    if len(max_sizes) not in (0, len(min_sizes)) or not 0 < len(min_sizes) * (len(aspect_ratios) + 1) <= _MOST_PRIORS:
        raise ModelError(f"{len(min_sizes)} least sizes do not fit {len(max_sizes)} greatest ones")
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sides = []
    for at, size in enumerate(min_sizes):
        sides += [(size, size), *((math.sqrt(size * larger),) * 2 for larger in max_sizes[at : at + 1])]
        sides += [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sides


@imports("PriorBox")
def prior_boxes(
    x: Value,
    picture: Value | None = None,
    *,
    min_sizes: Floats,
    max_sizes: Floats,
    aspect_ratios: Floats,
    variances: Floats,
    flip: bool,
    clip: bool,
    image_width: int,
    image_height: int,
    step_width: int,
    step_height: int,
    offset: float,
) -> Value:
    """[1, 2, boxes * 4, 1]: corners as fractions of the picture, and then their variances."""
    whole = (picture or x).shape
    width, height = (
        builder.tensor(n if n > 0 else whole[axis], FLOAT32) for n, axis in ((image_width, 3), (image_height, 2))
    )
    sides = builder.tensor(np.array(_sides(min_sizes, max_sizes, aspect_ratios, flip), FLOAT32))
    shape, parts = (*x.shape[2:], sides.shape[0]), []
    for axis, extent, step in ((1, width, step_width), (0, height, step_height)):
        centres = (builder.cast(builder.iota(shape[axis]), FLOAT32) + offset) * (
            step if step > 0 else extent / shape[axis]
        )
        parts.append(builder.along(centres / extent, axis, 3))
    parts += [builder.pick(sides, 1, 0) / width, builder.pick(sides, 1, 1) / height]
    boxes = selection.corners_from_centres(
        builder.reshape(builder.stack([builder.expand(y, shape) for y in parts], 3), (-1, 4))
    )
    spread = builder.expand(builder.tensor(np.array(variances, FLOAT32)), boxes.shape)
    return builder.reshape(builder.stack([builder.clip(boxes, 0, 1) if clip else boxes, spread], 0), (1, 2, -1, 1))


@imports("DetectionOutput", ignores=("nms_top_k",))
def caffe_detections(
    offsets: Value,
    scores: Value,
    priors: Value,
    *,
    class_count: int,
    most_overlap: float,
    keep_top_k: int,
    least_score: float,
    share_location: Literal[1],
    code_type: Literal[2],
) -> Value:
    """[1, 1, detections, 6]: the class, the score and the corners, best first. Class 0 is the background."""
    corners, variances = (builder.reshape(builder.pick(priors, 1, at), (-1, 4)) for at in (0, 1))
    lower, upper = builder.split(corners, 1, (2, 2))
    anchors = builder.concat([(lower + upper) * 0.5, upper - lower], 1)
    boxes = detection.decoded_boxes(builder.reshape(offsets, corners.shape) * variances, anchors)
    scores = builder.transpose(
        builder.split(builder.reshape(scores, (corners.shape[0], class_count)), 1, (1, class_count - 1))[1], (1, 0)
    )
    thresholds = (builder.tensor(threshold, FLOAT32) for threshold in (most_overlap, least_score))
    rows = selection.non_max_suppression(
        builder.unsqueeze(boxes, 0), builder.unsqueeze(scores, 0), keep_top_k, *thresholds
    )
    classes, chosen = (builder.pick(rows, 1, column) for column in (1, 2))
    best, order = selection.top_k(builder.gather(scores, [classes, chosen]), symbols.minimum(rows.shape[0], keep_top_k))
    labels = builder.stack([builder.cast(builder.gather(classes, order) + 1, FLOAT32), best], 1)
    return builder.unsqueeze(builder.concat([labels, builder.gather(boxes, builder.gather(chosen, order))], 1), (0, 1))


@imports("DetectionPostProcess")
def detections(
    encodings: Value,
    scores: Value,
    anchors: Value,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    detections_per_class: int,
    least_score: float,
    most_overlap: float,
    class_count: int,
    use_regular_nms: bool,
    scales: Floats,
) -> list[Value]:
    return detection.detections(
        encodings,
        scores,
        anchors,
        scales,
        num_classes=class_count,
        nms_score_threshold=least_score,
        nms_iou_threshold=most_overlap,
        max_detections=max_detections,
        max_classes_per_detection=max_classes_per_detection,
        detections_per_class=detections_per_class,
        use_regular_nms=use_regular_nms,
    )


@imports("ROIPooling", ignores=("sampling_ratio",))
def pool_regions(
    x: Value, rois: Value, *, width: int, height: int, scale: float, layout: Literal["NCHW", "NC4HW4"]
) -> Value:
    images, boxes = builder.split(builder.reshape(rois, (-1, 5)), 1, (1, 4))
    images = builder.cast(builder.squeeze(images, 1), INT64)
    return builder.channels_first(
        regions.max_pool_regions(builder.channels_last(x), images, boxes * scale, (height, width))
    )


@imports("NonMaxSuppressionV2")
def suppress(boxes: Value, scores: Value, limit: Value, most_overlap: Value, least_score: Value | None = None) -> Value:
    """The positions of the boxes that stay."""
    overlap, least = (x and builder.reshape(x, ()) for x in (most_overlap, least_score))
    assert overlap
    corners = selection.ordered_corners(builder.reshape(boxes, (1, -1, 4)))
    rows = selection.non_max_suppression(
        corners, builder.reshape(scores, (1, 1, -1)), builder.size(limit), overlap, least
    )
    return builder.cast(builder.pick(rows, 1, 2), INT32)

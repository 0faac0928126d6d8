"""The last stage of an SSD detector."""

from collections.abc import Sequence

import numpy as np

from tensorkiln import builder
from tensorkiln.composites import selection
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT32

_MOST_PLACES = 1 << 20


def detections(
    encodings: Value,
    scores: Value,
    anchors: Value,
    scales: Sequence[float],
    *,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    max_detections: int,
    max_classes_per_detection: int,
    detections_per_class: int,
    use_regular_nms: bool,
) -> list[Value]:
    """Boxes, classes and scores, with zeros in the places that are left over, and the number of detections."""
    if (encodings.rank, scores.rank, anchors.rank) != (3, 3, 2) or min(num_classes, max_classes_per_detection) < 1:
        raise ModelError(f"{encodings.type}, {scores.type} and {anchors.type} do not fit {num_classes} classes")
    [background] = builder.fixed(scores.shape[2] - num_classes)
    places = max_detections * max_classes_per_detection
    if background not in (0, 1) or not 0 <= places <= _MOST_PLACES:
        raise ModelError(f"{places} detections of {num_classes} classes cannot come from {scores.type}")
    builder.require(symbols.less_equal(4, encodings.shape[2]), "a box has {} coordinates", encodings.shape[2])
    encodings = builder.narrow(builder.squeeze(encodings, 0), 1, 0, 4)
    boxes = decoded_boxes(encodings / builder.tensor(np.array(scales), FLOAT32), anchors)
    scores = builder.narrow(builder.squeeze(scores, 0), 1, background, num_classes)

    def survivors(by_class: Value, limit: int) -> list[Value]:
        """The class and the box of each. A score may equal its threshold."""
        least = np.nextafter(np.float32(nms_score_threshold), np.float32(-np.inf))
        thresholds = (builder.tensor(threshold, FLOAT32) for threshold in (nms_iou_threshold, float(least)))
        rows = selection.non_max_suppression(
            builder.unsqueeze(boxes, 0), builder.unsqueeze(by_class, 0), limit, *thresholds
        )
        return [builder.pick(rows, 1, column) for column in (1, 2)]

    if use_regular_nms:
        classes, chosen = survivors(builder.transpose(scores, (1, 0)), detections_per_class)
        count = symbols.minimum(chosen.shape[0], max_detections)
        best, order = selection.top_k(builder.gather(scores, [chosen, classes]), count)
        found = [builder.gather(boxes, builder.gather(chosen, order)), builder.gather(classes, order), best]
    else:
        _, chosen = survivors(builder.unsqueeze(builder.reduce("maximum", scores, [1], keep=False), 0), max_detections)
        count, taken = chosen.shape[0], min(max_classes_per_detection, num_classes)
        best, classes = selection.top_k(builder.gather(scores, chosen), taken)
        repeated = builder.expand(builder.unsqueeze(builder.gather(boxes, chosen), 1), (count, taken, 4))
        found = [
            builder.reshape(filled(x, 1, max_classes_per_detection), (count * max_classes_per_detection, *x.shape[2:]))
            for x in (repeated, classes, best)
        ]
    padded = [builder.unsqueeze(filled(builder.cast(x, FLOAT32), 0, places), 0) for x in found]
    return [*padded, builder.tensor([count], FLOAT32)]


def decoded_boxes(offsets: Value, anchors: Value) -> Value:
    """Corners, from each box's shift and logarithmic size relative to its anchor's centre and sides."""
    (shift, growth), (centre, sides) = builder.split(offsets, 1, (2, 2)), builder.split(anchors, 1, (2, 2))
    return selection.corners_from_centres(builder.concat([shift * sides + centre, builder.exp(growth) * sides], 1))


def filled(x: Value, axis: int, extent: Size) -> Value:
    """With zeros behind it, up to an extent that it does not exceed."""
    missing = [symbols.maximum(extent - size, 0) if at == axis else 0 for at, size in enumerate(x.shape)]
    return builder.reshape(
        builder.pad(x, (0,) * x.rank, tuple(missing)), (*x.shape[:axis], extent, *x.shape[axis + 1 :])
    )

"""Heads with a candidate for each cell or anchor, which overlap. Only those that pass the threshold are decoded."""

from __future__ import annotations

import functools

import numpy as np

from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.model.preprocessing.detectors import ANCHORS_IN_A_CELL, YOLO_STRIDES, grid_cells
from tensorkiln.tasks.vision.heads import Candidates, Found, Reading, are_fractions, corners, sigmoid
from tensorkiln.tasks.vision.heads.extras import extra_width, with_extras

_ANCHORS = {
    "yolov5-raw": [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]],
    "yolov7-raw": [[12, 16, 19, 36, 40, 28], [36, 75, 76, 55, 72, 146], [142, 110, 192, 243, 459, 401]],
}
"""For COCO: the widths and heights at each stride."""
_SAMPLED = 61  # every so many rows show what kind of numbers a head has


def yolov8(reading: Reading) -> Found:
    """[1, 4 + classes + extras, cells], or its transpose."""
    table = reading.of_rank(3)[0][0]
    rows = table if _strides(reading, len(table)) and not _strides(reading, table.shape[1]) else table.T
    end = rows.shape[1] - extra_width(reading, rows.shape[1] - 4)
    return _decoded(reading, rows, _passing(reading, rows[:, 4:end], None), end)


def yolov5(reading: Reading) -> Found:
    """[1, 3 * cells, 5 + classes + extras]."""
    rows = reading.of_rank(3)[0][0]
    end = rows.shape[1] - extra_width(reading, rows.shape[1] - 5)
    return _decoded(reading, rows, _passing(reading, rows[:, 5:end], rows[:, 4]), end)


def yolox(reading: Reading) -> Found:
    """[1, cells, 5 + classes], with boxes in pixels or relative to their cells."""
    rows = reading.of_rank(3)[0][0]
    passing = places, classes, scores, count = _passing(reading, rows[:, 5:], rows[:, 4])
    if not are_fractions(rows[::_SAMPLED, :2]):
        if (rows[:, 4] == 1).all():
            raise reading.misfit("every cell is certain to hold an object, as with the head yolov6")
        return _decoded(reading, rows, passing, rows.shape[1])
    if not (strides := _strides(reading, len(rows))):
        raise reading.misfit(f"an input of the size {reading.canvas} does not have {len(rows)} cells")
    cells, raw = _cells(reading.canvas, strides)[places], rows[places]
    centred = np.concatenate([raw[:, :2] + cells[:, :2], np.exp(raw[:, 2:4])], 1) * cells[:, 2:]
    return Found(Candidates(corners(centred), classes, scores), count, are_overlapping=True)


def raw_grids(reading: Reading) -> Found:
    """One for each stride, before or after the sigmoid."""
    grids = sorted(reading.outputs.values(), key=lambda grid: -grid.size)
    are_logits, parts = any(grid.ravel()[::_SAMPLED].min() < -0.1 for grid in grids), []
    for grid, stride, anchors in zip(grids, YOLO_STRIDES[0], _ANCHORS[reading.head], strict=True):
        table = _by_anchor(grid[0], (-(-reading.canvas[0] // stride), -(-reading.canvas[1] // stride)))
        objects = sigmoid(table[..., 4]) if are_logits else table[..., 4]
        anchor, row, column = np.nonzero(objects >= reading.threshold)
        rows = sigmoid(table[anchor, row, column]) if are_logits else table[anchor, row, column]
        centres = (2 * rows[:, :2] - 0.5 + np.stack([column, row], 1)) * stride
        parts.append(np.hstack([centres, (2 * rows[:, 2:4]) ** 2 * np.reshape(anchors, (-1, 2))[anchor], rows[:, 4:]]))
    rows = np.vstack(parts)
    places, classes, scores, count = _passing(reading, rows[:, 5:], rows[:, 4])
    return Found(Candidates(corners(rows[places]), classes, scores), count, are_overlapping=True)


def boxes_and_scores(reading: Reading) -> Found:
    """[1, cells, 4] of corners, and [1, cells, classes]. A cell may give several classes."""
    boxes, table = sorted((array[0] for array in reading.of_rank(3)), key=lambda array: array.shape[1] != 4)
    reading.check_scores(table[::_SAMPLED])
    if are_fractions(boxes[::_SAMPLED]):
        raise reading.misfit("its boxes are not in pixels")
    places, classes = np.nonzero(table >= reading.threshold)
    return Found(Candidates(boxes[places], classes, table[places, classes]), table.shape[1], are_overlapping=True)


def _by_anchor(grid: Array, size: tuple[int, int]) -> Array:
    """[anchors, height, width, 5 + classes]."""
    if grid.ndim == 4:
        return grid
    if grid.shape[1:] == size:
        return grid.reshape(ANCHORS_IN_A_CELL, -1, *size).transpose(0, 2, 3, 1)
    return grid.reshape(*size, ANCHORS_IN_A_CELL, -1).transpose(2, 0, 1, 3)


def _passing(reading: Reading, table: Array, objects: Array | None) -> tuple[Array, Array, Array, int]:
    """The places of those that pass, their best classes and scores, and the number of classes."""
    if not table.shape[1]:
        raise reading.misfit("it has no column left for a class")
    places = np.flatnonzero((table.max(1) if objects is None else objects) >= reading.threshold)
    scores = table[places] if objects is None else table[places] * objects[places, None]
    reading.check_scores(table[::_SAMPLED])
    reading.check_scores(scores)
    return places, scores.argmax(1), scores.max(1), table.shape[1]


def _decoded(reading: Reading, rows: Array, passing: tuple[Array, Array, Array, int], end: int) -> Found:
    """The rows begin with centres and sizes, and have their extras from `end` on."""
    places, classes, scores, count = passing
    sides = reading.sides if are_fractions(rows[::_SAMPLED, :2]) else np.ones(4, FLOAT32)
    found = Found(Candidates(corners(rows[places, :4] * sides), classes, scores), count, are_overlapping=True)
    return with_extras(reading, found, rows[places, end:], sides[:2])


def _strides(reading: Reading, count: int) -> tuple[int, ...] | None:
    return next((strides for strides in YOLO_STRIDES if grid_cells(*reading.canvas, strides) == count), None)


@functools.lru_cache(8)
def _cells(canvas: tuple[int, int], strides: tuple[int, ...]) -> Array:
    """The column, the row and the stride of each."""
    tables = []
    for stride in strides:
        row, column = np.indices([-(-size // stride) for size in canvas]).reshape(2, -1)
        tables.append(np.stack([column, row, np.full_like(row, stride)], 1))
    return np.vstack(tables).astype(FLOAT32)

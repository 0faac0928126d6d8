"""The heads of detectors: how each is told from a model's outputs, and how its pictures are prepared."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tensorkiln.formats.configs import MODEL_CONFIG
from tensorkiln.ir.program import HEAD_KEY, Port
from tensorkiln.model.preprocessing.normalisations import PRESETS, Normalisation

YOLO_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (16, 32), (4, 8, 16, 32))
ANCHORS_IN_A_CELL = 3
_COCO_CLASSES = 80


@dataclass(frozen=True)
class Family:
    resize: str
    normalisation: Normalisation | None
    antialiases: bool = False
    """Whether its library resizes as Pillow does, and not as OpenCV."""


_YOLO, _UNIT = Family("letterbox", PRESETS["unit"]), PRESETS["unit"]
FAMILIES = {
    "ssd": Family("stretch", PRESETS["signed"]),
    "yolox": Family("letterbox-corner", PRESETS["raw"].ordered("bgr")),
    **dict.fromkeys(("yolov5", "yolov5-raw", "yolov7-raw", "yolov7-nms", "yolov8", "yolo26", "yolonas"), _YOLO),
    **dict.fromkeys(("yolov5-segment", "yolov8-segment", "yolov8-pose", "yolov8-obb"), _YOLO),
    **dict.fromkeys(("yolo26-segment", "yolo26-pose", "yolo26-obb"), _YOLO),
    "rtdetr-ultralytics": Family("stretch", _UNIT),
    "rtdetr": Family("stretch", _UNIT, antialiases=True),
    "dfine": Family("stretch", _UNIT, antialiases=True),
    "detr": Family("stretch", PRESETS["imagenet"], antialiases=True),
    "rfdetr": Family("stretch", PRESETS["imagenet"], antialiases=True),
}
"""By the head's name."""
_MODEL_TYPES = {"detr": "detr", "yolos": "detr", "table-transformer": "detr", "rf_detr": "rfdetr"}
_MODEL_TYPES |= dict.fromkeys(("rt_detr", "rt_detr_v2", "d_fine", "conditional_detr", "deformable_detr"), "rtdetr")
_Shape = tuple[int | str, ...]


def grid_cells(height: int, width: int, strides: Sequence[int]) -> int:
    return sum(-(-height // stride) * -(-width // stride) for stride in strides)


def possible_heads(
    outputs: Sequence[Port], size: tuple[int | str, int | str], metadata: Mapping[str, str]
) -> list[str]:
    """Those that a model with an input of this size may have. None for any other model."""
    if metadata.get(HEAD_KEY) in FAMILIES:
        return [metadata[HEAD_KEY]]
    shapes, names = [port.shape or () for port in outputs], {port.name for port in outputs}
    height, width = size
    is_fixed = isinstance(height, int) and isinstance(width, int)
    cells = {grid_cells(int(height), int(width), strides) for strides in YOLO_STRIDES} if is_fixed else set()
    if metadata.get("author") == "Ultralytics" and "task" in metadata:
        return _of_ultralytics(shapes, cells, metadata)
    ranks, boxed = sorted(map(len, shapes)), [shape for shape in shapes if len(shape) == 3 and shape[-1] == 4]
    if boxed and ranks in ([1, 2, 2, 3], [2, 2, 2, 3], [2, 2, 3]):
        return ["ssd" if 1 in ranks else "yolonas" if len(ranks) == 4 else "dfine"]
    if {"logits", "pred_boxes"} <= names or (boxed and ranks == [3, 3] and shapes[0][1] == shapes[1][1]):
        return ["yolonas"] if boxed and boxed[0][1] in cells else _of_queries(names, metadata)
    if ranks == [2] and shapes[0][1] == 7 and isinstance(shapes[0][0], str):
        return ["yolonas"] if "flat_predictions" in outputs[0].name else ["yolonas", "yolov7-nms"]
    if ranks and ranks[0] > 3:
        return ["yolov5-raw", "yolov7-raw"] if is_fixed and _are_raw_grids(shapes, int(height), int(width)) else []
    if ranks == [3, 4]:
        return [f"{head}-segment" for head in _of_table(min(shapes, key=len), cells) if f"{head}-segment" in FAMILIES]
    return _of_table(shapes[0], cells) if shapes and len(shapes[0]) == 3 else []


def _of_ultralytics(shapes: Sequence[_Shape], cells: set[int], metadata: Mapping[str, str]) -> list[str]:
    if "detr" in metadata.get("description", "").lower() or "detr" in metadata.get("head", "").lower():
        return ["rtdetr-ultralytics"]
    if not (tables := [shape for shape in shapes if len(shape) == 3]):
        return []
    is_finished = metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", "")
    is_finished |= bool(cells) and not cells.intersection(tables[0])
    head = ("yolo26" if is_finished else "yolov8") + f"-{metadata['task']}".removesuffix("-detect")
    return [head] if head in FAMILIES else []


def _of_queries(names: set[str], metadata: Mapping[str, str]) -> list[str]:
    with suppress(ValueError, LookupError, TypeError):
        return [_MODEL_TYPES[json.loads(metadata[MODEL_CONFIG])["model_type"]]]
    return ["rfdetr"] if names == {"dets", "labels"} else ["detr", "rtdetr", "rfdetr"]


def _of_table(shape: _Shape, cells: set[int]) -> list[str]:
    _, rows, columns = shape
    if isinstance(rows, int) and isinstance(columns, int):
        if columns > 5 and rows in cells:
            return ["yolox", "yolov8"] if columns == 4 + _COCO_CLASSES else ["yolox"]
        if columns > 5 and rows / ANCHORS_IN_A_CELL in cells:
            return ["yolov5"]
        if rows > 4 and columns in cells:
            return ["yolov8"]
    return ["yolo26"] if columns == 6 else []


def _are_raw_grids(shapes: Sequence[_Shape], height: int, width: int) -> bool:
    """[1, 3 * (5 + classes), h, w], that with its channels last, or [1, 3, h, w, 5 + classes], for three strides."""
    found = set()
    for shape in shapes:
        for stride in YOLO_STRIDES[0]:
            grid = -(-height // stride), -(-width // stride)
            rest = shape[1:2] + shape[4:] if shape[2:4] == grid else shape[3:] if shape[1:3] == grid else ()
            match rest:
                case (3, int(count)) if count > 5:
                    found.add((stride, count))
                case (int(channels),) if channels % ANCHORS_IN_A_CELL == 0 and channels > 5 * ANCHORS_IN_A_CELL:
                    found.add((stride, channels // ANCHORS_IN_A_CELL))
    return len(shapes) == len(found) == 3 and len({count for _, count in found}) == 1

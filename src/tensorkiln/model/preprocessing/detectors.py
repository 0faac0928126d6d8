"""The heads of detectors: how each is told from a model's outputs, and how its pictures are prepared."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from tensorkiln.formats.configs import MODEL_CONFIG
from tensorkiln.ir.program import HEAD_KEY, Port
from tensorkiln.model.preprocessing.normalisations import PRESETS, Normalisation

YOLO_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (16, 32), (4, 8, 16, 32))
ANCHORS_IN_A_CELL = 3
OVERLAP = 0.45
RFDETR_KEY = "rfdetr_inference"
_COCO_CLASSES = 80
_YOLOS_PATCH = 16


@dataclass(frozen=True)
class Resampling:
    """A trained DETR moves a box by several pixels for one more column, or for pixels that are not rounded."""

    antialiases: bool = True
    """As Pillow does, and OpenCV does not."""
    rounds: bool = False
    """As Pillow does: to bytes, after the horizontal pass and again after the vertical one."""
    multiple: int | None = None
    """A side that follows the picture's proportions is cut down to a multiple of this, or else rounded."""


@dataclass(frozen=True)
class Family:
    """What a head's library does before and after a run."""

    resize: str
    normalisation: Normalisation | None
    resampling: Resampling = Resampling(antialiases=False)
    overlap: float = OVERLAP
    way_back: Literal["exact", "one scale", "centred"] = "exact"
    """From a letterbox to the picture. The second ignores that a side was rounded, and the third that its place was."""


_UNIT, _PILLOW = PRESETS["unit"], Resampling(rounds=True)
_YOLO, _YOLOV5 = Family("letterbox", _UNIT), Family("letterbox", _UNIT, way_back="centred")
FAMILIES = {
    "ssd": Family("stretch", PRESETS["signed"]),
    "yolox": Family(
        "letterbox-corner", PRESETS["raw"].ordered("bgr"), Resampling(False, multiple=1), way_back="one scale"
    ),
    **dict.fromkeys(("yolov5", "yolov5-segment", "yolov5-raw", "yolov6", "yolov7-raw", "yolov7-nms"), _YOLOV5),
    **{head + task: _YOLO for head in ("yolov8", "yolo26") for task in ("", "-segment", "-pose", "-obb")},
    "yolonas": Family("letterbox", _UNIT, overlap=0.7, way_back="one scale"),
    "rtdetr-ultralytics": Family("stretch", _UNIT),
    **dict.fromkeys(("rtdetr", "dfine"), Family("stretch", _UNIT, _PILLOW)),
    **dict.fromkeys(("detr", "deformable-detr"), Family("stretch", PRESETS["imagenet"], replace(_PILLOW, multiple=1))),
    **dict.fromkeys(("rfdetr", "rfdetr-segment"), Family("stretch", PRESETS["imagenet"], Resampling())),
}
"""By the head's name."""
_MODEL_TYPES = {"detr": "detr", "yolos": "detr", "table-transformer": "detr", "rf_detr": "rfdetr"}
_MODEL_TYPES |= dict.fromkeys(("rt_detr", "rt_detr_v2", "d_fine"), "rtdetr")
_MODEL_TYPES |= dict.fromkeys(("conditional_detr", "deformable_detr", "dab-detr"), "deformable-detr")
_Shape = tuple[int | str, ...]


def family_of(head: str, metadata: Mapping[str, str]) -> Family:
    """With what differs among the libraries, and the versions, that share the head."""
    family = FAMILIES[head]
    if _is_ultralytics(metadata):
        return replace(family, overlap=0.7)
    if _entry(metadata, RFDETR_KEY, "resize_antialias") is False:
        return replace(family, resampling=Resampling(antialiases=False))
    if _entry(metadata, MODEL_CONFIG, "model_type") == "yolos":
        return replace(family, resampling=replace(_PILLOW, multiple=_YOLOS_PATCH))
    return family


def _is_ultralytics(metadata: Mapping[str, str]) -> bool:
    return metadata.get("author") == "Ultralytics" and "task" in metadata


def _entry(metadata: Mapping[str, str], key: str, name: str) -> object:
    with suppress(ValueError, LookupError, RecursionError, TypeError):
        return json.loads(metadata[key])[name]
    return None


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
    if _is_ultralytics(metadata):
        return _of_ultralytics(shapes, cells, metadata)
    ranks, boxed = sorted(map(len, shapes)), [shape for shape in shapes if len(shape) == 3 and shape[-1] == 4]
    if boxed and ranks in ([1, 2, 2, 3], [2, 2, 2, 3]):
        return ["ssd" if 1 in ranks else "yolonas"]
    if ranks == [2, 2, 3]:  # many give boxes, classes and scores, each in its own units and order
        return ["dfine"] if names == {"labels", "boxes", "scores"} else []
    if {"logits", "pred_boxes"} <= names or {"dets", "labels"} <= names:
        return _of_queries(names, ranks, metadata)
    if boxed and ranks == [3, 3] and shapes[0][1] == shapes[1][1]:
        return ["yolonas"] if boxed[0][1] in cells else _of_queries(names, ranks, metadata)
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


def _of_queries(names: set[str], ranks: Sequence[int], metadata: Mapping[str, str]) -> list[str]:
    if {"dets", "labels"} <= names:  # MMDeploy has these names for a list of boxes, and one of classes
        return ["rfdetr"] if ranks == [3, 3] else ["rfdetr-segment"] if "masks" in names and ranks == [3, 3, 4] else []
    head = _MODEL_TYPES.get(str(_entry(metadata, MODEL_CONFIG, "model_type")))
    return [head] if head else ["detr", "rtdetr", "rfdetr"]


def _of_table(shape: _Shape, cells: set[int]) -> list[str]:
    _, rows, columns = shape
    if isinstance(rows, int) and isinstance(columns, int):
        if columns > 5 and rows in cells:
            return ["yolox", "yolov8"] if columns == 4 + _COCO_CLASSES else ["yolox"]
        if columns > 5 and rows / ANCHORS_IN_A_CELL in cells:
            return ["yolov5"]
        if rows > 4 and columns in cells:
            return ["yolov8"]
    return ["yolo26"] if columns == 6 and (cells or isinstance(rows, int)) else []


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

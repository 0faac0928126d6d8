"""The answers are those of `predict` on the exported file."""

from pathlib import Path

import torch
from ultralytics import RTDETR, YOLO, settings
from ultralytics.nn import tasks

from support.vision_libraries.weights import NAMES, enliven, examples

settings.update(sync=False)

_MODELS = {
    "detect": tasks.DetectionModel,
    "seg": tasks.SegmentationModel,
    "pose": tasks.PoseModel,
    "obb": tasks.OBBModel,
    "cls": tasks.ClassificationModel,
}
_WIDE = ("yolo11", "yolo11-nms", "yolo26-end2end", "yolo11-seg", "yolo11-pose-nms", "yolo26-pose-end2end", "yolo11-obb")
_TALL = ("yolo11-pose", "yolo11-seg-nms", "yolo26-obb-end2end")


def export(name):
    family, *words = name.split("-")
    task = next((word for word in words if word in _MODELS), "detect")
    size = (128, 192) if name in _WIDE else (192, 128) if name in _TALL else (160, 160)
    names = NAMES[: 1 if task == "pose" else 2 if "two" in words else None]
    if family == "rtdetr":
        kind, file, build = RTDETR, "rtdetr-l.yaml", tasks.RTDETRDetectionModel
    else:
        kind, file, build = YOLO, f"{family}n{'' if task == 'detect' else '-' + task}.yaml", _MODELS[task]
    owner = kind(file)
    options = {"data_kpt_shape": (5, 2)} if "flat" in words else {}
    model = build(file, nc=len(names), verbose=False, **options)
    model.args, model.task, model.names = owner.model.args, owner.task, dict(enumerate(names))
    owner.model = model
    batch = examples(size, is_letterboxed=family != "rtdetr" and task != "cls")
    head = model.model[-1]
    enliven(model, lambda: model(batch), _targets(head), [head.proto.cv3.bn] if task == "seg" else [])
    nms = True if "nms" in words else False if "end2end" in words else None
    Path(owner.export(format="onnx", imgsz=size, dynamic="dynamic" in words, nms=nms)).rename("model.onnx")
    loaded = YOLO("model.onnx", task=owner.task)
    return lambda picture: _answer(loaded.predict(picture, imgsz=size, rect=False, retina_masks=True)[0])


def _targets(head):
    if hasattr(head, "linear"):
        return {head.linear: (0, 0.5)}
    if hasattr(head, "dec_score_head"):
        return {head.dec_score_head[-1]: (-3.5, 1), head.dec_bbox_head[-1].layers[-1]: (0.3, 0.3)}
    ends = {
        "cv2": (-0.5 * torch.arange(head.reg_max).repeat(4), 0.5) if head.reg_max > 1 else (2, 0.4),
        "cv3": (-3.2 if head.nc > 2 else -2.6, 1),
        "cv4": (0, 0.3),
        "cv4_kpts": (0, 0.3),
    }
    targets = {}
    for name, target in ends.items():
        for branch in [*getattr(head, name, ()), *getattr(head, f"one2one_{name}", ())]:
            last = list(branch.modules())[-1]
            if isinstance(last, torch.nn.Conv2d):
                targets[last] = target
    return targets


def _answer(result):
    if result.probs is not None:
        found = {"classes": result.probs.top5, "scores": result.probs.top5conf}
    elif result.obb is not None:
        found = {"corners": result.obb.xyxyxyxy, "boxes": result.obb.xyxy}
        found |= {"classes": result.obb.cls, "scores": result.obb.conf}
    else:
        found = {"boxes": result.boxes.xyxy, "classes": result.boxes.cls, "scores": result.boxes.conf}
    if result.masks is not None:
        found["masks"] = result.masks.data.bool()
    if result.keypoints is not None:
        found["keypoints"] = result.keypoints.data
    return found | {"labels": [result.names[int(index)] for index in found["classes"]]}

"""Detectors and classifiers as their own libraries export them, with those libraries' answers for some photos.

The libraries patch each other and `sys.path`, so each runs in a process of its own:

    python -m support.vision_libraries FOLDER NAME...

writes FOLDER/NAME/model.onnx, the files that lie beside it, and answers.npz. Only DETR has trained weights.
"""

import os
import subprocess
import sys

import numpy as np
from PIL import Image

from support.paths import SHARED, TESTS

EXPORTS = {
    "ultralytics": [
        *("yolov8", "yolo11", "yolo11-dynamic", "yolo11-nms", "yolo11-two-classes", "yolo26", "yolo26-end2end"),
        *("yolov10-end2end", "rtdetr"),
        *("yolo11-seg", "yolo11-seg-dynamic", "yolo11-seg-nms", "yolo26-seg-end2end"),
        *("yolo11-pose", "yolo11-pose-nms", "yolo11-pose-flat", "yolo26-pose-end2end"),
        *("yolo11-obb", "yolo11-obb-nms", "yolo26-obb-end2end", "yolo11-cls"),
    ],
    "transformers": ["hub-detr", "hub-rtdetr", "hub-dfine", "hub-yolos", "hub-conditional-detr"],
    "rfdetr": ["rfdetr", "rfdetr-seg"],
    "yolov5": ["yolov5", "yolov5-dynamic", "yolov5-seg", "yolov5-raw"],
    "yolov7": ["yolov7-grid", "yolov7-raw", "yolov7-nms"],
    "super_gradients": ["yolonas-batch", "yolonas-flat", "yolonas-raw"],
    "trolo": ["dfine"],
}
"""By the package that makes them."""
PHOTOS = ("landscape", "portrait")
QUIET = {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLOv5_AUTOINSTALL": "false",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "WANDB_MODE": "disabled",
    "CRASH_HANDLER": "FALSE",
    "UPLOAD_LOGS": "FALSE",
}
"""No analytics, no check for updates, and no installation."""


def photo(name):
    if name == "landscape":
        return Image.open(SHARED / "zoo/media/chelsea.png").convert("RGB")
    return Image.open(SHARED / "zoo/media/astronaut.png").convert("RGB").crop((60, 0, 401, 512))


def package_of(name):
    return next(package for package, names in EXPORTS.items() if name in names)


def exported(name, root):
    """The folder of that export, which is made unless it is there."""
    if not (root / name / "answers.npz").exists():
        paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", __name__, str(root), name]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
    return root / name


def answers(folder, photo_name):
    """`boxes`, `scores` and `classes`, and where there are any `labels`, `keypoints`, `masks` and `corners`."""
    with np.load(folder / "answers.npz") as arrays:
        return {key.split(".")[1]: arrays[key] for key in arrays if key.startswith(f"{photo_name}.")}

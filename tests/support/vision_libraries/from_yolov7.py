"""The steps of export.py, which is a script, and of detect.py. The package has no configurations: this one is small."""

import torch
from yolov7.models.experimental import End2End
from yolov7.models.yolo import Model
from yolov7.utils import general
from yolov7.utils.datasets import letterbox

from support.vision_libraries.weights import (
    NAMES,
    anchored_targets,
    enliven,
    examples,
    letterboxed,
    table,
    use_torchscript_exporter,
)

use_torchscript_exporter()

_CONFIG = {
    "nc": len(NAMES),
    "depth_multiple": 1,
    "width_multiple": 1,
    "anchors": [[12, 16, 19, 36, 40, 28], [36, 75, 76, 55, 72, 146], [142, 110, 192, 243, 459, 401]],
    "backbone": [[-1, 1, "Conv", [channels, 3, 2]] for channels in (16, 32, 48, 64, 96)],
    "head": [[[2, 3, 4], 1, "Detect", ["nc", "anchors"]]],
}


def export(name):
    model, size = Model(_CONFIG), (160, 160) if name == "yolov7-grid" else (128, 192)
    head, batch = model.model[-1], examples(size)
    enliven(model, lambda: model(batch), anchored_targets(head, len(NAMES)))
    model.fuse()
    head.export, head.concat = name == "yolov7-raw", name == "yolov7-grid"
    whole = End2End(model, 100, 0.45, 0.25, 640, n_classes=len(NAMES)) if name == "yolov7-nms" else model
    torch.onnx.export(whole, batch[:1], "model.onnx", opset_version=12, input_names=["images"], output_names=["output"])
    head.export = head.concat = head.end2end = False
    model.eval()

    def predict(picture):
        pixels = letterboxed(letterbox, picture, size)
        [rows] = general.non_max_suppression(model(pixels)[0])
        general.scale_coords(size, rows[:, :4], picture.size[::-1])
        return table(rows)

    return predict

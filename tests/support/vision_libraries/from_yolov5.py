"""The answers are found as detect.py and segment/predict.py find them."""

import importlib
from pathlib import Path

import torch
import ultralytics
import yolov5
from yolov5.models.yolo import DetectionModel, SegmentationModel
from yolov5.utils import general
from yolov5.utils.augmentations import letterbox
from yolov5.utils.segment.general import process_mask_native

from support.vision_libraries.weights import (
    NAMES,
    anchored_targets,
    enliven,
    examples,
    letterboxed,
    table,
    use_torchscript_exporter,
)

ultralytics.settings.update(sync=False)
use_torchscript_exporter()


def export(name):
    is_segmenting, size = name == "yolov5-seg", (160, 160) if name in ("yolov5-dynamic", "yolov5-raw") else (128, 192)
    kind, file = (SegmentationModel, "segment/yolov5n-seg.yaml") if is_segmenting else (DetectionModel, "yolov5n.yaml")
    model = kind(str(Path(yolov5.__file__).parent / "models" / file), nc=len(NAMES))
    model.names, head, batch = dict(enumerate(NAMES)), model.model[-1], examples(size)
    enliven(
        model, lambda: model(batch), anchored_targets(head, len(NAMES)), [head.proto.cv3.bn] if is_segmenting else []
    )
    model.fuse()
    head.export, head.inplace, head.dynamic = True, False, name == "yolov5-dynamic"
    model(batch[:1])
    if name == "yolov5-raw":  # as it is cut for Rockchip's accelerators, which is also what Frigate takes
        head.forward = lambda maps: [layer(x).sigmoid() for layer, x in zip(head.m, maps, strict=True)]
        torch.onnx.export(model, batch[:1], "model.onnx", input_names=["images"], opset_version=12)
        del head.forward
    else:
        importlib.import_module("yolov5.export").export_onnx(model, batch[:1], Path("model"), 17, head.dynamic, False)
    size = (640, 640) if head.dynamic else size

    def predict(picture):
        pixels = letterboxed(letterbox, picture, size)
        rows, *prototypes = model(pixels)
        [rows] = general.non_max_suppression(rows, max_det=1000, nm=head.no - 5 - len(NAMES))
        found = {} if name == "yolov5-raw" else {"labels": [NAMES[int(index)] for index in rows[:, 5]]}
        general.scale_boxes(size, rows[:, :4], picture.size[::-1])
        if is_segmenting:  # enlarged first, since the library cuts the padding off in whole cells
            planes = torch.nn.functional.interpolate(prototypes[0], scale_factor=16, mode="bilinear")[0]
            found["masks"] = process_mask_native(planes, rows[:, 6:], rows[:, :4], picture.size[::-1]).bool()
        return table(rows) | found

    return predict

"""YOLO-NAS."""

import numpy as np
from super_gradients.conversion import DetectionOutputFormatMode
from super_gradients.training import models, processing

from support.vision_libraries.weights import NAMES, enliven, examples, use_torchscript_exporter

use_torchscript_exporter()


def export(name):
    model, size = models.get("yolo_nas_s", num_classes=len(NAMES)), (160, 160)
    steps = [
        processing.DetectionLongestMaxSizeRescale(size),
        processing.DetectionCenterPadding(size, 114),
        processing.StandardizeImage(255.0),
        processing.ImagePermute((2, 0, 1)),
    ]
    model.set_dataset_processing_params(NAMES, processing.ComposeProcessing(steps), iou=0.7, conf=0.25)
    heads, batch = [model.heads.head1, model.heads.head2, model.heads.head3], examples(size)
    targets = {head.cls_pred: (-3.2, 1) for head in heads} | {head.reg_pred: (0, 1) for head in heads}
    enliven(model, lambda: model(batch), targets)
    kind = DetectionOutputFormatMode.FLAT_FORMAT if name == "yolonas-flat" else DetectionOutputFormatMode.BATCH_FORMAT
    options = {"postprocessing": name != "yolonas-raw", "output_predictions_format": kind, "onnx_simplify": False}
    model.export("model.onnx", input_image_shape=size, onnx_export_kwargs={"opset_version": 17}, **options)

    def predict(picture):
        found = model.predict(np.asarray(picture), fp16=False).prediction
        return {"boxes": found.bboxes_xyxy, "scores": found.confidence, "classes": found.labels}

    return predict

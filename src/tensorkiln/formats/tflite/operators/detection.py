"""The last stage of an SSD detector."""

from tensorkiln.composites import detection
from tensorkiln.formats.tflite.operators.convolutions import require_real
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir.graph import Value


@imports(
    "TFLite_Detection_PostProcess",
    custom=True,
    ignores=("_output_quantized", "_output_types", "_output_shapes", "_support_output_type_float_in_quantized_op"),
)
def detections(
    encodings: Value,
    scores: Value,
    anchors: Value,
    *,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    max_detections: int,
    max_classes_per_detection: int,
    detections_per_class: int = 100,
    use_regular_nms: int = 0,
) -> list[Value]:
    require_real(encodings, scores, anchors)
    return detection.detections(
        encodings,
        scores,
        anchors,
        (y_scale, x_scale, h_scale, w_scale),
        num_classes=num_classes,
        nms_score_threshold=nms_score_threshold,
        nms_iou_threshold=nms_iou_threshold,
        max_detections=max_detections,
        max_classes_per_detection=max_classes_per_detection,
        detections_per_class=detections_per_class,
        use_regular_nms=bool(use_regular_nms),
    )

"""Roboflow's package."""

from pathlib import Path

import rfdetr

from support.vision_libraries.weights import NAMES, enliven, examples


def export(name):
    kind, side = (rfdetr.RFDETRSegNano, 144) if name == "rfdetr-seg" else (rfdetr.RFDETRNano, 192)
    small = {"resolution": side, "num_queries": 100, "num_select": 100}
    owner = kind(pretrain_weights=None, num_classes=len(NAMES), device="cpu", **small)
    owner.model.class_names, model = NAMES, owner.model.model
    for weights in (model.query_feat.weight, model.refpoint_embed.weight):
        weights.normal_(std=0.3)
    batch = (examples((side, side), is_letterboxed=False) - 0.45) / 0.225
    targets = {model.class_embed: ([-3] * len(NAMES) + [-9], 1), model.bbox_embed.layers[-1]: (0.3, 0.3)}
    enliven(model, lambda: model(batch), targets)
    Path(owner.export(".", verbose=False)).rename("model.onnx")

    def predict(picture):
        found = owner.predict(picture, threshold=0.25)
        answer = {"boxes": found.xyxy, "scores": found.confidence, "classes": found.class_id}
        answer["labels"] = list(found.data["class_name"])
        return answer if found.mask is None else answer | {"masks": found.mask}

    return predict

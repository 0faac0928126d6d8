"""As on the hub: the inputs and outputs of Optimum's exports, beside config.json and preprocessor_config.json."""

import torch
import transformers

from support.vision_libraries.weights import NAMES, enliven, examples

DETR = "facebook/detr-resnet-50"
_LABELS = {"id2label": dict(enumerate(NAMES)), "label2id": {name: index for index, name in enumerate(NAMES)}}
_RESNET = {"embedding_size": 16, "hidden_sizes": [16, 32, 64, 128], "depths": [1] * 4, "layer_type": "basic"}


class _Exported(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        outputs = self.model(*inputs)
        return outputs.logits, outputs.pred_boxes


def export(name):
    model, processor = _trained() if name == "hub-detr" else _random(name)
    model.config.save_pretrained(".")
    processor.save_pretrained(".")
    is_open = name in ("hub-detr", "hub-yolos")
    inputs = {"pixel_values": examples((160, 192))[:1] if is_open else examples(_size(processor))[:1]}
    axes = {"pixel_values": {0: "batch_size"} | ({2: "height", 3: "width"} if is_open else {})}
    if name == "hub-detr":  # as Optimum exports it
        inputs["pixel_mask"], axes["pixel_mask"] = torch.ones(1, 64, 64, dtype=torch.int64), {0: "batch_size"}
    options = {"input_names": list(inputs), "output_names": ["logits", "pred_boxes"], "dynamic_axes": axes}
    torch.onnx.export(_Exported(model).eval(), tuple(inputs.values()), "model.onnx", dynamo=False, **options)

    def predict(picture):
        outputs = model(**processor(picture, return_tensors="pt"))
        [found] = processor.post_process_object_detection(outputs, 0.25, [picture.size[::-1]])
        labels = [model.config.id2label[index] for index in found["labels"].tolist()]
        return {"boxes": found["boxes"], "scores": found["scores"], "classes": found["labels"], "labels": labels}

    return predict


def _size(processor):
    return processor.size["height"], processor.size["width"]


def _trained():
    model = transformers.DetrForObjectDetection.from_pretrained(DETR, attn_implementation="eager")
    return model.eval(), transformers.AutoImageProcessor.from_pretrained(DETR)


def _random(name):
    size = {"height": 160, "width": 192 if name == "hub-rtdetr" else 160}
    if name == "hub-yolos":
        small = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 96}
        config = transformers.YolosConfig(image_size=list(size.values()), initializer_range=0.1, **small, **_LABELS)
        model = transformers.YolosForObjectDetection(config)
        processor = transformers.YolosImageProcessor(size={"shortest_edge": 160, "longest_edge": 320})
        model.vit.embeddings.detection_tokens.normal_()
        targets = {model.class_labels_classifier.layers[-1]: ([0] * len(NAMES) + [2], 1)}
        targets[model.bbox_predictor.layers[-1]] = ([0, 0, -1, -1], 0.6)
    elif name == "hub-conditional-detr":
        backbone = transformers.ResNetConfig(out_features=["stage4"], **_RESNET)
        small = {"encoder_layers": 1, "decoder_layers": 1, "num_queries": 100, "init_std": 0.05}
        config = transformers.ConditionalDetrConfig(backbone_config=backbone, **small, **_LABELS)
        model = transformers.ConditionalDetrForObjectDetection(config)
        processor = transformers.ConditionalDetrImageProcessor(size=size)
        model.model.query_position_embeddings.weight.normal_()
        targets = {model.class_labels_classifier: (-3, 1), model.bbox_predictor.layers[-1]: ([0, 0, -1, -1], 0.6)}
    else:
        backbone = transformers.RTDetrResNetConfig(out_indices=[2, 3, 4], **_RESNET)
        small = {"encoder_in_channels": [32, 64, 128], "decoder_layers": 2, "num_queries": 100}
        kind = transformers.RTDetrConfig if name == "hub-rtdetr" else transformers.DFineConfig
        model = transformers.AutoModelForObjectDetection.from_config(kind(backbone_config=backbone, **small, **_LABELS))
        processor, decoder = transformers.RTDetrImageProcessor(size=size), model.model.decoder
        targets = {decoder.class_embed[-1]: (-3, 1), decoder.bbox_embed[-1].layers[-1]: (0.3, 0.3)}
    batch = examples(tuple(size.values()), is_letterboxed=False)
    batch = (batch - 0.45) / 0.225 if processor.do_normalize else batch
    enliven(model, lambda: model(batch), targets)
    return model, processor

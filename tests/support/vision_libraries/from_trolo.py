"""D-FINE's own model and postprocessor, which trolo packages. The package lacks the script that exports the two."""

from pathlib import Path

import torch
import trolo
from torchvision import transforms
from trolo.loaders import YAMLConfig

from support.vision_libraries.weights import NAMES, enliven, examples


class _Deployed(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model, self.postprocessor = config.model.deploy(), config.postprocessor.deploy()

    def forward(self, images, sizes):
        return self.postprocessor(self.model(images), sizes)


def export(_):
    size, file = (256, 320), Path(trolo.__file__).parent / "configs/yaml/dfine/dfine_n.yml"
    config = YAMLConfig(str(file), num_classes=len(NAMES), eval_spatial_size=list(size), HGNetv2={"pretrained": False})
    decoder, batch = config.model.decoder, examples(size, is_letterboxed=False)
    targets = {decoder.dec_score_head[-1]: (-3.5, 1), decoder.dec_bbox_head[-1].layers[-1]: (0, 0.5)}
    enliven(config.model, lambda: config.model(batch), targets)
    model = _Deployed(config).eval()
    inputs = {"images": batch[:1], "orig_target_sizes": torch.tensor([size])}
    options = {"input_names": list(inputs), "output_names": ["labels", "boxes", "scores"], "opset_version": 16}
    axes = {name: {0: "N"} for name in inputs}
    torch.onnx.export(model, tuple(inputs.values()), "model.onnx", dynamic_axes=axes, dynamo=False, **options)

    def predict(picture):
        pixels = transforms.ToTensor()(transforms.Resize(size)(picture))
        classes, boxes, scores = model(pixels[None], torch.tensor([picture.size]))
        return {"boxes": boxes[scores > 0.25], "scores": scores[scores > 0.25], "classes": classes[scores > 0.25]}

    return predict

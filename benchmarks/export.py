"""Exports an image classifier of the Hugging Face hub to ONNX, for one image of 224 x 224 pixels."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForImageClassification


def export(repository: str, destination: Path) -> None:
    classifier = AutoModelForImageClassification.from_pretrained(repository).eval()
    program = torch.onnx.export(
        classifier, kwargs={"pixel_values": torch.zeros(1, 3, 224, 224)}, output_names=["logits"], verbose=False
    )
    destination.parent.mkdir(parents=True, exist_ok=True)
    draft = destination.with_suffix(".partial.onnx")
    program.save(draft, external_data=False)
    draft.replace(destination)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))

"""Trains the handwritten-digit classifier that `tensorkiln demo` runs, and exports it to ONNX.

    pip install torch onnxscript scikit-learn
    python examples/train_digits.py src/tensorkiln/cli/digits.onnx

The data is scikit-learn's bundled part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0): 1,797 images of 8 x 8 pixels.
"""

import argparse
from pathlib import Path

import onnx
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

SEED, EPOCHS, BATCH = 0, 40, 64
FULL_INK = 16
CREDIT = (
    "Classifies 8 x 8 handwritten digits (0 is paper, 1 is ink). Trained on Optical Recognition of Handwritten "
    "Digits by E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0."
)


def make_network() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 2 * 2, 10))


def distorted(images: torch.Tensor) -> torch.Tensor:
    """Each image slightly moved, stretched and slanted."""
    transforms = torch.eye(2, 3) + 0.08 * torch.randn(len(images), 2, 3)
    grid = nn.functional.affine_grid(transforms, images.shape, align_corners=False)
    return nn.functional.grid_sample(images, grid, align_corners=False)


def train(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    optimiser = torch.optim.AdamW(network.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(distorted(images[chosen])), labels[chosen]).backward()
            optimiser.step()
        schedule.step()
    network.eval()


def export(network: nn.Module, example: torch.Tensor) -> onnx.ModelProto:
    model = torch.onnx.export(
        nn.Sequential(network, nn.Softmax(dim=1)).eval(),
        (example,),
        input_names=["images"],
        output_names=["probabilities"],
        dynamic_shapes=({0: "batch"},),
        opset_version=18,
        verbose=False,
    ).model_proto
    graph = model.graph
    # The exporter's metadata holds stack traces, with the paths of the machine that it ran on.
    for item in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        item.ClearField("metadata_props")
    graph.ClearField("value_info")
    model.doc_string = CREDIT
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="where to write the ONNX model")
    output = parser.parse_args().output
    torch.manual_seed(SEED)
    torch.set_num_threads(1)

    digits = load_digits()
    images = torch.tensor(digits.images / FULL_INK, dtype=torch.float32).unsqueeze(1)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, torch.tensor(digits.target), test_size=0.2, random_state=SEED, stratify=digits.target
    )
    network = make_network()
    train(network, train_images, train_labels)
    right = int((network(test_images).argmax(dim=1) == test_labels).sum())
    print(f"held-out accuracy: {right} of {len(test_labels)} ({right / len(test_labels):.1%})")

    onnx.save(export(network, test_images), output)
    print(f"wrote {output} ({output.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()

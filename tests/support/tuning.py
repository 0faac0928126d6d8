"""Tiny pretrained models, and examples of classes that they can tell apart."""

import numpy as np
from onnx.helper import make_node
from PIL import Image

from support.onnx_models import make_model

SIDE, WIDTH = 8, 12
COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (210, 50, 40)}
_POOL = [make_node("GlobalAveragePool", ["map"], ["pooled"]), make_node("Flatten", ["pooled"], ["flat"])]
_DENSE = make_node("Gemm", ["flat", "dense", "biases"], ["y"], "classifier")
HEADS = {
    "dense": [*_POOL, _DENSE],
    "convolution": [
        make_node("Conv", ["map", "pointwise"], ["votes"]),
        make_node("GlobalAveragePool", ["votes"], ["means"]),
        make_node("Softmax", ["means"], ["y"], axis=1),
    ],
    "token": [
        make_node("Reshape", ["map", "rows"], ["columns"]),
        make_node("Transpose", ["columns"], ["tokens"], perm=[0, 2, 1]),
        make_node("MatMul", ["tokens", "square"], ["queries"], "queries"),
        make_node("MatMul", ["queries", "columns"], ["scores"]),
        make_node("Softmax", ["scores"], ["shares"]),
        make_node("MatMul", ["shares", "tokens"], ["mixed"]),
        make_node("LayerNormalization", ["mixed", "gains"], ["normed"]),
        make_node("Gather", ["normed", "first"], ["flat"], axis=1),
        _DENSE,
    ],
    "sorting": [
        *_POOL[:1],
        make_node("Flatten", ["pooled"], ["all"]),
        make_node("TopK", ["all", "width"], ["flat", "at"], "sort"),
        _DENSE,
    ],
}


def convolutional(head="dense", open_axes=(0,)):
    """From pictures in the range 0 to 1, by way of the tensor `map`."""
    random = np.random.default_rng(0)
    shapes = {"early": (6, 3, 3, 3), "late": (WIDTH, 6, 3, 3), "offsets": WIDTH, "dense": (WIDTH, 5), "biases": 5}
    shapes |= {"pointwise": (5, WIDTH, 1, 1), "square": (WIDTH, WIDTH), "gains": WIDTH}
    constants = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    constants |= {"rows": np.array([1, WIDTH, -1]), "first": np.array(0), "width": np.array([WIDTH])}
    nodes = [
        make_node("Conv", ["x", "early"], ["a"], "early", pads=[1] * 4, strides=[2, 2]),
        make_node("Relu", ["a"], ["b"]),
        make_node("Conv", ["b", "late", "offsets"], ["c"], "late", pads=[1] * 4),
        make_node("Relu", ["c"], ["map"]),
        *HEADS[head],
    ]
    used = {name: array for name, array in constants.items() if any(name in node.input for node in nodes)}
    feeds = {"x": np.zeros((1, 3, SIDE, SIDE), np.float32)}
    return make_model(nodes, feeds, ["y"], used, open_axes={"x": () if head == "token" else open_axes})


def picture(colour, seed):
    noise = np.random.default_rng(seed).normal(0, 12, (12, 16, 3))
    return Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8))


def write_pictures(folder, count=8, colours=COLOURS):
    for label, colour in colours.items():
        (folder / label).mkdir(parents=True)
        for number in range(count):
            picture(colour, [number, *label.encode()]).save(folder / label / f"{number}.png")
    return folder

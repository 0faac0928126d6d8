"""Tiny detectors of 32x32 pictures, whose outputs are given."""

import numpy as np
from onnx.helper import make_node
from PIL import Image

from support.onnx_models import make_model

SIDE, CELLS = 32, 21
PICTURE = np.zeros((1, 3, SIDE, SIDE), np.float32)


def table(*rows, columns=6):
    """YOLOv8's output, from rows of a centre, a size, the classes' scores and any extras."""
    cells = np.zeros((CELLS, columns), np.float32)
    cells[:, :4] = 30, 30, 2, 2
    cells[: len(rows)] = np.reshape(rows, (-1, columns))
    return cells.T[None].copy()


def detector(cells, *, is_coarse=False, kept=None, **others):
    """With `kept`, it lists so many of its best cells as YOLO26 does. `others` are further outputs."""
    constants = {"zero": np.float32(0), "step": np.float32(1), "code": np.uint8(0), "cells": cells}
    constants |= {f"{name}_values": array for name, array in others.items()}
    nodes = [make_node("ReduceMax", ["x"], ["top"], keepdims=0)]
    if is_coarse:
        nodes += [make_node("QuantizeLinear", ["top", "step", "code"], ["byte"])]
        nodes += [make_node("DequantizeLinear", ["byte", "step", "code"], ["rounded"])]
    nodes += [make_node("Mul", [nodes[-1].output[0], "zero"], ["nothing"])]
    nodes += [make_node("Add", ["cells", "nothing"], ["candidates" if kept else "y"], name="head")]
    nodes += [make_node("Add", [f"{name}_values", "nothing"], [name]) for name in others]
    if kept:
        constants |= {"first": np.int64(0), "score": np.int64(4), "kept": np.array([kept])}
        nodes += [
            make_node("Gather", ["candidates", "first"], ["rows"]),
            make_node("Gather", ["rows", "score"], ["scores"], axis=1),
            make_node("TopK", ["scores", "kept"], ["best", "order"]),
            make_node("Gather", ["candidates", "order"], ["y"], axis=1),
        ]
    return make_model(nodes, {"x": PICTURE}, ["y", *others], constants)


def write_photos(folder, count):
    folder.mkdir()
    for number in range(count):
        blocks = np.random.default_rng(number).integers(0, 256, (3, 4, 3), np.uint8)
        Image.fromarray(blocks).resize((48, 36)).save(folder / f"{number}.png")

"""Small models for pictures and sound, and the zoo's real ones where it is beside the checkout."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from PIL import Image

from support.onnx_models import make_model
from support.paths import SHARED
from tensorkiln.cli import main

ZOO = SHARED / "zoo"
MEDIA = ZOO / "media"
needs_zoo = pytest.mark.skipif(not ZOO.is_dir(), reason=f"there is no model zoo at {ZOO}")


def running(capsys):
    """A function that runs a model, and gives the JSON report or the error."""

    def command(model, *arguments, as_json=True):
        if isinstance(model, bytes):
            Path("model.onnx").write_bytes(model)
            model, arguments = "model.onnx", (*arguments, "--backend", "reference")
        with pytest.raises(SystemExit) as ending:
            main(["run", str(model), *map(str, arguments), *["--json"] * as_json])
        out, command.errors = capsys.readouterr()
        return command.errors if ending.value.code else json.loads(out) if as_json else out

    return command


def with_properties(model, properties):
    parsed = onnx.load_from_string(model)
    onnx.helper.set_model_props(parsed, properties)
    return parsed.SerializeToString()


def zoo_model(name):
    return runpy.run_path(str(ZOO / "zoo.py"))["path"](name)


def identity(shape, dtype=np.float32, open_axes=()):
    """From x to y."""
    return make_model(
        [make_node("Identity", ["x"], ["y"])], {"x": np.zeros(shape, dtype)}, ["y"], None, 21, {"x": open_axes}
    )


def answering(shape, *outputs):
    """Gives these outputs, whatever its input."""
    constants = {f"constant{at}": np.asarray(array, np.float32) for at, array in enumerate(outputs)}
    nodes = [make_node("Identity", [name], [f"y{at}"]) for at, name in enumerate(constants)]
    return make_model(nodes, {"x": np.zeros(shape, np.float32)}, [node.output[0] for node in nodes], constants)


def finding_red(side=32, names="{0: 'nothing', 1: 'red'}", output="y"):
    """A YOLOv8 with one box, over the middle of its input, whose score is the greatest redness from 0 to 1."""
    cells = sum((side // stride) ** 2 for stride in (8, 16, 32))
    table, place = np.zeros((2, 1, 6, cells), np.float32)
    table[0, :4], place[0, 5, 0] = np.array([[0.5], [0.5], [0.5], [0.25]]) * side, 1
    nodes = [
        make_node("Gather", ["x", "zero"], ["red"], axis=1),
        make_node("ReduceMax", ["red"], ["score"], keepdims=0),
        make_node("Mul", ["score", "place"], ["scores"]),
        make_node("Add", ["scores", "table"], [output]),
    ]
    constants = {"zero": np.int64(0), "place": place, "table": table}
    model = make_model(nodes, {"x": np.zeros((1, 3, side, side), np.float32)}, [output], constants)
    return with_properties(model, {"names": names})


def channel_means(**properties):
    """A classifier whose three logits are the means of red, green and blue."""
    nodes = [make_node("GlobalAveragePool", ["x"], ["means"]), make_node("Flatten", ["means"], ["y"])]
    return with_properties(make_model(nodes, {"x": np.zeros((1, 3, 8, 8), np.float32)}, ["y"]), properties)


def write_speckles(path, seed=0):
    """Antialiasing changes their brightest pixel by much."""
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (100, 200, 3), np.uint8)).save(path)

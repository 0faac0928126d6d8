"""Small models for pictures and sound, and the zoo's real ones where it is beside the checkout."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

from support.onnx_models import make_model

ZOO = Path(__file__).parents[3] / "shared/zoo"
MEDIA = ZOO / "media"
needs_zoo = pytest.mark.skipif(not ZOO.is_dir(), reason=f"there is no model zoo at {ZOO}")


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

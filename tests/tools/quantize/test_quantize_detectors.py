import json

import numpy as np
import pytest
from onnx.helper import make_node
from support.box_models import CELLS, PICTURE, table, write_photos
from support.onnx_models import make_model
from support.tflite_models import floats

import tensorkiln
from tensorkiln.tools.quantize.tables import summary_rows

pytestmark = pytest.mark.filterwarnings("ignore:the quantised model is slower")

POOLING = [
    make_node("AveragePool", ["x"], ["pooled"], kernel_shape=[8, 8], strides=[8, 8]),
    make_node("Flatten", ["pooled"], ["features"]),
]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    write_photos(folder := tmp_path_factory.mktemp("pictures") / "photos", 8)
    return folder


def fragile():
    """A product gives the scores. One huge weight in each column, which meets a zero, makes its bytes too coarse."""
    scores = np.zeros((49, 6, CELLS), np.float32)
    scores[:48, 4, 0], scores[48, 4, 0] = 0.6 / 24, 30
    nodes = [
        *POOLING,
        make_node("MatMul", ["features", "widen"], ["wide"], "sturdy"),
        make_node("MatMul", ["wide", "scores"], ["flat"], "fragile"),
        make_node("Reshape", ["flat", "shape"], ["change"]),
        make_node("Add", ["change", "cells"], ["y"]),
    ]
    constants = {"widen": np.eye(48, 49, dtype=np.float32), "scores": scores.reshape(49, -1)}
    constants |= {"shape": np.array([1, 6, CELLS]), "cells": table([10, 10, 12, 12, 0.1, 0])}
    return make_model(nodes, {"x": PICTURE}, ["y"], constants)


def test_the_budget_keeps_boxes_that_the_raw_error_would_lose(photos, tmp_path):
    report = tensorkiln.quantize(fragile(), tmp_path / "small.kiln", photos, mode="dynamic")
    assert [layer["precision"] == "float" for layer in report["layers"]] == [False, True]
    assert (report["plain_error"], report["boxes"]["matched"], report["boxes"]["lost"]) == (1, 2, 0)
    assert report["error"] == report["boxes"]["error"] < 0.01
    assert "2 held-out samples, by matched boxes" in dict(summary_rows(report))["error"]
    assert len(tensorkiln.load_detector(tmp_path / "small.kiln", backend="reference").detect(photos / "1.png")) == 1


def test_without_a_box_the_raw_outputs_are_measured_and_it_says_so(photos, tmp_path):
    with pytest.warns(UserWarning, match="raw outputs, since the float model finds no box with a score of 1"):
        report = tensorkiln.quantize(fragile(), tmp_path / "small.kiln", photos, mode="dynamic", threshold=1)
    assert report["boxes"] is None
    assert 0 < report["error"] == report["outputs"][0]["error"] < 0.05


@pytest.mark.parametrize("has_photos", [True, False])
def test_the_result_keeps_its_head_labels_and_preparation(photos, tmp_path, has_photos):
    nodes = [
        *POOLING,
        make_node("MatMul", ["features", "w"], ["flat"]),
        make_node("Reshape", ["flat", "shape"], ["change"]),
        make_node("Add", ["change", "base"], ["logits"]),
        make_node("Cast", ["pixel_mask"], ["mask"], to=1),
        make_node("ReduceMin", ["mask"], ["one"], keepdims=0),
        make_node("Mul", ["one", "places"], ["pred_boxes"]),
    ]
    constants = {"w": floats(48, 6, scale=0.1), "shape": np.array([1, 2, 3])}
    constants["base"] = np.array([[[-3, 3, -3], [-3, -3, 3]]], np.float32)
    constants["places"] = np.full((1, 2, 4), 0.4, np.float32)
    feeds = {"x": PICTURE, "pixel_mask": np.ones((1, 32, 32), np.int64)}
    (source := tmp_path / "source").mkdir()
    (source / "model.onnx").write_bytes(make_model(nodes, feeds, ["logits", "pred_boxes"], constants))
    (source / "config.json").write_text(json.dumps({"id2label": {"0": "cat", "1": "dog"}}))
    given = {"head": "detr", "normalise": "signed", "resize": "letterbox"}
    data = photos if has_photos else None
    report = tensorkiln.quantize(source / "model.onnx", tmp_path / "small.kiln", data, mode="float16", **given)
    assert (report["boxes"] or {}).get("matched") == (2 if has_photos else None)
    [exact], [rough] = (
        tensorkiln.load_detector(path, backend="reference", **options).detect(photos / "0.png")
        for path, options in ((source / "model.onnx", given), (tmp_path / "small.kiln", {}))
    )
    assert (rough.label, rough.box, rough.score) == ("dog", exact.box, pytest.approx(exact.score, abs=1e-4))

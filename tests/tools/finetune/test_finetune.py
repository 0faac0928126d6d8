"""A new head on pictures and arrays, its report, and what takes the result."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from onnx.helper import make_node
from support import tflite_models as tflite
from support.media import with_properties
from support.onnx_models import make_model
from support.tuning import COLOURS, WIDTH, convolutional, picture, write_pictures

import tensorkiln
from tensorkiln import InputError, UnsupportedError
from tensorkiln.model.layers import find_layers
from tensorkiln.model.reading import read_program
from tensorkiln.tools.finetune.report import wilson_interval


def assert_knows_colours(path):
    classifier = tensorkiln.load_classifier(path, backend="reference")
    assert list(classifier.labels.values()) == list(COLOURS)
    assert [classifier.classify(picture(colour, 0))[0].label for colour in COLOURS.values()] == list(COLOURS)


def head_shape(path):
    return find_layers(read_program(path))[-1].weights.shape


@pytest.mark.parametrize(
    ("head", "tensor", "found"),
    [("dense", None, "flat"), ("convolution", None, "map"), ("token", None, "flat"), ("token", "tokens", "tokens")],
)
def test_the_features_are_found(tune, head, tensor, found):
    report = tune(convolutional(head), tensor=tensor)
    assert (report["features"], report["accuracy"], head_shape(tune.output)) == (found, 1, (WIDTH, 3))
    assert_knows_colours(tune.output)


def test_a_detectors_backbone_of_an_open_size_becomes_a_classifier(tune):
    properties = {"tensorkiln.head": "yolov8", "author": "Ultralytics", "task": "detect", "names": "['person']"}
    tune(with_properties(convolutional(open_axes=(0, 2, 3)), properties), tensor="b", size=20)
    assert head_shape(tune.output) == (6, 3)
    assert_knows_colours(tune.output)


@pytest.mark.filterwarnings("ignore:the quantised model is slower")
@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_a_quantised_model_gets_a_head_but_no_training(tune, tmp_path, pictures, mode):
    data = {"data": pictures / "red", "max_error": np.inf, "normalise": "unit"} if mode == "int8" else {}
    tensorkiln.quantize(convolutional(), small := tmp_path / "small.kiln", mode=mode, **data)
    tune(small)
    assert_knows_colours(tune.output)
    with pytest.raises(UnsupportedError, match="needs a float model"):
        tune(small, layers=1)


def test_every_command_takes_the_result_with_no_option(command, pictures):
    Path("model.onnx").write_bytes(convolutional())
    printed = command("finetune model.onnx pictures -o tuned.kiln --normalise unit --flip")
    assert "100.0% of 6 held-out examples (95% interval: 61.0% to 100.0%)" in printed
    assert re.search(r"2 +\. +\. +2 +red", printed)
    assert command("run tuned.kiln pictures/green/0.png").splitlines()[1].split()[1:] == ["1", "green"]
    command("batch tuned.kiln pictures -o results")
    rows = pq.read_table("results").to_pylist()
    assert [row["classes"][0]["label"] for row in rows] == [Path(row["path"]).parent.name for row in rows] != []
    command("export tuned.kiln -o c")
    command("quantize tuned.kiln --data pictures -o small.kiln")
    assert_knows_colours("small.kiln")


def test_the_report_has_the_saved_models_mistakes(command, tmp_path):
    Path("model.onnx").write_bytes(convolutional())
    write_pictures(tmp_path / "alike", 10, {"a&lt;": (90, 90, 90), "b": (90, 90, 90)})
    line = "finetune model.onnx alike -o tuned.kiln --normalise unit --backend reference --holdout 0.5"
    report = json.loads(command(f"{line} --json --report page.html"))
    classifier, page = tensorkiln.load_classifier("tuned.kiln", backend="reference"), Path("page.html").read_text()
    assert 0 < len(report["mistakes"]) == 10 - np.trace(report["confusion"]) == round(10 * (1 - report["accuracy"]))
    for mistake in report["mistakes"]:
        best = classifier.classify(mistake["name"])[0]
        assert (best.label, best.score) == (mistake["predicted"], mistake["score"])
    assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/jpeg"] * len(report["mistakes"])
    assert "a&amp;lt;" in page
    assert "a&lt;" not in page


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx([0, 0.1611], abs=1e-4)


def test_unreadable_pictures_are_counted_and_duplicates_count_once(tune, pictures):
    (pictures / "red" / "broken.jpg").write_bytes(b"\xff\xd8 no picture")
    (pictures / "red" / ".DS_Store").touch()
    (pictures / "notes.txt").touch()
    picture(COLOURS["red"], [0, *b"red"]).save(pictures / "red" / "again.bmp")
    shutil.copy(pictures / "blue" / "0.png", pictures / "green" / "blue.png")
    with pytest.warns(UserWarning, match="4 of 28 examples were skipped"):
        report = tune()
    assert sorted(Path(each["name"]).name for each in report["skipped"]) == [
        "0.png",
        "blue.png",
        "broken.jpg",
        "notes.txt",
    ]
    assert (report["duplicates"], [each["learnt"] + each["held_out"] for each in report["classes"]]) == (1, [7, 8, 8])


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("[bg]*", "only one class, 'red'"),
        ("*", "no subfolders"),
        ("green/*", "the class 'green' is empty"),
        ("green/[2-9]*", "'green' has 2 usable and distinct examples, too few to hold 20% out"),
    ],
)
def test_too_little_data_is_an_error(tune, pictures, removed, message):
    for path in list(pictures.glob(removed)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(InputError, match=message):
        tune()
    assert not tune.output.exists()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epoch": 3}, TypeError, "no option 'epoch'"),
        ({"precision": "bf16"}, TypeError, "no option 'precision'"),
        ({"pooling": "cls"}, UnsupportedError, "'pooling' does not apply to pictures"),
        ({"holdout": 1}, InputError, "holdout=1"),
        ({"layers": "some"}, InputError, "or 'all'"),
        ({"normalise": None}, InputError, "normalis"),
        ({"tensor": "nowhere"}, tensorkiln.ModelError, "no tensor of that name"),
        ({"report": "report.txt"}, tensorkiln.Error, "html"),
    ],
)
def test_a_wrong_option_is_an_error(tune, options, error, message):
    with pytest.raises(error, match=message):
        tune(**options)


def test_the_source_is_never_overwritten(tune, tmp_path):
    tensorkiln.load(convolutional(), backend="reference").save(tune.output)
    (link := tmp_path / "link.kiln").hardlink_to(tune.output)
    before = tune.output.read_bytes()
    for source in (tune.output, link):
        with pytest.raises(tensorkiln.Error, match="it is the source model"):
            tune(source)
    assert tune.output.read_bytes() == before


def dense_tflite():
    return tflite.single_operator("FULLY_CONNECTED", tflite.floats(1, 4), tflite.floats(3, 4), None)[0]


def dense_onnx():
    nodes, weights = [make_node("MatMul", ["x", "w"], ["y"])], {"w": np.ones((4, 3), np.float32)}
    return make_model(nodes, {"x": np.zeros((1, 4), np.float32)}, ["y"], weights, open_axes={"x": [0]})


def points(labels):
    """Around a corner of a cube for each class."""
    corners = (np.array(labels)[:, None] >> np.arange(4)) & 1
    return (corners + np.random.default_rng(0).normal(0, 0.05, corners.shape)).astype(np.float32)


@pytest.mark.parametrize("make", [dense_onnx, dense_tflite])
def test_arrays_keep_the_numbers_of_their_classes(tune, command, make):
    np.savez("data.npz", x=points(labels := np.arange(55) % 11), labels=labels)
    assert tune(make(), "data.npz")["held_out"] == 11
    np.save("ten.npy", points([10]))
    assert command("run tuned.kiln ten.npy --backend reference").split()[1:3] == ["10", "10"]


def test_a_rare_class_weighs_as_much_as_a_common_one(tune, tmp_path):
    random, labels = np.random.default_rng(0), np.arange(1100) >= 1000
    np.savez(
        data := tmp_path / "data.npz", x=np.float32(random.normal(0, 1, (1100, 4)) + 0.5 * labels[:, None]), y=labels
    )
    assert all(each["right"] > each["held_out"] / 2 for each in tune(dense_onnx(), data)["classes"])


def test_a_folder_of_arrays_has_one_example_in_each_file(tune, tmp_path):
    for number, point in enumerate(points(labels := [0, 15] * 4)):
        (folder := tmp_path / "arrays" / f"class {labels[number]}").mkdir(exist_ok=True, parents=True)
        np.save(folder / f"{number}.npy", point)
    assert tune(dense_onnx(), folder.parent)["accuracy"] == 1
    with pytest.raises(UnsupportedError, match="'normalise' does not apply to arrays"):
        tune(dense_onnx(), folder.parent, normalise="unit")
    np.save(folder / "many.npy", points(labels))
    with pytest.raises(UnsupportedError, match="is a batch of 8"):
        tune(dense_onnx(), folder.parent)

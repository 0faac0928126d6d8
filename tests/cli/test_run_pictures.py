"""`run` from a picture to boxes, classes or another picture."""

from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node
from PIL import Image
from support.media import answering, channel_means, finding_red, identity, running, with_properties, write_speckles
from support.onnx_models import make_model

import tensorkiln
from tensorkiln.tasks.vision.detections import Detection
from tensorkiln.tasks.vision.drawing import class_colour, drawn

PLANAR, CELLS = (1, 3, 64, 64), 64 + 16 + 4
UNIT = ("--normalise", "unit")
COLOURS = "{0: 'red', 1: 'green', 2: 'blue'}"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (128, 64), (255, 0, 51)).save("wide.png")
    return running(capsys)


def test_a_detector_answers_unasked_as_in_python(run):
    write_speckles("a.png")
    report = run(finding_red(), "a.png", "-o", "out.npy")
    [expected] = tensorkiln.load_detector("model.onnx", backend="reference").detect("a.png")
    assert report["detections"] == [expected.to_json()] and expected.label == "red"
    assert np.load("out.npy")[0, 5, 0] == expected.score == pytest.approx(report["detections"][0]["score"])
    assert (report["outputs"][0]["name"], report["media"][0]["resize"]) == ("y", "letterbox")


def test_a_classifier_with_labels_answers_unasked(run):
    best, *others = run(channel_means(names=COLOURS), "wide.png", *UNIT)["classes"]
    probability = np.e / np.exp([1, 0, 0.2]).sum()
    assert best == pytest.approx({"class": 0, "label": "red", "score": 1, "probability": probability})
    assert [each["label"] for each in others] == ["blue", "green"]
    assert len(run(channel_means(names=COLOURS), "wide.png", "--threshold", 0.5, *UNIT)["classes"]) == 1


def test_own_labels_that_fit_no_output_are_not_used(run):
    model = channel_means(names="{0: 'cat', 1: 'dog'}")
    assert "classes" not in run(model, "wide.png", *UNIT)
    assert run(model, "wide.png", "--top", 1, *UNIT)["classes"][0]["label"] is None


@pytest.mark.filterwarnings("always")
def test_outputs_that_only_look_like_a_head_still_run(run):
    assert "detections" not in run(answering(PLANAR, np.full((1, 56, CELLS), 30)), "wide.png")
    assert "scores are not from 0 to 1" in run.errors


def test_head_and_overlap(run):
    table = np.zeros((1, 16 + 4 + 1, 84))
    table[0, :, :4], table[0, 1, 0], table[0, :2, 5] = (16, 16, 20, 20), 18, (0.9, 0.8)
    model = answering((1, 3, 32, 32), table)
    assert "--head yolov8" in run(model, "wide.png", "--top", 5)
    for overlap, count in ((0.45, 1), (0.9, 2)):
        assert len(run(model, "wide.png", "--head", "yolov8", "--overlap", overlap)["detections"]) == count


def test_a_classifier_with_a_further_input_and_an_open_grey_one(run):
    nodes = [make_node("ReduceMean", ["x"], ["mean"], keepdims=0), make_node("Mul", ["mean", "factors"], ["y"])]
    feeds = {"x": np.zeros((1, 1, 8, 8), np.float32), "factors": np.float32([[1, 2]])}
    model = with_properties(make_model(nodes, feeds, ["y"], open_axes={"x": [2]}), {"names": "['a', 'b']"})
    np.save("factors.npy", feeds["factors"])
    Image.new("L", (16, 4), 51).save("grey.png")
    best = run(model, "grey.png", "factors=factors.npy", *UNIT)["classes"][0]
    assert (best["label"], best["score"]) == ("b", pytest.approx(0.4))


def test_masks_keypoints_and_rotated_boxes_are_drawn():
    black, box, mask = Image.new("RGB", (100, 100)), (10, 30, 90, 90), np.zeros((100, 100), bool)
    mask[50:, :50] = True

    def drawing(**extras):
        return drawn(black, [Detection(None, 1, 0.5, box, **extras)]).getpixel

    assert drawing(mask=mask)((40, 60)) != drawing(mask=mask)((60, 60)) == (0, 0, 0)
    posed = drawing(keypoints=np.array([[40, 60, 0.9], [60, 60, 0.1]]))
    assert (posed((40, 60)), posed((60, 60))) == ((255, 255, 255), (0, 0, 0))
    turned = drawing(corners=np.array([[50, 30], [90, 60], [50, 90], [10, 60]]))
    assert (turned((70, 75)), turned((90, 90))) == (class_colour(1), (0, 0, 0))


@pytest.mark.parametrize("resize", [(), ("--resize", "letterbox"), ("--resize", "letterbox-corner")])
@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (1, 16, 16, 3)])
@pytest.mark.parametrize("normalise", ["unit", "signed", "raw"])
def test_a_colour_output_is_placed_back(run, shape, resize, normalise):
    pixels = np.zeros((64, 128, 3), np.uint8)
    pixels[:, :16], pixels[32:, 96:] = (255, 0, 51), (0, 204, 0)
    Image.fromarray(pixels).save("a.png")
    run(identity(shape), "a.png", "-o", "out.png", "--normalise", normalise, "--channel-order", "bgr", *resize)
    written = np.asarray(Image.open("out.png"))
    assert written.shape == pixels.shape
    assert (written[[24, 24, 48], [2, 64, 120]] == pixels[[24, 24, 48], [2, 64, 120]]).all()


@pytest.mark.parametrize(
    ("values", "levels", "legend"),
    [([0.2, 0.6], [51, 153], "0 is black and 1 is white"), ([-3, 40], [0, 255], "-3 is black and 40 is white")],
)
def test_one_channel_is_grey(run, values, levels, legend):
    model = answering(PLANAR, np.tile(np.repeat(values, 4), (1, 8, 1)), np.zeros((1, 10)))
    assert f"out.png: y0 at 128x64; {legend}" in run(model, "wide.png", "-o", "out.png", *UNIT, as_json=False)
    assert np.asarray(Image.open("out.png"))[30, [0, -1]].tolist() == levels


@pytest.mark.parametrize("axis", [1, 3])
def test_many_channels_are_classes_and_what_is_cropped_is_black(run, axis):
    scores = np.zeros((1, 21, 8, 8))
    scores[0, 15, :4], scores[0, 2, 4:] = 1, 1
    run(answering(PLANAR, np.moveaxis(scores, 1, axis)), "wide.png", "-o", "out.png", "--resize", "crop", *UNIT)
    found = list(map(Image.open("out.png").getpixel, [(64, 31), (64, 32), (31, 10)]))
    assert found == [class_colour(15), class_colour(2), (0, 0, 0)]


def test_an_enlarged_or_generated_picture_keeps_its_size(run):
    model = answering((1, 3, 4, 4), np.ones((1, 3, 16, 16)))
    assert run(model, "wide.png", "-o", "out.png", "--resize", "letterbox", *UNIT)["picture"]["size"] == [8, 16]
    np.save("x.npy", np.arange(6).reshape(1, 2, 3))
    run(identity((1, 2, 3), np.int64), "x.npy", "-o", "out.png")
    assert Image.open("out.png").getpixel((2, 1)) == class_colour(5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (answering(PLANAR, np.zeros((1, 10)), np.zeros((1, 17, 48))), "no output has the shape of a picture: 'y0'"),
        (answering(PLANAR, *np.zeros((2, 1, 1, 8, 8))), "'y0', 'y1' all have the shape of a picture"),
        (finding_red(), "Use --draw out.png"),
    ],
    ids=["none", "several", "detector"],
)
def test_no_single_picture(run, model, message):
    assert message in run(model, "wide.png", "-o", "out.png", *UNIT)
    assert not Path("out.png").exists()

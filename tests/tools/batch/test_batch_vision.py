"""Boxes and classes as columns."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from support.jobs import batching, read, write_table
from support.media import answering, channel_means, finding_red, write_speckles

import tensorkiln
from tensorkiln.tools.batch import job, vision

NO_EXTRAS = {"keypoints": None, "corners": None}


@pytest.fixture
def batch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("model.onnx").write_bytes(finding_red())
    write_speckles("in/a.png")
    call = batching(capsys)
    return lambda *options, **more: call(*options, "--backend", "reference", **more)


def detected(path, **options):
    found = tensorkiln.load_detector("model.onnx", backend="reference", **options).detect(path)
    return [each.to_json() | NO_EXTRAS for each in found]


def test_boxes_are_added_to_the_outputs_and_resume(batch):
    Path("in/b.png").write_text("no picture")
    assert batch()["columns"] == ["path", "y", "detections", "error"]
    write_speckles("in/c.png", 1)
    assert batch()["resumed"] == 2
    rows = read()
    assert rows["detections"] == [detected("in/a.png"), None, detected("in/c.png")]
    assert rows["y"][0][5][0] == rows["detections"][0][0]["score"]
    assert "--threshold was 0.4 and is now 0.9" in batch("--threshold", "0.9", status=1)
    np.save("in/d.npy", np.zeros((3, 32, 32), np.float32))
    assert "holds the results of another job" in batch(status=1)
    assert "each one picture" in batch("--top", "1", status=1)


def test_labels_replace_the_outputs_of_a_table(batch):
    picture = Path("in/a.png").read_bytes()
    Path("in/a.png").unlink()
    write_table(image=[picture, None], id=[7, 8])
    Path("labels.txt").write_text("cat\ndog\n")
    assert batch("--labels", "labels.txt")["columns"] == ["path", "row", "id", "detections", "error"]
    assert read()["detections"] == [detected(picture, labels="labels.txt"), None]
    Path("labels.txt").write_text("cat\nfox\n")
    assert "the labels' digest was" in batch("--labels", "labels.txt", status=1)


def test_classes(batch):
    Path("model.onnx").write_bytes(channel_means(names="['red', 'green', 'blue']"))
    assert batch("--normalise", "unit", output="all")["columns"] == ["path", "y", "classes", "error"]
    batch("--normalise", "unit", "--top", "2")
    expected = tensorkiln.load_classifier("model.onnx", backend="reference", normalise="unit").classify("in/a.png", 2)
    assert read()["classes"] == [[each.to_json() for each in expected]]


def test_an_output_keeps_its_name(batch):
    Path("model.onnx").write_bytes(finding_red(output="detections"))
    assert batch()["columns"] == ["path", "detections", "decoded_detections", "error"]


@pytest.mark.filterwarnings("always")
def test_outputs_that_only_look_like_a_head_fail_no_item(batch):
    Path("model.onnx").write_bytes(answering((1, 3, 32, 32), np.full((1, 6, 21), 30)))
    assert "1 of 1 items have only their outputs" in batch()["log"]
    assert (read()["detections"], read()["y0"][0][0][0]) == ([None], 30)


def test_a_job_with_only_outputs_goes_on_so_with_its_resizing(batch, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(vision, "picture_reader", lambda *_: None)
        earlier.setattr("tensorkiln.model.preprocessing.picture_input.possible_heads", lambda *_: [])
        batch("--normalise", "signed")
    record = json.loads((path := Path("out/_tensorkiln-job.json")).read_text())
    del record["settings"][vision.ANSWER]
    path.write_text(json.dumps(record))
    write_speckles("in/b.png")
    assert "holds the results of another job" in batch("--normalise", "signed", "--top", "1", status=1)
    assert batch("--normalise", "signed")["columns"] == ["path", "y", "error"]
    assert read()["y"][0] == read()["y"][1]


def test_a_worker_prepares_pictures_as_the_command_does(batch, monkeypatch):
    run_here = job.run_here

    def run_a_copy(tasks, reader, work, *rest):
        return run_here(tasks, reader, pickle.loads(pickle.dumps(work)), *rest)

    monkeypatch.setattr(job, "run_here", run_a_copy)
    batch()
    assert read()["detections"] == [detected("in/a.png")]

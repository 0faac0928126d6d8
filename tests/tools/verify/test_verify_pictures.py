import json
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node
from PIL import Image
from support.box_models import PICTURE, detector, table, write_photos
from support.media import MEDIA, identity, needs_zoo, running, zoo_model
from support.onnx_models import make_model

from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.cli import main

CAT, DOG = [10, 10, 12, 12, 0.9, 0], [22, 20, 10, 14, 0, 0.7]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos", 3)


@pytest.fixture
def verify(capsys):
    """The report, or else all that is printed. Models that are bytes run on the reference backend."""

    def call(model, other, *arguments, as_json=True):
        if isinstance(model, bytes):
            Path("model.onnx").write_bytes(model)
            model, arguments = "model.onnx", (*arguments, "--backend", "reference")
        if isinstance(other, bytes):
            Path("other.onnx").write_bytes(other)
            other = "other.onnx"
        with pytest.raises(SystemExit) as stopped:
            main(["verify", *map(str, [model, *arguments]), *["--against", other] * bool(other), *["--json"] * as_json])
        out, call.errors = capsys.readouterr()
        if not (as_json and out):
            return out + call.errors
        report = json.loads(out, parse_constant=pytest.fail)
        assert stopped.value.code == {"same": 0, "different": 3}[report["verdict"]]
        return report

    return call


def counts(report):
    return {
        kind: count for kind in ("matched", "marginal", "changed", "lost", "added") if (count := report["boxes"][kind])
    }


def test_a_picture_is_prepared_as_run_prepares_it(verify, capsys):
    options, model = ("--normalise", "imagenet", "--resize", "letterbox"), identity((1, 3, 8, 8))
    running(capsys)(model, "photos/0.png", *options, "-o", "saved.npz")
    assert verify(model, "saved.npz", "photos/0.png", *options)["verdict"] == "same"
    assert verify(model, "saved.npz", "photos/0.png", *options[:2])["verdict"] == "different"
    assert "for one picture, but 3" in verify(model, "saved.npz", "photos", *options)


def test_pictures_are_tried_until_one_differs(verify):
    Image.new("RGB", (9, 9)).save("photos/0.png")
    Path("photos/notes.txt").write_text("no picture")
    doubled = make_model([make_node("Add", ["x", "x"], ["y"])], {"x": PICTURE}, ["y"])
    report = verify(identity(PICTURE.shape), doubled, "photos", "--normalise", "unit")
    assert [(each["files"], each["verdict"]) for each in report["pictures"]] == [
        ([str(Path("photos/0.png"))], "same"),
        ([str(Path("photos/1.png"))], "different"),
    ]
    assert report["pictures_not_tried"] == 1


def test_one_compilation_serves_all_the_pictures(verify, monkeypatch):
    compiled, compile_graph = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda self, graph: compiled.append(graph) or compile_graph(self, graph))
    Path("model.onnx").write_bytes(make_model([make_node("Sin", ["x"], ["y"])], {"x": PICTURE}, ["y"]))
    report = verify("model.onnx", None, "photos", "--normalise", "unit")
    assert ([each["verdict"] for each in report["pictures"]], len(compiled)) == (["same"] * 3, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["empty"], "holds no pictures"),
        (["photos/0.png", "bad.png"], "cannot read bad.png"),
        (["--normalise", "unit"], "need a picture"),
        (["photos", "--head", "yolov99"], "must be one of"),
        (["photos", "--head", "ssd"], "not those of the head ssd"),
    ],
)
def test_bad_inputs(verify, arguments, message):
    Path("empty").mkdir()
    Path("bad.png").write_text("no picture")
    assert message in verify(detector(table(CAT)), detector(table(CAT)), *arguments)


@pytest.mark.parametrize(
    ("expected", "got", "verdict", "found"),
    [
        ([CAT, DOG], [DOG, CAT], "same", {"matched": 2}),
        ([CAT, [*DOG[:5], 0.41]], [CAT, [*DOG[:5], 0.38]], "same", {"matched": 1, "marginal": 1}),
        ([CAT, [12, 10, 12, 12, 0.88, 0]], [CAT, [12, 10, 12, 12, 0.92, 0]], "same", {"marginal": 2}),
        ([[*CAT[:4], 0.6, 0.58]], [[*CAT[:4], 0.58, 0.6]], "same", {"marginal": 2}),
        ([CAT], [[*CAT[:4], 0, 0.9]], "different", {"lost": 1, "added": 1}),
        ([CAT, DOG], [CAT, [*DOG[:5], 0]], "different", {"matched": 1, "lost": 1}),
        ([CAT], [[*CAT[:4], 0.6, 0]], "different", {"changed": 1}),
        ([CAT], [[12, *CAT[1:]]], "different", {"changed": 1}),
        ([CAT], [[*CAT[:4], 7, 0]], "different", {"lost": 1}),
        ([CAT, [5, 5, 2, 2, 0, 0]], [CAT, [np.nan, 5, 2, 2, 0, 0]], "different", {"matched": 1}),
        ([[*CAT[:4], 0.1, 0]], [[*DOG[:5], 0.1]], "different", {}),
    ],
)
def test_a_quantised_detector_is_judged_by_its_boxes(verify, expected, got, verdict, found):
    report = verify(*(detector(table(*rows), is_coarse=True) for rows in (got, expected)), "photos/0.png")
    assert (report["verdict"], counts(report)) == (verdict, found)


def test_no_boxes_are_no_proof(verify):
    model = detector(table(), is_coarse=True)
    assert verify(model, model)["boxes"]["is_same"] is None
    assert "no box has a score of 0.4 or more, so only the outputs are compared" in verify(model, model, as_json=False)


def test_boxes_hide_no_difference_in_a_float_model(verify):
    report = verify(detector(table(CAT, [5, 5, 2, 2, 0, 0])), detector(table(CAT, [6, 5, 2, 2, 0, 0])))
    assert (report["verdict"], counts(report), report["divergence"]["tensor"]) == ("different", {"matched": 1}, "y")


def test_large_coordinates_hide_no_difference_in_a_score(verify):
    report = verify(detector(table(CAT)), detector(table([*CAT[:4], 0.88, 0])))
    assert (report["verdict"], report["outputs"][0]["is_same"]) == ("different", True)


def test_boxes_excuse_no_other_output(verify):
    rows, other = ([CAT, DOG], [DOG, CAT]), np.ones(3, np.float32)
    report = verify(*(detector(table(*rows[at]), is_coarse=True, z=other + at) for at in range(2)))
    assert (report["verdict"], report["boxes"]["excused"]) == ("different", ["y"])


@pytest.mark.parametrize(
    ("last", "kept", "verdict"),
    [
        ([16, 16, 28, 28, 0.20001, 1], 3, "same"),
        ([16, 16, 28, 28, 0.20001, 1], 2, "same"),
        ([16, 16, 28, 28.2, 0.20001, 1], 3, "different"),
        ([16, 16, 28, 28, 0.20001, 2], 3, "different"),
        ([16, 16, 28, 28, 0.25, 1], 2, "different"),
    ],
)
def test_a_near_tie_in_a_list_is_no_difference(verify, last, kept, verdict):
    rows = [[2, 2, 9, 9, 0.9, 0], [4, 12, 14, 22, 0.2, 0]]
    lists = (np.array([[*rows, row]], np.float32) for row in (last, [16, 16, 28, 28, 0.19999, 1]))
    report = verify(*(detector(cells, kept=kept) for cells in lists))
    assert (report["verdict"], report["outputs"][0]["is_same"]) == (verdict, False)


@pytest.mark.parametrize(
    ("head", "expected", "near", "far"),
    [
        ("yolov8-pose", [8, 8, 0.9], [8.5, 8, 0.88], [8, 10, 0.9]),
        ("yolov8-pose", [8, 8, 0.9], [8, 8, 0.9], [8, 8, 0.5]),
        ("yolov8-obb", [0.4], [0.42], [-0.4]),
        ("yolov8-segment", [1], [0.9], [-1]),
    ],
)
def test_keypoints_angles_and_masks_count(verify, head, expected, near, far):
    others = {"masks": np.ones((1, 1, 8, 8), np.float32)} if "segment" in head else {}
    first, *rest = (
        detector(table([16, 16, 16, 8, 0.9, *extras], columns=5 + len(extras)), is_coarse=True, **others)
        for extras in (expected, near, far)
    )
    apart = {"lost" if others else "changed": 1}  # a box whose mask is empty is left out
    assert [counts(verify(each, first, "--head", head)) for each in rest] == [{"matched": 1}, apart]


@pytest.mark.filterwarnings("always:boxes are not compared")
def test_a_head_in_doubt_leaves_the_outputs_to_decide(verify):
    model = detector(np.zeros((1, 7, 3), np.float32), boxes=np.full((1, 7, 4), 0.5, np.float32))
    report = verify(model, model)
    assert (report["verdict"], report["boxes"]) == ("same", None)
    assert "--head detr" in verify.errors


@needs_zoo
def test_a_healthy_ssd_is_the_same_as_in_litert(verify):
    pytest.importorskip("ai_edge_litert")
    report = verify(zoo_model("ssd_mobilenet_v1_uint8"), "litert", MEDIA / "chelsea.png")
    assert (report["verdict"], counts(report)) == ("same", {"matched": 1})
    assert report["boxes"]["excused"]

"""Every head, on outputs that spell the same boxes in its own way."""

import json

import numpy as np
import pytest
from onnx.helper import make_node
from support.media import with_properties
from support.onnx_models import make_model

import tensorkiln
from tensorkiln.model.preprocessing.detectors import FAMILIES

HEIGHT, WIDTH, CELLS, CLASSES = 64, 96, 126, 3
PICTURE = np.zeros((2 * HEIGHT, 2 * WIDTH, 3), np.uint8)
SIDES = np.array([WIDTH, HEIGHT] * 2)
BOXES, INDICES, SCORES = np.array([[10, 14, 30, 46], [52, 8, 84, 32.0]]), np.array([2, 0]), np.array([0.9, 0.6])
CENTRED = np.hstack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, BOXES[:, 2:] - BOXES[:, :2]])
TABLE = np.eye(CLASSES)[INDICES] * SCORES[:, None]
POINTS = np.array([[12, 20, 0.8, -5, 40, 0.1], [60, 10, 0.5, 70, 30, 0.7]])
LEFT_AND_LOWER = np.stack([np.indices((16, 24))[1] < 5, np.indices((16, 24))[0] >= 5])[None] * 2.0 - 1
V5_ANCHOR, V7_ANCHOR = (16, 30), (19, 36)
"""The second at the stride 8."""


def logit(shares):
    shares = np.clip(shares, 1e-9, 1 - 1e-9)
    return np.log(shares / (1 - shares))


def rows(count, *columns, rest=0):
    """[1, count, columns]. The rows after those given begin with `rest`."""
    given = np.column_stack(columns)
    table = np.zeros((count, given.shape[1]))
    table[:, : np.size(rest)], table[: len(given)] = rest, given
    return table[None]


def cells(*extras, unit=1):
    """With a worse twin of each box, which is to be suppressed."""
    given = np.column_stack([CENTRED / unit, TABLE, *extras])
    twins = np.column_stack([(CENTRED + 0.5) / unit, TABLE * 0.9, *extras])
    return rows(CELLS, np.vstack([twins, given]), rest=CENTRED[0] / unit).transpose(0, 2, 1)


def anchors(count, *extras):
    return rows(count, CENTRED, [0.95, 0.75], TABLE / [[0.95], [0.75]], *extras, rest=CENTRED[0])


def yolox_grid():
    table, places = np.zeros((1, CELLS, 5 + CLASSES)), (CENTRED[:, :2] // 8).astype(int)
    offsets, sizes = CENTRED[:, :2] / 8 - places, np.log(CENTRED[:, 2:] / 8)
    table[0, places[:, 1] * (WIDTH // 8) + places[:, 0]] = np.column_stack([offsets, sizes, [1, 1], TABLE])
    return table


def raw_grids(anchor):
    """[1, anchors, height, width, 5 + classes], after the sigmoid."""
    grids = [np.zeros((1, 3, HEIGHT // stride, WIDTH // stride, 5 + CLASSES)) for stride in (8, 16, 32)]
    places = (CENTRED[:, :2] // 8).astype(int)
    offsets, sizes = (CENTRED[:, :2] / 8 - places + 0.5) / 2, np.sqrt(CENTRED[:, 2:] / anchor) / 2
    grids[0][0, 1, places[:, 1], places[:, 0]] = np.column_stack([offsets, sizes, [1, 1], TABLE])
    return grids


def planar(grid):
    return np.moveaxis(grid, -1, 2).reshape(1, -1, *grid.shape[2:4])


def ultralytics(task, **more):
    return {"author": "Ultralytics", "task": task, "names": "{0: 'ant', 1: 'bee', 2: 'cat'}"} | more


def model(outputs, properties=None, *, takes_sizes=False):
    """Gives these outputs, by name or in order, whatever the picture."""
    named = outputs if isinstance(outputs, dict) else {f"y{at}": array for at, array in enumerate(outputs)}
    feeds = {"x": np.zeros((1, 3, HEIGHT, WIDTH), np.float32)}
    feeds |= {"orig_target_sizes": np.zeros((1, 2), np.int64)} if takes_sizes else {}
    constants = {f"constant_{name}": np.asarray(array, np.float32) for name, array in named.items()}
    nodes = [make_node("Identity", [f"constant_{name}"], [name]) for name in named]
    return with_properties(make_model(nodes, feeds, list(named), constants), properties or {})


def listing(table, name="y"):
    """A model whose number of rows is known only when it runs."""
    nodes = [
        make_node("ReduceMax", ["x"], ["brightest"], keepdims=0),
        make_node("Less", ["below", "brightest"], ["kept"]),
        make_node("Compress", ["table", "kept"], [name], axis=0),
    ]
    constants = {"table": table.astype(np.float32), "below": np.full(len(table), -9, np.float32)}
    return make_model(nodes, {"x": np.zeros((1, 3, HEIGHT, WIDTH), np.float32)}, [name], constants)


def load(source, **options):
    return tensorkiln.load_detector(source, backend="reference", **options)


QUERIES = rows(10, CENTRED / SIDES, rest=0.5)
SIGMOIDS = logit(rows(10, TABLE))
SOFTMAXES = np.log(rows(10, TABLE, 1 - SCORES, rest=[0, 0, 0, 1]) + 1e-9) + 3
FINISHED = BOXES, SCORES, INDICES
NAS_ROWS = np.vstack([np.column_stack([[0, 0], *FINISHED]), [0, 1, 1, 9, 9, 0.8, -1]])
V7_ROWS = np.column_stack([[0, 0], BOXES, INDICES, SCORES])
COEFFICIENTS, ANGLES = np.eye(2), np.zeros(2)
POSE, END = {"kpt_shape": "[2, 3]"}, {"end2end": "True"}
RFDETR_MASKS = np.concatenate([LEFT_AND_LOWER, np.ones((1, 8, 16, 24))], 1)
EVIDENT = [
    ("ssd", model([(BOXES / SIDES)[None, :, [1, 0, 3, 2]], [INDICES], [SCORES], [2]])),
    ("yolox", model([yolox_grid()])),
    ("yolox", model([anchors(CELLS)])),
    ("yolov5", model([anchors(3 * CELLS)])),
    ("yolov5-segment", model([anchors(3 * CELLS, COEFFICIENTS), LEFT_AND_LOWER])),
    ("yolov8", model([cells()])),
    ("yolov8", model([cells(unit=SIDES)])),
    ("yolov8-segment", model([cells(COEFFICIENTS), LEFT_AND_LOWER])),
    ("yolov8-segment", model([LEFT_AND_LOWER.transpose(0, 2, 3, 1), cells(COEFFICIENTS, unit=SIDES)])),
    ("yolov8-pose", model([cells(POINTS)], ultralytics("pose", **POSE))),
    ("yolov8-obb", model([cells(ANGLES)], ultralytics("obb"))),
    ("yolo26", model([rows(300, *FINISHED)])),
    ("yolo26", model([rows(300, BOXES / SIDES, SCORES, INDICES)])),
    ("yolo26", model([rows(CELLS, *FINISHED)], ultralytics("detect", args="{'nms': True}"))),
    ("yolo26-segment", model([rows(300, *FINISHED, COEFFICIENTS), LEFT_AND_LOWER], ultralytics("segment", **END))),
    ("yolo26-pose", model([rows(300, *FINISHED, POINTS)], ultralytics("pose", **POSE, **END))),
    ("yolo26-obb", model([rows(300, CENTRED, SCORES, INDICES, ANGLES)], ultralytics("obb", **END))),
    ("yolonas", listing(NAS_ROWS, "graph2_flat_predictions")),
    ("yolonas", model([[[2]], rows(5, BOXES, rest=-1), [[*SCORES, 0.8, 0, 0]], [[*INDICES, 1, 0, 0]]])),
    ("yolonas", model([rows(CELLS, BOXES, rest=BOXES[0]), rows(CELLS, TABLE)])),
    ("dfine", model({"labels": [INDICES], "boxes": [BOXES], "scores": [SCORES]}, takes_sizes=True)),
    ("rfdetr", model({"dets": QUERIES, "labels": SIGMOIDS})),
    ("rfdetr-segment", model({"dets": QUERIES, "labels": SIGMOIDS, "masks": RFDETR_MASKS})),
    ("rtdetr-ultralytics", model([rows(10, CENTRED / SIDES, TABLE)], ultralytics("detect", head="RTDETRDecoder"))),
    (
        "rtdetr-ultralytics",
        model([rows(10, CENTRED / SIDES, SCORES, INDICES)], ultralytics("detect", description="rtdetr-l")),
    ),
]
AMBIGUOUS = [
    ("yolov5-raw", model([planar(grid) for grid in raw_grids(V5_ANCHOR)])),
    ("yolov5-raw", model([planar(grid).transpose(0, 2, 3, 1) for grid in raw_grids(V5_ANCHOR)[::-1]])),
    ("yolov7-raw", model([logit(grid) for grid in raw_grids(V7_ANCHOR)])),
    ("yolov7-nms", listing(V7_ROWS)),
    ("yolonas", listing(NAS_ROWS)),
    ("detr", model({"logits": SOFTMAXES, "pred_boxes": QUERIES})),
    ("rtdetr", model([SIGMOIDS, QUERIES])),
]
MISTAKEN = [
    ("yolov6", model([rows(CELLS, CENTRED, [1, 1], TABLE, rest=[*CENTRED[0], 1])]), "yolov6"),
    ("rtdetr-ultralytics", model([rows(300, CENTRED / SIDES, SCORES, INDICES)]), "rtdetr-ultralytics"),
    ("yolov8-pose", model([cells(POINTS)]), "--head"),
    ("dfine", model([[INDICES], [BOXES], [SCORES]]), "--head"),
]
CONFIGURED = [("detr", "detr", SOFTMAXES), ("rtdetr", "d_fine", SIGMOIDS), ("deformable-detr", "dab-detr", SIGMOIDS)]


def heads(cases):
    return [case[0] for case in cases]


def assert_finds_the_boxes(detector):
    found = detector.detect(PICTURE)
    assert [each.index for each in found] == list(INDICES)
    np.testing.assert_allclose([each.score for each in found], SCORES, atol=1e-5)
    np.testing.assert_allclose([each.box for each in found], 2 * BOXES, atol=1e-3)
    assert [each.index for each in detector.detect(PICTURE, 0.7)] == [INDICES[0]]
    assert detector.detect(PICTURE, 0.95) == []
    if detector.head.endswith("-pose"):
        np.testing.assert_allclose(found[0].keypoints, [[24, 40, 0.8], [0, 80, 0.1]], atol=1e-3)
    if detector.head.endswith("-obb"):
        np.testing.assert_allclose(found[0].corners, [[60, 92], [60, 28], [20, 28], [20, 92]], atol=1e-3)
    if detector.head.endswith("-segment"):
        left, lower = np.zeros((2, *PICTURE.shape[:2]), bool)
        if detector.head.startswith("rfdetr"):
            left[:, :40] = lower[40:] = True
        else:
            left[28:92, 20:40] = lower[40:64, 104:168] = True
        np.testing.assert_array_equal([each.mask for each in found], [left, lower])


def test_every_head_is_tested():
    assert set(heads(EVIDENT + AMBIGUOUS + MISTAKEN + CONFIGURED)) == set(FAMILIES)


@pytest.mark.parametrize(("head", "source"), EVIDENT, ids=heads(EVIDENT))
def test_a_head_is_told_from_the_file(head, source):
    detector = load(source)
    assert detector.head == head
    assert_finds_the_boxes(detector)


@pytest.mark.parametrize(("head", "source"), AMBIGUOUS, ids=heads(AMBIGUOUS))
def test_a_head_of_two_readings_is_refused_until_it_is_named(head, source):
    with pytest.raises(tensorkiln.InputError, match=f"several ways.*--head {head}"):
        load(source)
    assert_finds_the_boxes(load(source, head=head))


@pytest.mark.parametrize(("head", "source", "advice"), MISTAKEN, ids=heads(MISTAKEN))
def test_a_head_with_the_shape_of_another_is_not_misread(head, source, advice):
    with pytest.raises(tensorkiln.InputError, match=advice):
        load(source).detect(PICTURE)
    assert_finds_the_boxes(load(source, head=head, labels=["ant", "bee", "cat"]))


@pytest.mark.parametrize(("head", "model_type", "logits"), CONFIGURED, ids=heads(CONFIGURED))
def test_the_configuration_settles_a_detr(tmp_path, head, model_type, logits):
    (tmp_path / "model.onnx").write_bytes(model({"logits": logits, "pred_boxes": QUERIES}))
    config = {"model_type": model_type, "id2label": {"0": "ant", "1": "bee", "2": "cat"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    detector = load(tmp_path)
    assert (detector.head, [each.label for each in detector.detect(PICTURE)]) == (head, ["cat", "ant"])
    assert_finds_the_boxes(detector)


def test_rfdetr_names_its_classes():
    said = {"means": [0.5] * 3, "stds": [0.2] * 3, "pixel_scale": 1 / 255, "class_id_to_name": {"2": "cat"}}
    source = model({"dets": QUERIES, "labels": SIGMOIDS}, {"rfdetr_inference": json.dumps(said)})
    assert [each.label for each in load(source).detect(PICTURE)] == ["cat", None]


@pytest.mark.parametrize(("count", "cat"), [(80, 15), (90, 16), (91, 17)])
def test_cocos_labels_follow_its_ids(count, cat):
    labels = ["N/A"] * (count == 91) + ["person"] + ["other"] * (min(count, 90) - 1)
    labels[cat] = "cat"
    source = model({"dets": QUERIES, "labels": logit(rows(10, np.eye(91)[[17, 1]] * SCORES[:, None]))})
    assert [each.label for each in load(source, labels=labels).detect(PICTURE)] == ["cat", "person"]


@pytest.mark.parametrize(
    ("properties", "options", "count"),
    [
        ({}, {}, 1),
        (ultralytics("detect"), {}, 2),
        (ultralytics("detect"), {"overlap": 0.5}, 1),
        ({}, {"overlap": 0.7}, 2),
    ],
)
def test_the_overlap_is_the_librarys_unless_it_is_given(properties, options, count):
    overlapping_by_three_fifths = rows(CELLS, [[30, 30, 40, 20, 0.9], [40, 30, 40, 20, 0.8]], rest=[30, 30])
    source = model([overlapping_by_three_fifths.transpose(0, 2, 1)], properties)
    assert len(load(source, **options).detect(PICTURE)) == count


def test_rotated_boxes_that_cross_are_both_kept():
    table = [[48, 32, 40, 8, score, angle] for score, angle in ((0.9, np.pi / 2), (0.8, 0), (0.7, 0.02))]
    source = model([rows(CELLS, table, rest=[30, 30]).transpose(0, 2, 1)], ultralytics("obb"))
    found = load(source).detect(PICTURE)
    np.testing.assert_allclose([each.box for each in found], [[88, 24, 104, 104], [56, 56, 136, 72]], atol=1e-3)


@pytest.mark.parametrize(
    ("outputs", "left"),
    [([cells()], (52 - 26) * 201 / 43), ([anchors(3 * CELLS)], (52 - (96 - 201 * 64 / 300) / 2) * 300 / 64)],
    ids=["yolov8", "yolov5"],
)
def test_a_letterbox_is_undone_as_its_library_does(outputs, left):
    assert load(model(outputs)).detect(np.zeros((300, 201, 3), np.uint8))[1].box[0] == pytest.approx(left)


def test_a_head_that_does_not_fit_the_outputs_is_an_error():
    for head in ("ssd", "detr", "dfine", "yolov7-nms", "yolov5-raw", "yolov8-segment", "rfdetr-segment"):
        with pytest.raises(tensorkiln.InputError, match=head):
            load(model([cells()]), head=head).detect(PICTURE)

"""Real exports against their libraries' own answers. `scripts/test-detectors` runs these.

TENSORKILN_EXPORTS names a folder in which the exports are kept between runs.
"""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter
from support.hub import skip_unless_available
from support.media import needs_zoo
from support.vision_libraries import EXPORTS, PHOTOS, answers, exported, package_of, photo

import tensorkiln

pytestmark = [needs_zoo, pytest.mark.timeout(900)]
if not importlib.util.find_spec("ultralytics"):
    pytest.skip("the detectors' libraries are not installed", allow_module_level=True)

DETECTORS = [name for names in EXPORTS.values() for name in names if not name.endswith("-cls")]
SETTLED = {name: {"head": name} for name in ("yolov5-raw", "yolov7-raw", "yolov7-nms")} | {
    "yolov5-dynamic": {"size": 640}
}
"""What these files do not tell."""
SCORE_TOLERANCE = 0.02
"""The libraries round the resized pixels to bytes."""
STRAYS = 0.002
"""The share of a box in which masks may differ by more than a pixel: a speck comes and goes with that rounding."""


@pytest.fixture
def folder(name, tmp_path_factory):
    if not importlib.util.find_spec(package_of(name)):
        pytest.skip(f"{package_of(name)} is not installed")
    if name == "hub-detr":
        skip_unless_available("facebook/detr-resnet-50", "model.safetensors")
    return exported(name, Path(os.environ.get("TENSORKILN_EXPORTS") or tmp_path_factory.getbasetemp() / "exports"))


def strays(mask, other):
    """The pixels of either that are not next to one of the other."""
    near = [
        np.asarray(Image.fromarray(each).convert("L").filter(ImageFilter.MaxFilter(3)), bool) for each in (mask, other)
    ]
    return ((mask & ~near[1]) | (other & ~near[0])).sum()


def faults(found, wanted, size, threshold):
    """Boxes are cut to the picture, as only some of the libraries do. One at the threshold may be missing."""
    boxes, unmatched = wanted["boxes"].clip(0, size * 2), list(found)
    for at in np.argsort(-wanted["scores"]):
        box, index, score = boxes[at], wanted["classes"][at], wanted["scores"][at]
        if score < threshold - SCORE_TOLERANCE or (box[2:] <= box[:2]).any():
            continue
        alike = [each for each in unmatched if each.index == index and abs(each.score - score) <= SCORE_TOLERANCE]
        match = min(alike, key=lambda each: np.abs(each.box - box).max() + abs(each.score - score), default=None)
        if match is None or np.abs(match.box - box).max() > 1:
            if score > threshold + SCORE_TOLERANCE:
                yield f"class {index} at {box.round(1)} with {score:.3f} is missing; the nearest is {match}"
            continue
        unmatched.remove(match)
        if "labels" in wanted and match.label != wanted["labels"][at]:
            yield f"{match} is not {wanted['labels'][at]!r}"
        if "corners" in wanted and np.abs(match.corners - wanted["corners"][at]).max() > 1:
            yield f"{match} has the corners {match.corners}, not {wanted['corners'][at]}"
        if "keypoints" in wanted:
            ours, theirs = match.keypoints, wanted["keypoints"][at]
            is_placed = np.abs(ours[:, :2] - theirs[:, :2]).max() <= 1
            if not is_placed or not np.allclose(ours[:, 2:], theirs[:, 2:], 0, SCORE_TOLERANCE):
                yield f"{match} has keypoints that are {np.abs(ours - theirs).max(0)} off"
        astray = strays(match.mask, wanted["masks"][at]) if "masks" in wanted else 0
        if astray > STRAYS * np.prod(box[2:] - box[:2]):
            yield f"{match} has {astray} pixels astray in its mask"
    yield from (f"{each} is too many" for each in unmatched)


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_finds_what_its_library_finds(name, folder):
    if options := SETTLED.get(name, {}):
        with pytest.raises(tensorkiln.InputError, match=f"{next(iter(options))}="):
            tensorkiln.load_detector(folder / "model.onnx")
    detector, count, wrong = tensorkiln.load_detector(folder / "model.onnx", **options), 0, []
    for picture, wanted in ((photo(kind), answers(folder, kind)) for kind in PHOTOS):
        wrong += faults(detector.detect(picture), wanted, picture.size, 0.4)
        wrong += faults(found := detector.detect(picture, 0.28), wanted, picture.size, 0.28)
        count += len(found)
    assert not wrong, "\n".join([f"{len(wrong)} faults in {count} boxes", *wrong])
    assert count >= 4


@pytest.mark.parametrize("name", ["yolo11-cls"])
def test_a_classifier_ranks_as_its_library_does(name, folder):
    classifier = tensorkiln.load_classifier(folder / "model.onnx")
    for kind in PHOTOS:
        found, wanted = classifier.classify(photo(kind)), answers(folder, kind)
        assert [each.label for each in found] == list(wanted["labels"])
        np.testing.assert_allclose([each.score for each in found], wanted["scores"], atol=SCORE_TOLERANCE)

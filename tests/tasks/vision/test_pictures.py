"""`load_detector` and `load_classifier` with every kind of picture."""

import io
import pickle

import numpy as np
import pytest
from onnx.helper import make_node
from PIL import Image
from support.media import MEDIA, identity, needs_zoo, zoo_model
from support.onnx_models import make_model

import tensorkiln
from tensorkiln.tasks.vision.frames import Frame
from tensorkiln.tasks.vision.subject import Subject
from tensorkiln.tasks.vision.viewer import Viewer

NAMES = ["red", "green", "blue"]
COLOUR, LUMA, BLUENESS, REDNESS = (204, 102, 51), 125, 90, 176
PIXELS = np.full((30, 40, 3), COLOUR, np.uint8)


def colour_model(*nodes, **constants):
    """Its `means` are [1, 3, 1, 1]."""
    nodes = [make_node("GlobalAveragePool", ["x"], ["means"]), *nodes]
    return make_model(nodes, {"x": np.zeros((1, 3, 24, 32), np.float32)}, ["y"], constants)


@pytest.fixture(scope="module")
def classifier():
    source = colour_model(make_node("Flatten", ["means"], ["y"]))
    return tensorkiln.load_classifier(source, labels=NAMES, normalise="unit", backend="reference")


@pytest.fixture(scope="module")
def detector():
    """A box for each colour, whose score is its mean."""
    source = colour_model(
        make_node("Reshape", ["means", "shape"], ["scores"]),
        make_node("Concat", ["boxes", "scores", "classes"], ["y"], axis=2),
        shape=[1, 3, 1],
        boxes=np.tile(np.float32([8, 4, 16, 20]), (1, 3, 1)),
        classes=np.float32([[[0], [1], [2]]]),
    )
    return tensorkiln.load_detector(source, labels=NAMES, threshold=0.1, backend="reference")


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def saved(folder):
    (path := folder / "a café.png").write_bytes(encoded(Image.fromarray(PIXELS)))
    return path


def on_its_side():
    (exif := Image.Exif())[0x112] = 6
    return encoded(Image.fromarray(PIXELS.transpose(1, 0, 2)), exif=exif)


def planar(chroma):
    return np.concatenate([np.full(30 * 40, LUMA), chroma]).reshape(45, 40).astype(np.uint8)


KINDS = {
    "path": lambda folder: (saved(folder), None),
    "name": lambda folder: (str(saved(folder)), None),
    "bytes": lambda folder: (saved(folder).read_bytes(), None),
    "stream": lambda folder: (io.BytesIO(saved(folder).read_bytes()), None),
    "pillow": lambda _: (Image.fromarray(PIXELS), None),
    "palette": lambda _: (Image.fromarray(PIXELS).quantize(4), None),
    "cmyk": lambda _: (Image.fromarray(PIXELS).convert("CMYK"), None),
    "turned file": lambda _: (on_its_side(), None),
    "turned pillow": lambda _: (Image.open(io.BytesIO(on_its_side())), None),
    "file beside frames": lambda folder: (saved(folder), "bgr"),
    "array": lambda _: (PIXELS, None),
    "view": lambda _: (np.tile(PIXELS, (2, 2, 1))[::2, ::-2], None),
    "rgba": lambda _: (np.dstack([PIXELS, np.full((30, 40), 255, np.uint8)]), None),
    "bgr": lambda _: (PIXELS[..., ::-1], "bgr"),
    "nv12": lambda _: (planar(np.tile([BLUENESS, REDNESS], 300)), "nv12"),
    "i420": lambda _: (planar(np.repeat([BLUENESS, REDNESS], 300)), "i420"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_picture(kind, tmp_path, detector, classifier):
    picture, frames = KINDS[kind](tmp_path)
    found = detector.detect(picture, frames=frames)
    assert [each.label for each in found] == NAMES
    np.testing.assert_allclose([each.score * 255 for each in found], COLOUR, atol=1.5)
    np.testing.assert_allclose(found[0].box, [10, 5, 20, 25])
    classes = classifier.classify(KINDS[kind](tmp_path)[0], top=2, frames=frames)
    assert [(each.label, each.index) for each in classes] == [("red", 0), ("green", 1)]
    weights = np.exp(np.divide(COLOUR, 255))
    np.testing.assert_allclose([each.score for each in classes], (weights / weights.sum())[:2], atol=0.002)


def test_several_pictures_get_a_list_each(detector, classifier):
    both = [PIXELS, PIXELS[..., ::-1]]
    for given in (both, np.stack(both), iter(both), (Image.fromarray(both[0]), both[1])):
        assert [found[0].label for found in detector.detect(given)] == ["red", "blue"]
    assert [classes[0].label for classes in classifier.classify(both)] == ["red", "blue"]
    assert len(detector.detect(np.stack([KINDS["nv12"](None)[0]] * 2), frames="nv12")) == 2
    assert detector.detect([]) == []


@pytest.mark.parametrize(
    ("picture", "frames", "message"),
    [
        (None, None, "not None"),
        ("missing.png", None, "cannot read missing.png"),
        (b"not a picture", None, "not a picture in any of"),
        (PIXELS / 255, None, "holds uint8"),
        (PIXELS[:0], None, "holds uint8"),
        (PIXELS.transpose(2, 0, 1), None, r"\(height, width, 3\)"),
        (PIXELS[..., 0], None, "frames='nv12'"),
        (PIXELS, "nv12", "nv12 frame has the shape"),
    ],
    ids=range(8),
)
def test_what_is_no_picture(detector, picture, frames, message):
    with pytest.raises(tensorkiln.InputError, match=message):
        detector.detect(picture, frames=frames)


def test_a_detector_is_pickled(detector):
    assert pickle.loads(pickle.dumps(detector)).detect(PIXELS) == detector.detect(PIXELS)


@pytest.mark.parametrize("size", [(17, 23), (61, 97)])
def test_a_detr_gets_the_bytes_that_pillow_gives(size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    subject = Subject.open(identity((1, 3, 31, 37)), None, {"normalise": "raw", "backend": "reference"})
    outputs, _ = Viewer(subject, "detr").run(Frame(pixels, "rgb"))
    wanted = np.asarray(Image.fromarray(pixels).resize((37, 31), Image.Resampling.BILINEAR))
    assert (outputs["y"][0].transpose(1, 2, 0) != wanted).mean() < 0.01  # halves may round either way


@needs_zoo
def test_the_ssd_finds_the_cat_by_name():
    detector = tensorkiln.load_detector(zoo_model("ssd_mobilenet_v1_uint8"), backend="reference")
    best = detector.detect(MEDIA / "chelsea.png")[0]
    left, top, right, bottom = best.box
    assert best.label == "cat"
    assert left < 100 and top < 50 and right > 350 and bottom > 250

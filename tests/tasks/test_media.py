"""Pictures, sound and labels on the command line."""

import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from support.media import MEDIA, answering, identity, needs_zoo, running, zoo_model

from tensorkiln import InputError, Preprocessing, load
from tensorkiln.ir.program import Port
from tensorkiln.model.preprocessing.picture_input import picture_input
from tensorkiln.tasks.speech.sound import read_sound
from tensorkiln.tasks.vision.decoding import decode_picture
from tensorkiln.tasks.vision.labels import aligned_labels, read_labels
from tensorkiln.tasks.vision.pictures import read_picture

PLANAR = (1, 3, 64, 64)
UNIT = ("--normalise", "unit")
RATE = ("--sample-rate", 16000)
CELLS = 64 + 16 + 4


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the JSON report, or the error. There is a picture of 128 by 64, and a file of two labels."""
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (128, 64), (10, 20, 30)).save("wide.png")
    Path("labels.txt").write_text("cat\ndog\n")
    return running(capsys)


@pytest.mark.parametrize(("shape", "axis"), [((1, 3, 4, 6), 1), (("batch", 4, 6, 3), 3)])
def test_pictures_take_the_layout_of_the_model(run, shape, axis):
    preprocessing = Preprocessing(mean=(1, 2, 3), scale=0.5, channel_order="bgr")
    array = read_picture("wide.png", picture_input([Port("x", np.dtype(np.float32), shape)], [], preprocessing, {}))
    assert array.shape == (1, *shape[1:])
    assert (np.moveaxis(array, axis, -1) == [14.5, 9, 3.5]).all()


@pytest.mark.parametrize(
    ("options", "expected"), [({}, [-118, -108, -98]), ({"mean": 20, "scale": (1, 1, 10)}, [-17, 3, 127])]
)
def test_a_quantised_input_is_quantised(run, options, expected):
    port = Port("x", np.dtype(np.int8), (1, 1, 1, 3), scale=0.5, zero_point=3)
    wanted = picture_input([port], [], Preprocessing(**options), {})
    assert read_picture("wide.png", wanted).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("resize", "rows"),
    [("stretch", [10] * 4), ("letterbox", [114, 10, 10, 114]), ("letterbox-corner", [10, 10, 114, 114])],
)
def test_resizing(run, resize, rows):
    run(identity((1, 3, 4, 4)), "wide.png", "--resize", resize, "--scale", "1/2", "-o", "out.npy")
    assert (np.load("out.npy")[0, 0, :, 0] * 2).tolist() == rows


def test_cropping_keeps_the_centre(run):
    Image.fromarray(np.array([[0, 1, 2, 3]] * 2, np.uint8)).save("grey.png")
    assert run(identity((1, 2, 2, 1), np.uint8), "grey.png")["outputs"][0]["values"] == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("picture", "name", "options", "expected"),
    [
        (Image.new("L", (2, 2), 77), "a.png", {}, (77, 77, 77)),
        (Image.new("I;16", (2, 2), 77 * 257), "a.png", {}, (77, 77, 77)),
        (Image.new("1", (2, 2), 1), "a.png", {}, (255, 255, 255)),
        (Image.new("RGB", (2, 2), (9, 8, 7)).quantize(), "a.gif", {}, (9, 8, 7)),
        (Image.new("RGB", (2, 2), (9, 8, 7)).quantize(), "a.png", {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "a.png", {}, (255, 204, 204)),
        (Image.new("LA", (2, 2), (77, 255)), "a.png", {}, (77, 77, 77)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "a.jpg", {}, (0, 255, 255)),
    ],
)
def test_every_kind_of_pixel_becomes_rgb(tmp_path, picture, name, options, expected):
    picture.save(tmp_path / name, **options)
    assert decode_picture(tmp_path / name).getpixel((0, 0)) == expected


def test_a_photograph_is_turned_upright(tmp_path):
    pixels, exif = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "a.png", exif=exif)
    assert (np.asarray(decode_picture(tmp_path / "a.png")) == pixels).all()


def directory(*entries):
    """A TIFF's header and tags, which is also the form of EXIF data. Each is a tag, a type, a count and a value."""
    packed = b"".join(struct.pack("<HHII", *entry) for entry in sorted(entries))
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize(
    "entries",
    [[(0x112, 3, 1, 6), (0x11A, 2, 2, ord("7"))], [(0x112, 3, 1, 6), (0x10F, 11, 1, 0)], [(0x112, 2, 2, ord("6"))]],
    ids=["text for a resolution", "a float for a maker", "text for the orientation"],
)
def test_tags_of_the_wrong_type(run, name, entries):
    pixels = np.repeat(np.array([[0, 255]], np.uint8), 8, 1).repeat(8, 0)
    Image.fromarray(np.rot90(pixels)).save(name, exif=b"Exif\0\0" + directory(*entries))
    run(identity((8, 16, 1), np.uint8), name, "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy")[..., 0], pixels, atol=1)


def write_tiff(levels, dtype, samples=1, photometric=1):
    array = np.array(levels, dtype)
    tags = {256: array.size // samples, 257: 1, 258: 8 * array.itemsize, 262: photometric, 273: 128, 277: samples}
    tags |= {279: array.nbytes, 339: 1 + "uif".index(array.dtype.kind)}
    Path("a.tif").write_bytes(directory(*((tag, 3, 1, tags[tag]) for tag in tags)).ljust(128) + array.tobytes())


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("<u4", 2**32 - 1), ("<i4", 2**31 - 1), ("<i4", 65535), ("<i4", 255), ("<f4", 1), ("<f4", 255), ("<i2", 32767)],
)
def test_wide_pixels(run, dtype, white):
    write_tiff([0, white / 5, white], dtype)
    assert run(identity((1, 1, 3, 1), np.uint8), "a.tif")["outputs"][0]["values"] == [0, 51, 255]


def test_wide_pixels_whose_zero_is_white(run):
    write_tiff([0, 13107, 65535], "<u2", photometric=0)
    assert run(identity((1, 1, 3, 1), np.uint8), "a.tif")["outputs"][0]["values"] == [255, 204, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1000], "<i4"), "go from 0 to 1000, so black and white are unknown"),
        (([-5, 200], "<i4"), "go from -5 to 200"),
        (([0, 20.5], "<f4"), "go from 0 to 20.5"),
        (([np.nan, 1], "<f4"), "go from nan"),
        (([0, 0.5, 1], "<f4", 3, 2), "32 bits for each colour: save it with 8 or 16"),
    ],
)
def test_pixels_of_an_unknown_range_are_refused(run, arguments, message):
    write_tiff(*arguments)
    assert message in run(identity((1, 1, 3, 1), np.uint8), "a.tif")


@pytest.mark.parametrize(
    "text",
    [
        "tabby, cat\nhot dog\n7 up",
        "\ufefftabby, cat\r\nhot dog \r\n7 up\r\n\r\n \r\n",
        "tabby, cat\rhot dog\r7 up\r",
        "0  tabby, cat\n\n2\t7 up\n1 hot dog\n",
        "1: tabby, cat\n2: hot dog\n3: 7 up\n",
        'index,name\n0,"tabby, cat"\n1,hot dog\n2,7 up\n',
        'index,mid,display_name\n0,/m/1,"tabby, cat"\n1,/m/2,hot dog\n2,/m/3,7 up\n',
        'My classes\n\n"Name";"Class ID";\n"tabby, cat";"1";\n;;\nhot\xa0dog;2;\n7 up;3;\n',
        "n02123045 tabby, cat\nn07697537 hot dog\n7 up\n",
        "__background__\ntabby, cat\nhot dog\n7 up\n",
    ],
)
def test_labels_as_people_save_them(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    labels = aligned_labels(read_labels(tmp_path / "labels.txt"), 3)
    assert [labels[number] for number in range(3)] == ["tabby, cat", "hot dog", "7 up"]


@pytest.mark.parametrize(
    "lines",
    [
        ["0", "1", "2"],
        ["20 mph", "30 mph"],
        ["1 euro", "1 dollar"],
        ["a", "", "b"],
        ["1 star", "2 stars"],
        ["5 Sterne", "3 Sterne", "1 Stern"],
        ["none", "0 people", "1 person", "2 people"],
        ["0 errors", "1 error", "2 or more errors"],
        ["1 year old", "2 years old"],
        ["1 kg", "2 kg"],
        ["1:1", "4:3", "16:9"],
    ],
)
def test_names_that_are_not_indices(tmp_path, lines):
    (tmp_path / "labels.txt").write_text("\n".join(lines))
    assert read_labels(tmp_path / "labels.txt") == dict(enumerate(lines))


@pytest.mark.parametrize(
    "names", [["car", "cat"], ["Class 1", "Class 2"], ["1 star", "2 stars"], ["a", "???", "???"], ["no mask", "mask"]]
)
def test_indices_before_names_that_look_alike(tmp_path, names):
    (tmp_path / "labels.txt").write_text("".join(f"{number} {name}\n" for number, name in enumerate(names)))
    assert read_labels(tmp_path / "labels.txt") == dict(enumerate(names))


@pytest.mark.parametrize(
    ("rows", "message"), [("0,cat\n0,dog", "line 3 .* not '0'"), ("one,cat", "line 2 .* not 'one'"), ("", "no rows")]
)
def test_bad_tables_of_labels(tmp_path, rows, message):
    (tmp_path / "labels.csv").write_text(f"id,name\n{rows}")
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / "labels.csv")


def test_top_classes(run):
    model = answering(PLANAR, np.zeros((1, 7)), [[0.25, 0.75]])
    assert run(model, "wide.png", "--labels", "labels.txt", *UNIT)["classes"] == [
        {"class": 1, "label": "dog", "score": 0.75, "probability": 0.75},
        {"class": 0, "label": "cat", "score": 0.25, "probability": 0.25},
    ]
    text = run(model, "wide.png", "--labels", "labels.txt", "--top", 1, *UNIT, as_json=False)
    assert text == "wide.png: crop to 64x64, rgb, mean 0, scale 0.003922\n0.750  1  dog\n"


def candidates(count, *rows):
    table = np.zeros((count, len(rows[0])))
    table[:, :4] = rows[0][:4]
    table[: len(rows)] = rows
    return table[None]


def raw_yolox():
    """The cell in column 1 and row 0 at the stride 16."""
    table = np.zeros((1, CELLS, 7))
    table[0, 64 + 1] = 0.5, 0.75, 0, np.log(0.5), 0.8, 0, 0.9375
    return table


SSD = [[[0.25, 0.25, 0.5, 0.5], [0, 0, 1, 1]]], [[1, 0]], [[0.75, 0.9]], [1]


@pytest.mark.parametrize(
    "outputs",
    [
        [raw_yolox()],
        [candidates(CELLS, [24, 12, 16, 8, 0.8, 0, 0.9375])],
        [candidates(3 * CELLS, [25, 28, 16, 8, 1, 0, 0.6], [24, 28, 16, 8, 0.8, 0.5, 0.9375])],
        [candidates(CELLS, [24, 28, 16, 8, 0.5, 0.75], [25, 28, 16, 8, 0, 0.6]).swapaxes(1, 2)],
        [candidates(CELLS, [24 / 64, 28 / 64, 16 / 64, 8 / 64, 0, 0.75]).swapaxes(1, 2)],
        SSD,
        [SSD[2], SSD[0], SSD[3], SSD[1]],
    ],
    ids=["yolox", "decoded yolox", "yolov5", "yolov8", "yolov8 in fractions", "ssd", "reordered ssd"],
)
def test_boxes_are_mapped_back_to_the_picture(run, outputs):
    [found] = run(answering(PLANAR, *outputs), "wide.png", "--labels", "labels.txt", "--draw", "out.png")["detections"]
    assert found == {"class": 1, "label": "dog", "score": pytest.approx(0.75), "box": [32, 16, 64, 32]}
    drawn = Image.open("out.png")
    assert drawn.size == (128, 64)
    assert drawn.getpixel((48, 32)) != drawn.getpixel((48, 24)) == (10, 20, 30)


def test_boxes_of_a_crop_and_no_boxes(run):
    [found] = run(answering(PLANAR, *SSD), "wide.png", "--top", 3, "--resize", "crop")["detections"]
    assert found["box"] == [48, 16, 64, 32]
    text = run(answering(PLANAR, raw_yolox()), "wide.png", "--draw", "out.jpg", "--threshold", 0.9, as_json=False)
    assert text.endswith("no box has a score of 0.9 or more\n")


def test_boxes_are_not_guessed_behind_compiled_preprocessing(run):
    load(answering(PLANAR, *SSD), "reference", preprocessing=Preprocessing(resize="crop")).save("frames.kiln")
    assert "resizes pictures itself" in run("frames.kiln", "wide.png", "--draw", "out.png", "--backend", "reference")


def wav(data, encoding=1, bits=16, channels=1, rate=16000, extensible=False, length=None, width=None):
    frame = channels * (width or bits // 8)
    declared = (0xFFFE, 8 * frame // channels) if extensible else (encoding, bits)
    header = struct.pack("<HHIIHH", declared[0], channels, rate, rate * frame, frame, declared[1])
    header += (struct.pack("<HHIH", 22, bits, 0, encoding) + bytes.fromhex("000000001000800000aa00389b71")) * extensible
    chunks = b"fmt " + struct.pack("<I", len(header)) + header + b"LIST\3\0\0\0abc\0"
    chunks += b"data" + struct.pack("<I", len(data) if length is None else length) + data
    return b"RIFF" + struct.pack("<I", 4 + len(chunks)) + b"WAVE" + chunks


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (bytes([0, 128, 192]), {"bits": 8}),
        (struct.pack("<3h", -(2**15), 0, 2**14), {"length": 0xFFFFFFFF}),
        (struct.pack("<3h", -(2**15), 0, 2**14), {"length": 0}),
        (bytes.fromhex("000080 000000 000040"), {"bits": 24}),
        (struct.pack("<3i", -(2**31), 0, 2**30), {"bits": 24, "width": 4}),
        (struct.pack("<3i", -(2**31), 0, 2**30), {"bits": 20, "width": 4}),
        (struct.pack("<3i", -(2**31), 0, 2**30), {"bits": 32}),
        (struct.pack("<3d", -1, 0, 0.5), {"encoding": 3, "bits": 64}),
        (struct.pack("<6f", -1, -1, 1, -1, 0, 1), {"encoding": 3, "bits": 32, "channels": 2}),
    ],
)
def test_every_kind_of_sample(tmp_path, data, options, extensible):
    (tmp_path / "a.wav").write_bytes(wav(data, extensible=extensible, **options))
    samples, rate = read_sound(tmp_path / "a.wav")
    assert (samples.tolist(), rate) == ([-1, 0, 0.5], 16000)


@pytest.mark.parametrize("mask", [-1, 2**24 - 1], ids=["with the sign", "with zeros"])
@pytest.mark.parametrize(("step", "extensible"), [(1, False), (256, False), (1, True)])
def test_samples_in_the_low_bytes_of_their_words(tmp_path, mask, step, extensible):
    levels = np.arange(-30000, 30000, 7, dtype="<i4") * step
    (tmp_path / "a.wav").write_bytes(wav((levels & mask).tobytes(), bits=24, width=4, extensible=extensible))
    assert (read_sound(tmp_path / "a.wav")[0] * 2**23 == levels).all()


@pytest.mark.parametrize(("name", "subtype"), [("a.flac", "PCM_24"), ("a.aiff", "PCM_16"), ("a.wav", "ULAW")])
def test_other_kinds_of_sound(run, name, subtype):
    soundfile.write(name, [0.5, 0, -0.25], 16000, subtype)
    assert run(identity((3,)), name, *RATE)["outputs"][0]["values"] == pytest.approx([0.5, 0, -0.25], abs=0.02)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ID3 and so on", "is not sound"),
        (wav(bytes(100))[:-10], "cut short"),
        (wav(b""), "no sound"),
        (wav(bytes(4), encoding=0x7777, bits=8), "damaged"),
        (wav(bytes(4), rate=5), "at 5 Hz"),
        (wav(struct.pack("<f", np.nan), 3, 32), "NaNs"),
        (wav(struct.pack("<f", 0.3), bits=24, width=4), "says 24 bits, but its words of 32 bits are full"),
    ],
)
def test_bad_sound(tmp_path, content, message):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(InputError, match=f"a.wav: .*{message}"):
        read_sound(tmp_path / "a.wav")


@pytest.mark.parametrize("rate", [16000, 8000])
def test_sound_is_resampled_without_aliases(run, rate):
    phases = 2 * np.pi * np.arange(44100) / 44100
    tones = 0.5 * np.sin(440 * phases) + 0.3 * np.sin(11000 * phases)
    Path("a.wav").write_bytes(wav(tones.astype("<f4").tobytes(), 3, 32, rate=44100))
    run(identity((1, 5), open_axes="all"), "a.wav", "-o", "out.npy", "--sample-rate", rate)
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    np.testing.assert_allclose(np.load("out.npy")[0, 200:-200], expected[200:-200], atol=1e-3)


def test_a_long_sound_runs_in_windows(run):
    Path("a.wav").write_bytes(wav(struct.pack("<5h", 1, 2, 3, 4, 5)))
    report = run(identity((2,), np.int16), "a.wav", "--labels", "labels.txt", "-o", "out.npy", *RATE)
    assert np.load("out.npy").tolist() == [[1, 2], [3, 4], [5, 0]]
    assert [(item["label"], item["score"]) for item in report["classes"]] == [("cat", 3), ("dog", 2)]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (identity(PLANAR), ["cut.png"], "cannot read cut.png"),
        (identity(PLANAR), ["missing.jpg"], "cannot read missing.jpg: No such file"),
        (identity(PLANAR), ["a.wav"], "sound needs an input that is one row of samples"),
        (identity((1, 9)), ["wide.png"], "a picture needs an input with a height"),
        (identity((1, 9)), ["a.wav", "--mean", "3"], "need a picture among the inputs"),
        (identity((1, 9)), ["a.wav", "--labels", "labels.txt", *RATE], "labels are for 2 classes, but the model has 9"),
        (identity((1, 9)), ["a.wav", "--labels", "wide.png"], "it is not text in UTF-8"),
        (identity(PLANAR), ["wide.png", "--top", "1", *UNIT], "no output is one score for each class"),
        (identity(PLANAR), ["wide.png", "--draw", "out.png", *UNIT], "the model is no known detector"),
        (identity(PLANAR), ["wide.png", "--draw", "wide.png"], "will not write over wide.png"),
        (identity(PLANAR), ["wide.png", "--draw", "labels.txt"], "its name must end in one of .png"),
        (identity(PLANAR), ["wide.png", "--scale", "1/0"], "is not a number"),
        (answering(PLANAR, np.full((1, 56, CELLS), 30)), ["wide.png", "--top", "1"], "scores are not from 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(run, model, arguments, message):
    Path("cut.png").write_bytes(Path("wide.png").read_bytes()[:60])
    Path("a.wav").write_bytes(wav(bytes(18)))
    assert message in run(model, *arguments)
    assert not Path("out.png").exists()


@needs_zoo
@pytest.mark.parametrize(
    ("name", "labels", "key", "label"),
    [
        ("mobilenet_v2_int8", "imagenet_1000", "classes", "Egyptian cat"),
        ("ssd_mobilenet_v1_uint8", "coco_90", "detections", "cat"),
        ("yolox_nano", "coco_80", "detections", "cat"),
    ],
)
def test_real_models_find_the_cat(run, name, labels, key, label):
    best = run(zoo_model(name), MEDIA / "chelsea.png", "--labels", MEDIA / f"{labels}.txt")[key][0]
    assert best["label"] == label
    if key == "detections":
        np.testing.assert_allclose(best["box"], [0, 0, 451, 300], atol=45)


@needs_zoo
def test_an_ssd_refuses_the_labels_of_another_numbering(run):
    error = run(zoo_model("ssd_mobilenet_v1_uint8"), MEDIA / "chelsea.png", "--labels", MEDIA / "coco_80.txt")
    assert "the labels are for 80 classes, but the model has 90" in error


@needs_zoo
def test_yamnet_hears_speech(run):
    assert (
        run(
            zoo_model("yamnet"),
            MEDIA / "jfk.wav",
        )["classes"][0]["label"]
        == "Speech"
    )

"""`run` on videos."""

import json
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.video.reformatter import ColorRange, Colorspace
from support.media import channel_means, finding_red, running

from tensorkiln.tasks.vision.video import open_video

TICK = Fraction(1, 1000)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = running(capsys)
    return lambda *arguments: command(*arguments, as_json=False)


def write_video(name, pictures, times=None, *, prepare=None, colours=(Colorspace.ITU601, ColorRange.MPEG), **options):
    """Times are in milliseconds."""
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream("h264", 25, {"crf": "4"})
        codec = stream.codec_context
        codec.height, codec.width = pictures[0].shape[:2]
        codec.pix_fmt, codec.time_base = "yuv444p" if codec.width % 2 else "yuv420p", TICK
        codec.colorspace, codec.color_range = colours
        if prepare:
            prepare(stream)
        for time, pixels in zip(times or range(0, 40 * len(pictures), 40), pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame = frame.reformat(format=codec.pix_fmt, dst_colorspace=colours[0], dst_color_range=colours[1])
            frame.pts, frame.time_base = time, TICK
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def plain(colour, size=(32, 64)):
    return np.full((*size, 3), colour, np.uint8)


def frames_of(name):
    with open_video(name) as video:
        frames = list(video.frames())
    assert video.damage is None
    return frames


def lines(text):
    return list(map(json.loads, text.splitlines()))


@pytest.mark.parametrize("name", ["a.mp4", "a.MKV", "a.ts"])
def test_a_line_for_each_frame(run, name):
    write_video(name, [plain((red, 0, 0)) for red in (255, 0, 204)], [0, 40, 1000])
    found = lines(run(finding_red(), name, "--threshold", 0.5))
    assert [(line["frame"], line["time"]) for line in found] == [(0, 0), (1, 0.04), (2, 1)]
    scores = [[each["score"] for each in line["detections"]] for line in found]
    assert scores == [[pytest.approx(1, abs=0.02)], [], [pytest.approx(0.8, abs=0.02)]]
    assert found[0]["detections"][0]["box"] == [16, 8, 48, 24]


def test_classes_and_plain_outputs(run):
    write_video("a.mp4", [plain((0, 255, 0))])
    assert lines(run(channel_means(), "a.mp4", "--normalise", "unit", "--top", 1))[0]["classes"][0]["class"] == 1
    [line] = lines(run(channel_means(), "a.mp4", "--normalise", "unit"))
    assert line["outputs"][0]["values"] == pytest.approx([0, 1, 0], abs=0.02)


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv"])
def test_a_drawn_video_keeps_its_times_and_colours(run, name):
    write_video("a.mp4", [plain((200, 30, 90), (99, 201))] * 4, [0, 20, 500, 540])
    assert run(finding_red(), "a.mp4", "--draw", name, "-o", "out.jsonl") == ""
    assert len(lines(Path("out.jsonl").read_text())) == 4
    frames = frames_of(name)
    assert [frame.seconds for frame in frames] == pytest.approx([0, 0.02, 0.5, 0.54])
    pixels = frames[-1].pixels.astype(int)
    assert pixels.shape == (100, 202, 3)
    assert np.abs(pixels[50, 100] - (200, 30, 90)).max() <= 6 and pixels[73:76, 100, 1].max() > 120


@pytest.mark.parametrize("space", [Colorspace.ITU601, Colorspace.ITU709])
@pytest.mark.parametrize("levels", [ColorRange.MPEG, ColorRange.JPEG])
def test_colours_follow_the_tags(run, space, levels):
    write_video("a.mp4", [plain((30, 200, 60))], colours=(space, levels))
    np.testing.assert_allclose(frames_of("a.mp4")[0].pixels[16, 32], (30, 200, 60), atol=3)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_turned_upright(run, turns, is_mirrored):
    stored = plain(0)
    stored[:16, :16] = 255
    write_video("a.mp4", [stored] * 2, prepare=lambda stream: stream.set_display_rotation(90 * turns, is_mirrored))
    shown = np.rot90(stored, turns)[:, :: -1 if is_mirrored else 1]
    assert np.array_equal(frames_of("a.mp4")[1].pixels > 127, shown > 127)


def test_reordered_frames_in_avi_get_their_times(run):
    write_video("a.avi", [plain(9)] * 8, prepare=lambda stream: setattr(stream, "time_base", Fraction(1, 25)))
    assert [frame.seconds for frame in frames_of("a.avi")] == pytest.approx(np.arange(8) / 25)


def test_wide_pixels_become_square(run):
    write_video("a.mp4", [plain(9)], prepare=lambda stream: setattr(stream, "sample_aspect_ratio", Fraction(3, 2)))
    assert frames_of("a.mp4")[0].pixels.shape == (32, 96, 3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("damage", ["cut short", "overwritten"])
def test_what_a_damaged_video_still_has_is_written(run, name, damage):
    write_video(name, np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8), movflags="faststart")
    content = Path(name).read_bytes()
    half = len(content) // 2
    Path(name).write_bytes(content[:half] + (b"" if damage == "cut short" else bytes(3000) + content[half + 3000 :]))
    error = run(finding_red(), name, "-o", "out.jsonl")
    count = len(lines(Path("out.jsonl").read_text()))
    assert 5 < count <= 30 and f"The {count} frames that could be decoded" in error


@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile real.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n"],
    ids=["concat", "hls"],
)
def test_a_playlist_is_not_followed(run, playlist):
    write_video("real.ts", [plain(255)] * 3)
    Path("a.mp4").write_text(playlist)
    assert "a.mp4: it is not a video" in run(finding_red(), "a.mp4")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["file:a.mp4"], "No such file|Invalid argument"),
        (["empty.mp4"], "it is not a video"),
        (["a.mp4", "a.mp4"], "a video must be the only input"),
        (["a.mp4", "-o", "out.npz"], "name it out.jsonl"),
        (["a.mp4", "--draw", "out.png"], "name it out.mp4"),
        (["a.mp4", "--draw", "a.mp4"], "will not write over a.mp4"),
    ],
)
def test_errors_name_the_cause(run, arguments, message):
    write_video("a.mp4", [plain(0)])
    Path("empty.mp4").touch()
    error = run(finding_red(), *arguments)
    assert any(each in error for each in message.split("|"))


def test_without_pyav_the_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install 'tensorkiln[video]'" in run(finding_red(), "a.mp4")

"""Sound from files and arrays, block by block."""

import errno
import io
import struct
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr

from tensorkiln import InputError
from tensorkiln.system.limits import LimitError
from tensorkiln.tasks.speech import wav
from tensorkiln.tasks.speech.sound import read_sound
from tensorkiln.tasks.speech.streams import stream_sound

RATE = 8000
PCM = (12000 * np.sin(np.arange(10 * RATE) / 9) * np.sin(np.arange(10 * RATE) / 700)).astype(np.int16)
"""Longer than a block."""
TONE = PCM / np.float32(2**15)
ID3 = b"ID3\4\0\0\0\0\1\0" + bytes(128)


def encoded(format, samples=PCM, rate=RATE, subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


@pytest.fixture(scope="module")
def files():
    return {format: encoded(format) for format in ("WAV", "FLAC", "MP3", "OGG", "AIFF", "AU", "RF64", "W64")} | {
        "OPUS": encoded("OGG", PCM[: 4 * RATE], subtype="OPUS")
    }


def heard(sound, rate=None, wanted=RATE):
    blocks = list(stream_sound(sound, rate, wanted))
    assert all(block.dtype == np.float32 and block.ndim == 1 for block in blocks)
    return np.concatenate(blocks)


class Pipe:
    def __init__(self, content):
        self.read = io.BytesIO(content).read


def test_every_format_from_a_path_bytes_or_an_open_file(files, tmp_path):
    for content in files.values():
        (path := tmp_path / "sound").write_bytes(content)
        expected, later = soundfile.read(path, dtype="float32")[0], io.BytesIO(b"abc" + content)
        later.read(3)
        for sound in (path, str(path), content, bytearray(content), later, Pipe(content)):
            np.testing.assert_allclose(heard(sound), expected, atol=1e-6)
        assert not later.closed


def test_resampling_leaves_no_seams(files):
    np.testing.assert_allclose(heard(files["WAV"], wanted=16000), soxr.resample(TONE, RATE, 16000), atol=1e-6)
    assert heard(files["WAV"], RATE, 16000).tolist() == heard(PCM, RATE, 16000).tolist()
    assert len(heard([0.5], 48000)) == 0


@pytest.mark.parametrize(
    "samples",
    [
        PCM,
        PCM.astype(">i2"),
        PCM.astype(np.int32) << 16,
        (PCM.astype(int) + 2**15).astype(np.uint16),
        TONE.astype(float),
        TONE.tolist(),
        TONE[None, None],
        TONE[:, None],
        np.stack([2 * TONE, 0 * TONE]),
        np.stack([PCM, PCM], 1),
        np.stack([PCM, -PCM], 1),
        np.stack([0 * PCM, PCM, -PCM]),
    ],
)
def test_arrays_alone_and_in_pairs(samples):
    for arguments in [(samples, RATE), ((samples, RATE),), ([float(RATE), samples],), ((samples, RATE), RATE)]:
        np.testing.assert_array_equal(heard(*arguments), TONE)


def test_bytes_are_centred_and_a_file_whose_channels_cancel_is_heard():
    assert heard(np.uint8([0, 128, 192]), RATE).tolist() == [-1, 0, 0.5]
    np.testing.assert_array_equal(heard(encoded("WAV", np.stack([PCM, -PCM], 1))), TONE)


@pytest.mark.parametrize(
    ("sound", "rate", "message"),
    [
        (TONE, None, "give sample_rate"),
        (TONE, 16, "sample_rate is 16: it must be from 1000"),
        (TONE, 8000.5, "whole Hz"),
        ((TONE, RATE), 16000, "comes with the rate 8000"),
        (np.append(TONE, np.nan), RATE, "NaNs"),
        (PCM.astype(np.float32), RATE, "divide them by their full scale"),
        (PCM.tolist(), RATE, "int64 .* does not tell its scale"),
        (PCM.astype(np.int32), RATE, "int32 .* does not tell its scale"),
        (np.zeros((0, 2)), RATE, "holds no sound"),
        (np.zeros((80, 3000)), RATE, r"shape \(80, 3000\)"),
        ([[0.0], [0.0, 0.1]], RATE, "no array of samples"),
        (["a.wav", "b.wav"], None, "but this holds <U5"),
        (None, None, "of the type NoneType"),
        (b"", None, "it is empty"),
        (b"some text, and no sound", None, "is not sound"),
        (b"\0\0\0\x20ftypM4A " + bytes(99), None, "M4A.*ffmpeg -i"),
        (b"\x1aE\xdf\xa3" + bytes(99), None, "WebM.*ffmpeg -i"),
        (b"RIFF\0\0\0\0WAVE" + bytes(99), None, "damaged"),
        (encoded("WAV", PCM[:0]), None, "holds no sound"),
        (encoded("WAV", PCM[:9]), 16000, "is at 8000 Hz"),
        (encoded("WAV", PCM[:99].astype(float), subtype="FLOAT"), None, "divide them"),
        (io.StringIO("text"), None, "open as text"),
        (".", None, "a folder"),
        ("absent.wav", None, "absent.wav: No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_can_be_known_is_refused_by_the_call(sound, rate, message):
    with pytest.raises(InputError, match=message):
        stream_sound(sound, rate, 16000)


def test_a_file_that_is_cut_short_is_refused_by_the_call(files):
    for content in files.values():
        with pytest.raises(InputError, match="cut short"):
            stream_sound(content[: len(content) * 9 // 10], None, RATE)


@pytest.mark.parametrize("format", ["FLAC", "MP3", "OGG", "OPUS"])
def test_damage_loses_no_sound_silently(files, format):
    content = bytearray(files[format])
    content[len(content) // 2 : len(content) // 2 + 1500] = np.random.default_rng(0).bytes(1500)
    with pytest.raises(InputError, match="damaged"):
        heard(content)


def test_tags_change_nothing(files):
    for format in ("FLAC", "MP3", "OGG"):
        np.testing.assert_array_equal(heard(ID3 + files[format] + b"TAG" + bytes(125)), heard(files[format]))
    np.testing.assert_array_equal(heard(ID3 + bytes(50) + files["MP3"] + bytes(5000)), heard(files["MP3"]))


@pytest.mark.parametrize("format", ["MP3", "OGG"])
def test_joined_files_are_heard_to_the_end(files, format):
    content = ID3 * (format == "MP3") + files[format]
    np.testing.assert_array_equal(heard(content * 2), np.tile(heard(content), 2))
    with pytest.raises(InputError, match="changes from 16000 to 8000 Hz"):
        heard(encoded(format, PCM[:RATE], 16000) + content)


def test_an_mp3_without_a_count_is_heard_past_the_length_that_its_first_frame_suggests(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, RATE)
    content = encoded("MP3", np.concatenate([noise, np.zeros(60 * RATE)]))
    (path := tmp_path / "a.mp3").write_bytes(content[600:])
    assert len(heard(path)) / RATE == pytest.approx(61, abs=1)


def test_files_that_were_written_to_a_pipe(files, monkeypatch):
    monkeypatch.setattr(wav, "_LONGEST_PART", 50_001)
    np.testing.assert_array_equal(heard(files["WAV"][:40] + struct.pack("<I", 2**32 - 1) + files["WAV"][44:]), TONE)
    np.testing.assert_array_equal(heard(files["FLAC"][:22] + bytes(4) + files["FLAC"][26:]), TONE)


def test_a_failing_disk_is_not_the_end_of_the_sound(files):
    class Failing(io.BytesIO):
        def read(self, count):
            if 140_000 < self.tell() < 150_000:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(count)

    with pytest.raises(InputError, match="Input/output error"):
        heard(Failing(files["WAV"]))


def test_a_small_file_of_great_length_takes_little_memory(files, tmp_path, monkeypatch):
    (path := tmp_path / "a.flac").write_bytes(encoded("FLAC", np.zeros(1000 * RATE, np.int16)))
    tracemalloc.start()
    try:
        assert sum(map(len, stream_sound(path, None, 16000))) == 1000 * 16000
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    monkeypatch.setenv("TENSORKILN_SOUND_BYTES", "1000000")
    with pytest.raises(LimitError, match="raise TENSORKILN_SOUND_BYTES"):
        read_sound(path)
    with pytest.raises(InputError, match="cut short"):
        heard(files["FLAC"][:22] + b"\xff" * 4 + files["FLAC"][26:])

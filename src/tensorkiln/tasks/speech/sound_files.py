"""Sound files of any length, decoded by libsndfile one block after another."""

from __future__ import annotations

import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, TypeAlias

import numpy as np
import soundfile  # type: ignore[import-untyped]

from tensorkiln.errors import InputError
from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.model.preprocessing.declared import SAMPLE_RATES
from tensorkiln.tasks.speech import mp3, ogg, wav
from tensorkiln.tasks.speech.channels import block_length, mixed
from tensorkiln.tasks.speech.parts import Part

SoundFile: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

_FOREIGN = {
    rb"....ftyp": "MP4 or M4A",
    rb"\x1aE\xdf\xa3": "WebM or Matroska",
    rb"\xff[\xf0\xf1\xf8\xf9]": "AAC",
    rb"0&\xb2u": "WMA",
    rb"#!AMR": "AMR",
    rb"RIFF....AVI ": "AVI",
}
_UNTOLD_FRAMES, _UNTOLD_BYTES = 2**63 - 1, 0x7F000000
_SHORT_CHUNK = re.compile(r"^ *(?:SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
"""For AIFF, AU, RF64 and Wave64, libsndfile tells this only in its log."""
_SLACK_FRAMES = 4 * 1152
"""Encoders differ in which of an MP3's frames they count."""


class _Forward(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """soundfile would seek after every read, which disturbs MP3's decoder and fails in a FLAC of untold length."""
        return False


def name_of(source: SoundFile) -> str:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.fsdecode(name) if isinstance(name, str | os.PathLike) else "the sound"


def decode(source: SoundFile) -> Iterator[tuple[Array, int]]:
    """At least one block of one channel, in float32 from -1 to 1, each with the rate. That never changes."""
    name, rate = name_of(source), 0
    try:
        with _opened(source) as whole:
            for block, found in _blocks(_parts(whole, name)):
                if found not in SAMPLE_RATES:
                    raise ValueError(f"it is at {found} Hz")
                if rate not in (0, found):
                    raise ValueError(f"it changes from {rate} to {found} Hz, as files do that were joined")
                if not np.isfinite(block).all():
                    raise ValueError("it holds NaNs or infinities")
                yield mixed(block), (rate := found)
        if not rate:
            raise ValueError("it holds no sound")
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot read {name}: it is damaged, or is not sound: {error.error_string}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def _opened(source: SoundFile) -> Iterator[Part]:
    """An open file is read from where it stands, and stays open. One that cannot seek is copied to the disk first."""
    with ExitStack() as stack:
        file: IO[bytes]
        if isinstance(source, str | os.PathLike):
            if os.path.isdir(source):
                raise ValueError("it is a folder, not a sound file")
            file = stack.enter_context(open(source, "rb"))
        else:
            file = io.BytesIO(source) if isinstance(source, bytes | bytearray | memoryview) else source
        if isinstance(file.read(0), str):
            raise ValueError("it is open as text: open it with 'rb'")
        if not (hasattr(file, "seekable") and file.seekable()):
            shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile()))
            (file := copy).seek(0)
        start = file.tell()
        file.seek(0, os.SEEK_END)
        if file.tell() <= start:
            raise ValueError("it stands at its end: go back with seek(0)" if start else "it is empty")
        yield Part(file, start, file.tell())


def _parts(whole: Part, name: str) -> list[Part]:
    start = (content := mp3.without_tags(whole)).at(0, 12)
    if wav.is_wav(start):
        return wav.wav_parts(content)
    if start.startswith(ogg.MAGIC):
        return ogg.ogg_parts(content)
    for magic, kind in _FOREIGN.items():
        if re.match(magic, start, re.DOTALL):
            raise ValueError(f"it is {kind}, which libsndfile lacks: convert it, as with `ffmpeg -i FILE sound.flac`")
    if (name.lower().endswith(".mp3") or len(content) < len(whole)) and not start[:4].isalpha():
        return [mp3.from_first_frame(content) or content]
    return [content]


def _blocks(parts: list[Part]) -> Iterator[tuple[Array, int]]:
    """[frames, channels], with the rate."""
    part: Part | None
    for part in parts:
        while part is not None:
            try:
                least = _least_frames(part)
                with _open(part) as sound:
                    yield from _read(sound, part, least)
                    following = mp3.unread_frames(part) if sound.format == "MP3" else None
            finally:
                part.check()
            part = following


def _open(part: Part) -> _Forward:
    part.seek(0)
    return _Forward(part, "r")


def _least_frames(part: Part) -> int:
    """Those that the header promises. This looks for the last of them, which is far quicker than decoding."""
    with _open(part) as sound:
        if any(int(found) + 8 < int(told) < _UNTOLD_BYTES for told, found in _SHORT_CHUNK.findall(sound.extra_info)):
            raise ValueError("it is cut short")
        is_mpeg = sound.subtype.startswith("MPEG")
        if sound.frames == _UNTOLD_FRAMES or (is_mpeg and not mp3.counts_frames(part)):
            return 0
        least: int = sound.frames - (_SLACK_FRAMES if is_mpeg or sound.format == "OGG" else 0)
        if least > 0 and sound.format in ("FLAC", "MP3") and not _reaches(sound, least):
            raise ValueError(f"it is cut short or damaged: its header tells of {sound.frames / sound.samplerate:.1f} s")
        return least


def _reaches(sound: _Forward, frames: int) -> bool:
    try:
        return bool(sound.seek(frames - 1) == frames - 1 and len(sound.read(1)))
    except soundfile.LibsndfileError:
        return False


def _read(sound: _Forward, part: Part, least: int) -> Iterator[tuple[Array, int]]:
    length, done = block_length(sound.samplerate, sound.channels), 0
    while len(block := sound.read(min(length, sound.frames - done), "int32" if part.shift else "float32", True)):
        done += len(block)
        yield (block << part.shift).astype(FLOAT32) / 2**31 if part.shift else block, sound.samplerate
    if done < least:
        lengths = f"{done / sound.samplerate:.1f} of its {sound.frames / sound.samplerate:.1f} s"
        raise ValueError(f"it is damaged: only {lengths} can be decoded")

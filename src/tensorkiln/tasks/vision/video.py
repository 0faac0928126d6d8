"""Video files, through PyAV. One frame is held at a time."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from tensorkiln.errors import Error, InputError
from tensorkiln.ir.types import Array
from tensorkiln.system.atomic import replacing

WRITTEN_FORMATS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
_SELF_CONTAINED = {
    "format_whitelist": "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,mpegvideo,h264,hevc",
    "protocol_whitelist": "none",
}
"""FFmpeg tells a format by the content, and a playlist would have it open other files and URLs."""
_MOST_PIXELS, _WIDEST_PIXEL = 16384 * 8192, 4
_USUAL_RATE, _TICK = Fraction(25), Fraction(1, 90_000)
_SLACK_SECONDS = 0.25


class VideoFrame(NamedTuple):
    number: int
    seconds: float
    pixels: Array
    """RGB, as a player shows it: upright, and with square pixels."""
    is_damaged: bool


@contextmanager
def open_video(path: str) -> Iterator[Video]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"cannot read {path}: it is not a regular file")
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    with file:
        try:
            limit = {"max_pixels": str(_MOST_PIXELS)}
            container = av.open(file, "r", options=limit, container_options=_SELF_CONTAINED, metadata_errors="replace")
        except (av.FFmpegError, OSError):
            raise InputError(f"cannot read {path}: it is not a video, or is cut short or damaged") from None
        with container:
            yield Video(container, path)


class Video:
    def __init__(self, container: InputContainer, path: str) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise InputError(f"cannot read {path}: it has no pictures that can be decoded")
        stream.codec_context.options = {"max_pixels": str(_MOST_PIXELS)}
        self._container, self._stream, self._path = container, stream, path
        self._start = (container.start_time or 0) / av.time_base
        self.rate = Fraction(stream.guessed_rate or _USUAL_RATE)
        self.damage: str | None = None
        """The first that `frames` has met. It goes on with whatever can be decoded."""

    def frames(self) -> Iterator[VideoFrame]:
        decoded, converter, seconds = self._decoded(), VideoReformatter(), float(-1 / self.rate)
        if (first := next(decoded, None)) is None:
            raise InputError(f"cannot read {self._path}: none of its frames can be decoded")
        # A frame whose side data has been looked at stays until the cyclic collector runs.
        matrix, aspect = first.side_data.get("DISPLAYMATRIX"), self._stream.sample_aspect_ratio or 1
        turn = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2] if matrix else np.eye(2)
        aspect = aspect if 1 / _WIDEST_PIXEL <= aspect <= _WIDEST_PIXEL else 1
        for number, frame in enumerate(itertools.chain([first], decoded)):
            told = self._time(frame, first)
            seconds = seconds + float(1 / self.rate) if told is None else told
            if frame.is_corrupt:
                self._note(f"frame {number} is damaged")
            try:
                rgb = converter.reformat(frame, max(1, round(frame.width * aspect)), frame.height, "rgb24")
            except av.FFmpegError as error:
                raise InputError(f"cannot read {self._path}: its colours have no RGB: {error.strerror}") from None
            yield VideoFrame(number, seconds, _upright(rgb.to_ndarray(), turn), frame.is_corrupt)

    def _time(self, frame: av.VideoFrame, first: av.VideoFrame) -> float | None:
        """AVI has only the times of decoding, which come in the order of the frames."""
        if self._container.format.name != "avi":
            return None if frame.pts is None else frame.time - self._start
        if frame.dts is None or first.dts is None or frame.time_base is None:
            return None
        return float((frame.dts - first.dts) * frame.time_base)

    def _decoded(self) -> Iterator[av.VideoFrame]:
        for packet in self._packets():
            try:
                yield from self._stream.decode(packet)
            except av.FFmpegError:
                self._note("some frames cannot be decoded")

    def _packets(self) -> Iterator[Any]:
        """Those of the pictures, and then None, which drains the decoder. All streams tell where the file ends."""
        end = longest_gap = 0.0
        shown: float | None = None
        try:
            for packet in self._container.demux():
                time = packet.dts if packet.pts is None else packet.pts
                seconds = None if time is None else float((time + (packet.duration or 0)) * packet.time_base)
                end = max(end, seconds or 0)
                if packet.size and packet.stream_index == self._stream.index:
                    if seconds is not None:
                        longest_gap = max(longest_gap, 0 if shown is None else seconds - shown)
                        shown = max(seconds, shown or seconds)
                    if packet.is_corrupt:
                        self._note("some of its data is missing")
                    yield packet
        except (av.FFmpegError, OSError):
            self._note(f"it cannot be read after {end - self._start:.1f} s")
        # Formats differ in whether their duration counts from zero or from the start.
        duration = (self._container.duration or 0) / av.time_base
        if shown is not None and end - min(self._start, 0) < duration - max(_SLACK_SECONDS, longest_gap):
            self.damage = f"it is cut short, at {end - self._start:.1f} s of {duration:.1f}"
        yield None

    def _note(self, damage: str) -> None:
        self.damage = self.damage or damage


def _upright(pixels: Array, turn: Array) -> Array:
    """The row (x, y) times `turn` is where a pixel is shown. It is taken to the nearest right angle."""
    if abs(int(turn[0, 1])) > abs(int(turn[0, 0])):
        pixels, turn = pixels.swapaxes(0, 1), turn[::-1]
    return np.ascontiguousarray(pixels[:: -1 if turn[1, 1] < 0 else 1, :: -1 if turn[0, 0] < 0 else 1])


@contextmanager
def writing_video(path: Path, rate: Fraction) -> Iterator[Callable[[Array, float], None]]:
    """Gives a function that takes a frame's RGB pixels and its time. The file appears whole or not at all."""
    try:
        with replacing(path) as file, _encoding(file, WRITTEN_FORMATS[path.suffix.lower()], rate) as write:
            yield write
    except av.FFmpegError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _encoding(file: IO[bytes], format: str, rate: Fraction) -> Iterator[Callable[[Array, float], None]]:
    """H.264 as every player takes it, whose sides must be even. All frames get the size of the first."""
    with av.open(file, "w", format) as container:
        stream = container.add_stream("h264", rate, {"preset": "veryfast", "crf": "20"})
        codec, converter, last = stream.codec_context, VideoReformatter(), -1
        codec.pix_fmt, codec.time_base, stream.time_base = "yuv420p", _TICK, _TICK
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709

        def write(pixels: Array, seconds: float) -> None:
            nonlocal last
            even = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
            if last < 0:
                codec.height, codec.width = even.shape[:2]
            frame = converter.reformat(
                av.VideoFrame.from_ndarray(even, "rgb24"),
                codec.width,
                codec.height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            frame.pts = last = max(last + 1, round(seconds / _TICK))
            frame.time_base = _TICK
            container.mux(stream.encode(frame))

        yield write
        container.mux(stream.encode())

"""WAV files, fitted to a model's input. Python's `wave` reads no floats, so the chunks are read here."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tensorkiln._media.picture_input import integers
from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, INT16, UINT8, Array, is_float

SOUND_SUFFIXES = (".wav", ".wave")

_INTEGERS, _FLOATS, _EXTENSIBLE = 1, 3, 0xFFFE
_SUBFORMAT_OFFSET = 24
_UNKNOWN_LENGTH = 0x7FFF0000
"""A program that writes to a pipe leaves the data's length at zero, or at least at this."""
_RATES = range(1000, 768001)


def read_sound(path: str | os.PathLike[str]) -> tuple[Array, int]:
    """The mean of the channels, in float32 from -1 to 1, and its rate."""
    try:
        return _decoded(_chunks(memoryview(Path(path).read_bytes())))
    except (OSError, ValueError, struct.error) as error:
        raise InputError(f"cannot read {os.fsdecode(path)}: {getattr(error, 'strerror', error)}") from None


def _chunks(content: memoryview) -> dict[bytes, memoryview]:
    """Up to the data."""
    if bytes(content[:4]) != b"RIFF" or bytes(content[8:12]) != b"WAVE":
        raise ValueError("it is not a WAV file")
    chunks, rest = {}, content[12:]
    while len(rest) >= 8 and b"data" not in chunks:
        name, length = struct.unpack_from("<4sI", rest)
        if name == b"data" and not 0 < length < _UNKNOWN_LENGTH:
            length = len(rest) - 8
        if length > len(rest) - 8:
            break
        chunks[name], rest = rest[8 : 8 + length], rest[8 + length + length % 2 :]
    if b"data" not in chunks or len(chunks.get(b"fmt ", b"")) < 16:
        raise ValueError("it is cut short")
    return chunks


def _decoded(chunks: dict[bytes, memoryview]) -> tuple[Array, int]:
    encoding, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", chunks[b"fmt "])
    if encoding == _EXTENSIBLE:
        [encoding] = struct.unpack_from("<H", chunks[b"fmt "], _SUBFORMAT_OFFSET)
    width = -(-bits // 8)
    if width not in {_INTEGERS: (1, 2, 3, 4), _FLOATS: (4, 8)}.get(encoding, ()):
        raise ValueError(f"its samples are neither plain integers nor floats (format {encoding}, {bits} bits)")
    if not channels or rate not in _RATES:
        raise ValueError(f"it has {channels} channels at {rate} Hz")
    if not (count := len(chunks[b"data"]) // (width * channels) * channels):
        raise ValueError("it holds no sound")
    if encoding == _FLOATS:
        samples = np.frombuffer(chunks[b"data"], f"<f{width}", count)
    else:
        words = np.zeros((count, 4), UINT8)
        words[:, -width:] = np.frombuffer(chunks[b"data"], UINT8, count * width).reshape(count, width)
        if width == 1:  # bytes alone are unsigned
            words[:, -1] ^= 0x80
        samples = words.view("<i4") / 2**31
    return samples.reshape(-1, channels).mean(1).astype(FLOAT32), rate


def resampled(samples: Array, rate: int, new_rate: int) -> Array:
    """Through the spectrum, so that nothing aliases. Silence at the end keeps the two ends apart."""
    if rate == new_rate:
        return samples
    seconds = math.ceil(len(samples) / rate) + 1
    spectrum = np.fft.rfft(samples, seconds * rate, norm="forward")
    result = np.fft.irfft(spectrum, seconds * new_rate, norm="forward")
    return result[: max(1, round(len(samples) * new_rate / rate))].astype(FLOAT32)


def waveform_axis(port: Port) -> int | None:
    """None for an input that cannot be one channel of sound."""
    shape = port.shape or ()
    axis = max((axis for axis, size in enumerate(shape) if size != 1), default=None)
    if axis is None or len(shape) > 3 or port.kind != "tensor" or port.dtype is None:
        return None
    is_numeric = is_float(port.dtype) or port.dtype == INT16 or isinstance(port.scale, float)
    return axis if is_numeric and all(size == 1 or isinstance(size, str) for size in shape[:axis]) else None


def windows(samples: Array, port: Port) -> Iterator[Array]:
    """The input's arrays, one after another. Where its length is fixed, silence fills the last."""
    axis = waveform_axis(port)
    if axis is None or port.shape is None or port.dtype is None:
        found = f"input {port.name!r} is {port.dtype} of the shape {port.shape}"
        raise InputError(f"sound needs an input that is one row of samples, but {found}")
    length = size if isinstance(size := port.shape[axis], int) and size else len(samples)
    shape = [length if at == axis else 1 for at in range(len(port.shape))]
    for start in range(0, len(samples), length):
        part = samples[start : start + length]
        part = np.pad(part, (0, length - len(part))).reshape(shape)
        if not is_float(port.dtype):
            step = port.scale if isinstance(port.scale, float) else 2**-15
            part = integers(part, step, port.zero_point if isinstance(port.zero_point, int) else 0, port.dtype)
        yield part.astype(port.dtype)

"""A sound of any length, in blocks of one channel at a model's rate."""

from __future__ import annotations

import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import soxr  # type: ignore[import-untyped]

from tensorkiln.errors import InputError
from tensorkiln.ir.types import FLOAT32, INT32, Array
from tensorkiln.model.preprocessing.declared import SAMPLE_RATES
from tensorkiln.tasks.speech.channels import block_length, mixed
from tensorkiln.tasks.speech.sound_files import SoundFile, decode, name_of

Samples: TypeAlias = Array | Sequence[float] | Sequence[Sequence[float]]
Sound: TypeAlias = SoundFile | Samples | tuple[Samples, int] | tuple[int, Samples]

_MOST_CHANNELS = 64
_LOUDEST = 32.0
"""A mix in floats may go some way past 1."""


def stream_sound(sound: Sound, rate: int | None, wanted: int) -> Iterator[Array]:
    """float32 from -1 to 1. `rate` is an array's. Only damage further on in a file is raised later than by the call."""
    content, rate = _unpaired(sound, rate)
    if isinstance(content, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(content, "read"):
        blocks, rate = _file_blocks(content, rate)
    elif rate is None:
        _frames(content)
        raise InputError("an array does not tell its rate: give sample_rate, such as 16000")
    else:
        blocks = _array_blocks(_frames(content), rate)
    return blocks if rate == wanted else _resampled(blocks, rate, wanted)


def _unpaired(sound: Any, rate: Any) -> tuple[Any, int | None]:
    if isinstance(sound, tuple | list) and len(sound) == 2 and sum(isinstance(x, numbers.Real) for x in sound) == 1:
        own, sound = sound if isinstance(sound[0], numbers.Real) else sound[::-1]
        if rate not in (None, own):
            raise InputError(f"sample_rate is {rate!r}, but the sound comes with the rate {own}")
        rate = own
    if rate is not None and not (isinstance(rate, numbers.Real) and rate in SAMPLE_RATES):
        raise InputError(f"sample_rate is {rate!r}: it must be from {SAMPLE_RATES[0]} to {SAMPLE_RATES[-1]} whole Hz")
    return sound, None if rate is None else int(float(rate))


def _file_blocks(file: SoundFile, given: int | None) -> tuple[Iterator[Array], int]:
    def checked(block: Array) -> Array:
        _check_scale(float(np.abs(block).max()), name_of(file))
        return block

    first, rate = next(decoded := decode(file))
    if given not in (None, rate):
        raise InputError(f"sample_rate is {given}, but {name_of(file)} is at {rate} Hz: a file tells its own rate")
    return itertools.chain([checked(first)], (checked(block) for block, _ in decoded)), rate


def _frames(samples: Any) -> Array:
    """[frames, channels]. The channels are the shorter axis."""
    try:
        array = np.asarray(samples)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the sound is no array of samples: {error}") from None
    if array.dtype.kind not in "fiu" or not array.ndim:
        found = f"holds {array.dtype}" if array.ndim else f"is of the type {type(samples).__name__}"
        raise InputError(f"a sound is a file's path or bytes, an open file, or an array of numbers, but this {found}")
    if not array.size:
        raise InputError("the array holds no sound")
    frames = np.atleast_2d(array.squeeze())
    if frames.ndim > 2 or min(frames.shape) > _MOST_CHANNELS:
        raise InputError(f"the sound has the shape {array.shape}, which is neither [samples] nor [samples, channels]")
    return frames.T if len(frames) < frames.shape[1] else frames


def _array_blocks(frames: Array, rate: int) -> Iterator[Array]:
    peak, dtype = float(np.abs([float(frames.min()), float(frames.max())]).max()), frames.dtype
    if not np.isfinite(peak):
        raise InputError("the sound holds NaNs or infinities")
    if dtype.kind == "f":
        _check_scale(peak, "the sound")
    elif peak and (dtype.itemsize > INT32.itemsize or (dtype == INT32 and peak <= 2**15)):
        problem = f"the sound is {dtype} and reaches {peak:.0f}, which does not tell its scale"
        raise InputError(f"{problem}: give it in its own type, such as int16, or as floats from -1 to 1")
    scale = 1.0 if dtype.kind == "f" else 2.0 ** (8 * dtype.itemsize - 1)
    middle, length = float(dtype.kind == "u"), block_length(rate, frames.shape[1])
    return (mixed(frames[at : at + length].astype(FLOAT32) / scale - middle) for at in range(0, len(frames), length))


def _check_scale(peak: float, name: str) -> None:
    if peak > _LOUDEST:
        advice = "divide them by their full scale, such as 32768 for 16 bits"
        raise InputError(f"the samples of {name} reach {peak:.5g}, but floats range from -1 to 1: {advice}")


def _resampled(blocks: Iterable[Array], rate: int, wanted: int) -> Iterator[Array]:
    resampler = soxr.ResampleStream(rate, wanted, 1, "float32")
    yield from (resampler.resample_chunk(np.ascontiguousarray(block)) for block in blocks)
    yield resampler.resample_chunk(np.empty(0, FLOAT32), last=True)

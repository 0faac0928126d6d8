"""A sound of any length, in blocks of one channel at a model's rate."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias

import numpy as np
import soxr  # type: ignore[import-untyped]

from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.tasks.speech.sound import read_sound

Sound: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO | Array | tuple[Array, int]


def stream_sound(sound: Sound, rate: int | None, wanted: int) -> Iterator[Array]:
    """float32 from -1 to 1. `rate` is an array's."""
    samples, rate = read_sound(sound) if isinstance(sound, str | os.PathLike) else (np.asarray(sound, FLOAT32), rate)
    samples = samples if rate == wanted else soxr.resample(samples, rate, wanted)
    return (samples[start : start + wanted * 8] for start in range(0, len(samples), wanted * 8))

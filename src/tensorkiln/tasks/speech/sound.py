"""A whole sound, fitted to a model's input."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np
import soxr  # type: ignore[import-untyped]

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, INT16, Array, is_float
from tensorkiln.model.preprocessing.metadata import UNTOLD, Metadata, declared_for
from tensorkiln.model.preprocessing.picture_input import integers
from tensorkiln.system.limits import SOUND_BYTES
from tensorkiln.tasks.speech.sound_files import decode

_LEAST_VARIANCE = 1e-7  # as in transformers


def read_sound(path: str | os.PathLike[str]) -> tuple[Array, int]:
    """One channel, in float32 from -1 to 1, and its rate."""
    samples = bytearray()
    for block, rate in decode(path):  # noqa: B007
        if len(samples) + block.nbytes > SOUND_BYTES.most:
            raise SOUND_BYTES.refusal(f"the sound of {os.fsdecode(path)}")
        samples += block.tobytes()
    return np.frombuffer(samples, FLOAT32), rate


def fit_sound(samples: Array, rate: int, port: Port, given: int | None, metadata: Metadata) -> tuple[list[Array], int]:
    """The input's arrays, and their rate: that which the user gives, or else that which the model declares."""
    if waveform_axis(port) is None:
        found = f"input {port.name!r} is {port.dtype} of the shape {port.shape}"
        raise InputError(f"sound needs an input that is one row of samples, but {found}")
    declared = declared_for(port.name, metadata, is_needed=not given)
    if not (wanted := given or declared.sample_rate):
        advice = f"Give the model's own, such as --sample-rate 16000; the sound is at {rate} Hz"
        raise InputError(f"the sample rate of input {port.name!r} is unknown: {UNTOLD}. {advice}")
    if rate != wanted and not len(samples := soxr.resample(samples, rate, wanted)):
        raise InputError(f"the sound is shorter than one sample at {wanted} Hz")
    if declared.standardises_sound:
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + _LEAST_VARIANCE, dtype=FLOAT32)
    return list(_windows(samples, port)), int(wanted)


def waveform_axis(port: Port) -> int | None:
    """None for an input that cannot be one channel of sound."""
    shape = port.shape or ()
    axis = max((axis for axis, size in enumerate(shape) if size != 1), default=None)
    if axis is None or len(shape) > 3 or port.kind != "tensor" or port.dtype is None:
        return None
    is_numeric = is_float(port.dtype) or port.dtype == INT16 or isinstance(port.scale, float)
    return axis if is_numeric and all(size == 1 or isinstance(size, str) for size in shape[:axis]) else None


def _windows(samples: Array, port: Port) -> Iterator[Array]:
    """The input's arrays, one after another. Where its length is fixed, silence fills the last."""
    axis = waveform_axis(port)
    assert axis is not None and port.shape is not None and port.dtype is not None
    length = size if isinstance(size := port.shape[axis], int) and size else len(samples)
    shape = [length if at == axis else 1 for at in range(len(port.shape))]
    for start in range(0, len(samples), length):
        part = samples[start : start + length]
        part = np.pad(part, (0, length - len(part))).reshape(shape)
        if not is_float(port.dtype):
            step = port.scale if isinstance(port.scale, float) else 2**-15
            part = integers(part, step, port.zero_point if isinstance(port.zero_point, int) else 0, port.dtype)
        yield part.astype(port.dtype)

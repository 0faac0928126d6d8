"""Decoding sound files. It has a NumPy meaning only."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import InputError, ModelError
from tensorkiln.ir.operator import Operator, Requirements
from tensorkiln.ir.symbols import Symbol
from tensorkiln.ir.types import FLOAT32, INT32, STRING, Array, TensorType

_CHUNK, _FORMAT = struct.Struct("<4sI"), struct.Struct("<HHi6xH")
_INTEGERS, _EXTENSIBLE = 1, 0xFFFE


@dataclass(frozen=True)
class DecodeWav(Operator):
    """A string with the bytes of a 16-bit WAV file, as [samples, channels] from -1 to 1, and its sample rate.

    For a size that is a number, the sound is cut, or filled up with silence and with its last channel.
    """

    samples: Symbol | int
    channels: Symbol | int

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        if (inputs[0].dtype, inputs[0].rank) != (STRING, 0):
            raise ModelError(f"a sound file is one string, not {inputs[0]}")
        if any(isinstance(size, int) and size < 0 for size in (self.samples, self.channels)):
            raise ModelError(f"a sound cannot have {self.samples} samples in {self.channels} channels")
        shape = tuple(size if isinstance(size, int) else size.size for size in (self.samples, self.channels))
        return [TensorType(FLOAT32, shape), TensorType(INT32, ())]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            frames, rate = _decode(inputs[0].item().encode(errors="surrogateescape"))
        except (ValueError, struct.error) as error:
            raise InputError(f"the sound is not a 16-bit WAV file: {error}") from None
        pairs = zip((self.samples, self.channels), frames.shape, strict=True)
        samples, channels = (size if isinstance(size, int) else own for size, own in pairs)
        sound = np.zeros((samples, channels), FLOAT32)
        sound[: len(frames)] = frames[:samples, np.minimum(np.arange(channels), frames.shape[1] - 1)] / np.float32(
            1 << 15
        )
        return [sound, np.array(rate, INT32)]


def _decode(file: bytes) -> tuple[Array, int]:
    if file[:4] != b"RIFF" or file[8:12] != b"WAVE":
        raise ValueError("it lacks the header")
    position, chunks = 12, dict[bytes, memoryview]()
    while b"data" not in chunks:
        start = position + _CHUNK.size
        name, length = _CHUNK.unpack(file[position:start].ljust(_CHUNK.size, b"\xff"))
        if start + length > len(file):
            raise ValueError("it is cut short")
        chunks[name], position = memoryview(file)[start : start + length], start + length + length % 2
    encoding, channels, rate, bits = _FORMAT.unpack_from(chunks.get(b"fmt ", b""))
    if encoding not in (_INTEGERS, _EXTENSIBLE) or bits != 16 or not channels:
        raise ValueError(f"it has {channels} channels of {bits} bits, in the encoding {encoding}")
    count = len(chunks[b"data"]) // (2 * channels)
    return np.frombuffer(chunks[b"data"], "<i2", count * channels).reshape(count, channels), rate

"""Where a sound may hold speech, and where it pauses. Whisper invents words for silence and for steady noise."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.tasks.speech.ports import RATE, TICK

TICKS_A_SECOND = RATE // TICK
_FRAME, _BAND_EDGES = 512, (150, 600, 1200, 2400, 4800)
_SYLLABLE, _SURROUNDINGS, _PAUSE = 5, 60, 15
"""In ticks."""
_RISE = 10 ** (7 / 10)  # steady noise wanders by about 5 dB from its least
_INAUDIBLE = 1e-7  # about the power, in a band, of the last bit of 16


class Activity:
    """Times are in ticks. One is active if some band is louder there than somewhere on each side, as in a syllable."""

    def __init__(self, samples: Array) -> None:
        self.length = -(-len(samples) // TICK)
        padded = np.pad(samples, (_FRAME // 2, _FRAME))
        frames = sliding_window_view(padded, _FRAME)[::TICK][: self.length] * np.hanning(_FRAME).astype(FLOAT32)
        spectra, edges = np.fft.rfft(frames).view(FLOAT32), [2 * (edge * _FRAME // RATE) for edge in _BAND_EDGES]
        bands = np.stack([np.square(spectra[:, low:high]).sum(1) for low, high in itertools.pairwise(edges)])
        powers = _around(bands, _SYLLABLE).mean(-1) + _INAUDIBLE * _FRAME
        least = _around(powers, _SURROUNDINGS, _SURROUNDINGS).min(-1)
        floor = np.maximum(least[:, : self.length], least[:, -self.length :])
        self.active: Array = (powers > _RISE * floor).any(0)
        self._levels = np.log(bands.sum(0) + _INAUDIBLE * _FRAME)

    def count(self, start: int, end: int) -> int:
        return int(self.active[max(start, 0) : end].sum())

    def first(self, start: int, end: int) -> int | None:
        """The first active tick."""
        return start + int(self.active[start:end].argmax()) if self.count(start, end) else None

    def quietest(self, start: int, end: int, length: int = _PAUSE) -> int:
        """The middle of the quietest stretch of that length. The latest of equals."""
        start = max(start, 0)
        levels = _around(self._levels, length).mean(-1)[start:end]
        return start + len(levels) - 1 - int(levels[::-1].argmin())


def _around(values: Array, length: int, margin: int | None = None) -> Array:
    """The stretches along the last axis, whose ends are repeated: by default, one around each element."""
    widths = [(0, 0)] * (values.ndim - 1) + [(length // 2 if margin is None else margin,) * 2]
    return sliding_window_view(np.pad(values, widths, "edge"), length, axis=-1)

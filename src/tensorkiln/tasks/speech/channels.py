"""From several channels to one."""

from __future__ import annotations

import numpy as np

from tensorkiln.ir.types import Array

_SECONDS, _MOST_SAMPLES = 8, 1 << 19
_CANCELLED = 0.1


def block_length(rate: int, channels: int) -> int:
    """The frames to mix at a time. Files and arrays share it, and so give the same samples."""
    return min(_SECONDS * rate, _MOST_SAMPLES // channels)


def mixed(block: Array) -> Array:
    """The mean of [frames, channels], or one loud channel where they cancel, as with a wire the wrong way round."""
    if block.shape[1] == 1:
        return block[:, 0]
    channels = np.ascontiguousarray(block.T)
    mean, powers = channels.mean(0), channels.var(1, float)
    of_unrelated = powers.sum() / len(powers) ** 2
    mono: Array = (
        channels[(2 * powers >= powers.max()).argmax()] if mean.var(0, float) < _CANCELLED * of_unrelated else mean
    )
    return mono

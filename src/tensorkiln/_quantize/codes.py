"""Turns ranges into scales, and weights into integers."""

from __future__ import annotations

import numpy as np

from tensorkiln.ir.types import FLOAT32, INT8, UINT8, Array, DType, value_range

_HEADROOM = 4  # 16 bits can spare two for values beyond those of the samples
_SMALLEST_SCALE = 1e-15  # the product of two is still a normal float32


def activation_parameters(lowest: float, highest: float, dtype: DType) -> tuple[Array, Array]:
    """(scale, zero point) for a range that holds zero."""
    first, last = value_range(dtype)
    if dtype.itemsize > 1:
        lowest, highest = lowest * _HEADROOM, highest * _HEADROOM
    scale = max((highest - lowest) / (last - first), _SMALLEST_SCALE) if highest > lowest else 1.0
    return np.array(scale, FLOAT32), np.array(first + round(-lowest / scale), dtype)


def along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))


def channel_scales(weights: Array, axis: int, bits: int = 8) -> Array:
    others = tuple(other for other in range(weights.ndim) if other != axis % weights.ndim)
    return _scales(np.abs(weights).max(others), bits)


def block_scales(weights: Array, axis: int, block_size: int, bits: int) -> Array:
    return _scales(np.maximum.reduceat(np.abs(weights), range(0, weights.shape[axis], block_size), axis), bits)


def _scales(magnitudes: Array, bits: int) -> Array:
    return np.asarray(np.maximum(magnitudes / (2 ** (bits - 1) - 1), _SMALLEST_SCALE), FLOAT32)


def rounded(weights: Array, scales: Array) -> Array:
    return np.asarray(np.rint(weights / scales), INT8)


def nibbles(codes: Array) -> Array:
    """Codes plus 8, flat: the first half in the low bits, and the second half in the high ones."""
    low, high = np.pad((codes + 8).astype(UINT8).ravel(), (0, codes.size % 2)).reshape(2, -1)
    return np.asarray(low | high << 4)

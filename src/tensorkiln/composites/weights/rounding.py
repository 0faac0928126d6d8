"""Rounds weights to blocks of 4- or 8-bit codes with a scale each."""

from __future__ import annotations

import numpy as np

from tensorkiln.ir.types import FLOAT32, UINT8, Array, named_dtype

BLOCK = 32
_REACHES = {4: (7.0, 7.4, 7.7, 8.0, 8.3, 8.6, 9.0), 8: (127.0,)}
"""The magnitudes of code that are tried for a block's largest weight. Beyond 8 it is clipped, for finer steps."""
_TINY = np.float32(1e-30)


def quantize_rows(rows: Array, bits: int, size: int = BLOCK) -> tuple[Array, Array]:
    """(codes [rows, blocks, bytes], scales [rows, blocks]) for `(code - 2 ** (bits - 1)) * scale`.

    A scale is negative where the largest weight is positive, as the codes reach one further below zero than above.
    It is exactly a bfloat16, which the kernels keep in 16 bits.
    """
    half = 2 ** (bits - 1)
    padded = np.pad(rows.astype(FLOAT32), ((0, 0), (0, -rows.shape[1] % size)))
    weights = np.ascontiguousarray(padded.reshape(-1, size).T)  # NumPy is slow to reduce a short last axis
    lowest, highest = weights.min(0), weights.max(0)
    peaks = np.where(highest > -lowest, np.maximum(highest, _TINY), np.minimum(lowest, -_TINY))
    codes = np.empty_like(weights)

    def round_to(scales: Array) -> None:
        np.multiply(weights, 1 / scales, out=codes)
        np.rint(codes, out=codes).clip(-half, half - 1, out=codes)

    best, explained = peaks / -half, np.zeros_like(peaks)
    for reach in _REACHES[bits]:
        round_to(peaks / -reach)
        overlap = np.einsum("ij,ij->j", weights, codes)
        fitted = overlap / np.maximum(np.einsum("ij,ij->j", codes, codes), 1)  # by least squares
        gain = overlap * fitted
        best, explained = np.where(gain > explained, fitted, best), np.maximum(gain, explained)
    scales = best.astype(named_dtype("bfloat16")).astype(FLOAT32)
    round_to(scales)
    stored = (codes + half).astype(UINT8)
    if bits == 4:
        stored = np.pad(stored, ((0, size % 2), (0, 0)))
        stored = stored[0::2] | stored[1::2] << 4
    return stored.T.reshape(len(rows), -1, len(stored)), scales.reshape(len(rows), -1)

"""Rounds a checkpoint's matrices to blocks of 32 with a float16 scale each."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tensorkiln import graph
from tensorkiln.ir.types import FLOAT16, FLOAT32, UINT8, Array
from tensorkiln.model.model import Model
from tensorkiln.ops.ggml import LAYOUTS
from tensorkiln.ops.packed import LARGEST_ROUNDED

_REACHES = (*np.linspace(0.82, 1.18, 13), *np.linspace(-0.78, -1.0, 7))
"""Where a block's largest weight is tried, as a share of the lowest level. Beyond 1 it is clipped, for finer steps."""
_TINY = 1e-30


def encode_rows(rows: Array, format: str, importance: Array | None = None) -> Array:
    """To rows of bytes. Raises OverflowError if a scale is no float16.

    Where the format has a table of levels, each scale is searched for, and each column's error weighs its `importance`.
    """
    layout, padding = LAYOUTS[format], -rows.shape[1] % LAYOUTS[format].elements

    def by_block(matrix: Array) -> Array:  # NumPy is slow to reduce a short last axis
        whole = np.pad(matrix, ((0, 0), (0, padding))) if padding else matrix
        return np.ascontiguousarray(whole.reshape(-1, layout.elements).T, FLOAT32)

    weights = by_block(rows)
    with np.errstate(all="ignore"):
        if not np.isfinite((peaks := np.abs(weights).max(0)).astype(FLOAT16)).all():
            raise OverflowError
    if layout.levels:
        shares = by_block(np.ones((1, rows.shape[1])) if importance is None else importance[None])
        feeds = {"weights": weights, "shares": np.tile(np.maximum(shares, 1e-8), len(rows))}
        scales, codes = _search(layout.levels, layout.elements).run(feeds).values()
    else:
        scales = (peaks / LARGEST_ROUNDED).astype(FLOAT16)
        levels = np.rint(weights / np.where(scales == 0, 1, scales).astype(FLOAT32))
        codes = (levels.clip(-LARGEST_ROUNDED, LARGEST_ROUNDED) + layout.codes.zero).astype(UINT8)
    stored = np.zeros((layout.size, weights.shape[1]), UINT8)
    layout.codes.write(stored, codes)
    stored[layout.scale : layout.scale + 2] = scales.astype(FLOAT16)[:, None].view(UINT8).T
    return stored.T.reshape(len(rows), -1)


def _nearest(x: graph.Value, levels: Sequence[int], results: Sequence[int]) -> graph.Value:
    found = graph.zeros_like(x) + results[0]
    for below, above, result in zip(levels, levels[1:], results[1:], strict=False):
        found = graph.where(x > (below + above) / 2, float(result), found)
    return found


@functools.cache
def _search(levels: tuple[int, ...], size: int) -> Model:
    """Compiled, as NumPy would take minutes for a billion weights. Each trial's scale is fitted by least squares."""

    def best(weights: graph.Value, shares: graph.Value) -> dict[str, graph.Value]:
        lowest, highest = graph.min(weights, 0), graph.max(weights, 0)
        peaks = graph.where(highest > -lowest, graph.maximum(highest, _TINY), graph.minimum(lowest, -_TINY))
        scaled, scales, explained = weights / peaks, peaks / levels[0], graph.zeros_like(peaks)
        for reach in _REACHES:
            rounded = _nearest(scaled * float(reach * levels[0]), levels, levels)
            overlap = graph.sum(shares * scaled * rounded, 0)
            fitted = overlap / graph.maximum(graph.sum(shares * rounded * rounded, 0), _TINY)
            scales = graph.where(overlap * fitted > explained, fitted * peaks, scales)
            explained = graph.maximum(overlap * fitted, explained)
        codes = _nearest(weights / scales, levels, range(len(levels)))
        return {"scales": scales, "codes": codes.astype(UINT8)}

    blocks = graph.input("float32", (size, "blocks"))
    return graph.build(best, weights=blocks, shares=blocks)

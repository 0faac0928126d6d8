"""Chooses the range of each activation. What it keeps of the samples has a fixed size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, FLOAT64, Array
from tensorkiln.model.layers import Layer

METHODS = ("mse", "minmax", "percentile", "entropy")

_BINS = 2048
_LEVELS = 256
_SMALLEST_FACTOR = 1 / 8
_SHRINKINGS = np.geomspace(1, 1 / 8, 64)

Observations = Callable[[str], Iterable[tuple[str, Mapping[Value, Array]]]]
"""For a named activity: each sample's name, with the tensors that it gives."""


@dataclass
class Calibration:
    ranges: dict[Value, tuple[float, float]] = field(default_factory=dict)
    """Each holds zero."""
    means: dict[Layer, Array] = field(default_factory=dict)
    """Of the channels of a layer's input, where its bias is to be corrected."""
    factors: dict[Value, Array] = field(default_factory=dict)
    """A tensor is divided by these, one for each channel, before it is rounded. Its range and means are after that."""


def calibrate(
    layers: Sequence[Layer],
    observe: Observations,
    method: str,
    percentile: float,
    *,
    correct_bias: bool,
    equalize: bool,
) -> Calibration:
    """One pass finds the extremes and the means; a second fills histograms between those extremes."""
    ranges = {layer.source: (0.0, 0.0) for layer in layers}
    sums = {layer: np.zeros(()) for layer in layers if correct_bias and layer.is_bias_correctable}
    counts = dict.fromkeys(sums, 0)
    axes = _channel_axes(layers) if equalize else {}
    extremes = {value: (np.zeros((), FLOAT32),) * 2 for value in axes}
    for name, tensors in observe("Finding ranges"):
        for value, (lowest, highest) in ranges.items():
            ranges[value] = float(tensors[value].min(initial=lowest)), float(tensors[value].max(initial=highest))
            if not np.isfinite(ranges[value]).all():
                raise InputError(f"{name}: it makes the model's tensor {value.name!r} NaN or infinite")
        for value, (low, high) in extremes.items():
            x = tensors[value]
            others = tuple(axis for axis in range(x.ndim) if axis != axes[value] % x.ndim)
            low = np.minimum(low, x.min(others, keepdims=True, initial=0))
            extremes[value] = low, np.maximum(high, x.max(others, keepdims=True, initial=0))
        for layer in sums:
            x = np.moveaxis(tensors[layer.node.inputs[0]], layer.form.data_axis, -1)
            if layer.form.kind == "product":
                x = x.reshape(-1, layer.weights.shape[layer.form.depth_axis])
            sums[layer] = sums[layer] + x.sum(tuple(range(x.ndim - 1)), FLOAT64)
            counts[layer] += x.size // x.shape[-1]
    factors = {value: _factors(np.maximum(-low, high)) for value, (low, high) in extremes.items()}
    for value, (low, high) in extremes.items():
        ranges[value] = float((low / factors[value]).min()), float((high / factors[value]).max())
    means = {
        layer: total / counts[layer] / np.ravel(factors.get(layer.source, 1))
        for layer, total in sums.items()
        if counts[layer]
    }
    if method == "minmax":
        return Calibration(ranges, means, factors)
    histograms = {value: np.zeros(_BINS) for value, (lowest, highest) in ranges.items() if highest - lowest > 1e-30}
    for _, tensors in observe("Filling histograms"):
        for value, histogram in histograms.items():
            histogram += _count(tensors[value] / factors.get(value, np.float32(1)), *ranges[value])
    for value, histogram in histograms.items():
        edges = np.linspace(*ranges[value], _BINS + 1)
        if method == "percentile":
            lowest, highest = _percentiles(histogram, edges, percentile)
        else:
            lowest, highest = _cheapest(histogram, edges, _squared_error if method == "mse" else _divergence)
        ranges[value] = min(lowest, 0.0), max(highest, 0.0)
    return Calibration(ranges, means, factors)


def _channel_axes(layers: Sequence[Layer]) -> dict[Value, int]:
    """Of the computed tensors that only convolutions take, and take directly."""
    unfit = {
        layer.source for layer in layers if layer.form.kind != "convolution" or layer.source is not layer.node.inputs[0]
    }
    return {
        layer.source: layer.form.data_axis for layer in layers if layer.source.producer and layer.source not in unfit
    }


def _factors(magnitudes: Array) -> Array:
    """Half of the way to equal ranges, which leaves a quiet channel room to be louder on other data."""
    return np.asarray(np.maximum(np.sqrt(magnitudes / (magnitudes.max() or 1)), _SMALLEST_FACTOR), FLOAT32)


def _count(x: Array, lowest: float, highest: float) -> Array:
    """Without the zeros, which have an exact code in every range."""
    x = x.astype(FLOAT32, copy=False).ravel()
    bins_per_unit, lowest32 = np.float32(_BINS / (highest - lowest)), np.float32(lowest)
    counts = np.bincount(((x - lowest32) * bins_per_unit).clip(0, _BINS - 1).astype(np.intp), minlength=_BINS)
    counts[min(int(-lowest32 * bins_per_unit), _BINS - 1)] -= np.count_nonzero(x == 0)
    return counts


def _percentiles(histogram: Array, edges: Array, percentile: float) -> tuple[float, float]:
    below = np.cumsum(histogram)
    tail = below[-1] * (1 - percentile / 100)
    first, last = np.searchsorted(below, tail, "right"), np.searchsorted(below, below[-1] - tail)
    return float(edges[first]), float(edges[last + 1])


def _cheapest(histogram: Array, edges: Array, cost: Callable[[Array, Array, int, int], float]) -> tuple[float, float]:
    """Moves each end in turn toward zero. A candidate is the bins from `first` up to `last`."""
    zero = -edges[0] / (edges[1] - edges[0])

    def ends(start: int) -> Iterator[int]:
        return iter(dict.fromkeys(round(zero + (start - zero) * factor) for factor in _SHRINKINGS))

    first, last = 0, _BINS
    for _ in range(2):
        last = min(ends(_BINS), key=lambda end: cost(histogram, edges, first, end))
        first = min(ends(0), key=lambda end: cost(histogram, edges, end, last))
    return float(edges[first]), float(edges[last])


def _squared_error(histogram: Array, edges: Array, first: int, last: int) -> float:
    centres, step = (edges[1:] + edges[:-1]) / 2, (edges[last] - edges[first]) / (_LEVELS - 1)
    clipping = (centres - centres.clip(edges[first], edges[last])) ** 2
    return float(histogram @ clipping + histogram[first:last].sum() * step**2 / 12)


def _divergence(histogram: Array, edges: Array, first: int, last: int) -> float:
    """Kullback-Leibler, of the clipped distribution from what the levels keep of the values within the range."""
    inside, clipped = histogram[first:last], histogram[first:last].copy()
    if len(inside) < _LEVELS or not inside.any():
        return np.inf
    clipped[0] += histogram[:first].sum()
    clipped[-1] += histogram[last:].sum()
    levels, used = np.arange(len(inside)) * _LEVELS // len(inside), clipped > 0
    coarse = np.maximum((np.bincount(levels, inside) / np.maximum(np.bincount(levels, used), 1))[levels][used], 1e-4)
    exact = clipped[used] / clipped.sum()
    return float(exact @ np.log(exact * coarse.sum() / coarse))

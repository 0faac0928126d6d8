"""Reads channels-last images at points that a tensor gives."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tensorkiln.builder.basics import absolute, cast, clip, elementwise, equal, floor, narrowed, where, widened
from tensorkiln.builder.building import active
from tensorkiln.builder.shapes import (
    along,
    channels_first,
    channels_last,
    folded_positions,
    gather,
    iota,
    pick,
    reshape,
    unsqueeze,
)
from tensorkiln.composites.resize import cubic_weight
from tensorkiln.composites.windows import conv, tap_positions
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape, Size
from tensorkiln.ir.types import FLOAT64, INT32, is_float
from tensorkiln.ops.movement import PadMode
from tensorkiln.ops.windows import Window

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]

_FARTHEST = 2**30  # keeps the neighbours of any point within int32
_CUBIC_COEFFICIENT = -0.75


@dataclass(frozen=True)
class Tap:
    """A position along one axis for each point. It counts as zero where it is not `inside`."""

    position: Value
    weight: Value | None = None
    inside: Value | None = None


def taps_around(coordinates: Value, extent: Size, mode: Interpolation, outside: PadMode) -> list[Tap]:
    """Each tap that falls outside the axis is brought back on its own, or is zero for "constant"."""

    def tap(position: Value, weight: Value | None) -> Tap:
        if outside != "constant":
            return Tap(folded_positions(position, extent, outside), weight)
        clamped = folded_positions(position, extent, "edge")
        return Tap(clamped, weight, equal(clamped, position))

    coordinates = clip(coordinates, -_FARTHEST, _FARTHEST)
    if mode == "nearest":
        return [tap(cast(elementwise("round", coordinates), INT32), None)]
    below = floor(coordinates)
    first, fraction = cast(below, INT32), coordinates - below
    if mode == "linear":
        return [tap(first, 1 - fraction), tap(first + 1, fraction)]
    return [tap(first + step, cubic_weight(absolute(fraction - step), _CUBIC_COEFFICIENT)) for step in (-1, 0, 1, 2)]


def blend(x: Value, axes: Sequence[Sequence[Tap]], combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Combines the weighted pixels at every choice of one tap for each axis but the channels: [*points, channels]."""

    def term(corner: Sequence[Tap]) -> Value:
        pixels = gather(x, [tap.position for tap in corner])
        if masks := [tap.inside for tap in corner if tap.inside]:
            pixels = where(unsqueeze(functools.reduce(operator.and_, masks), -1), pixels, 0)
        if weights := [tap.weight for tap in corner if tap.weight]:
            pixels = pixels * unsqueeze(functools.reduce(operator.mul, weights), -1)
        return pixels

    active().unrolled(math.prod(map(len, axes)))
    return functools.reduce(combine, map(term, itertools.product(*axes)))


def sample(x: Value, coordinates: Sequence[Value], mode: Interpolation, outside: PadMode) -> Value:
    """Takes coordinates [batch, *points] for each spatial axis, in pixels and of the image's type."""
    batch = Tap(along(iota(x.shape[0]), 0, coordinates[0].rank))
    axes = zip(coordinates, x.shape[1:-1], strict=True)
    return blend(x, [[batch], *(taps_around(points, extent, mode, outside) for points, extent in axes)])


def grid_sample(x: Value, grid: Value, mode: Interpolation, padding: Padding, *, align_corners: bool) -> Value:
    """Of a channels-first image. The grid's points run from -1 to 1, and name the last axis first."""
    rank = x.rank - 2
    if rank < 1 or grid.rank != x.rank:
        raise ModelError(f"{grid.type} is no grid for {x.type}")
    active().same_shape((grid.shape[0], grid.shape[-1]), (x.shape[0], rank), "the grid and the input")
    data, points = channels_last(x), widened(grid)
    if mode != "nearest":
        data = widened(data) if is_float(x.dtype) else cast(data, FLOAT64)
        points = cast(points, data.dtype)
    coordinates = []
    for axis, extent in enumerate(x.shape[2:]):
        doubled = pick(points, -1, rank - 1 - axis) + 1
        coordinates.append(doubled * 0.5 * (extent - 1) if align_corners else (doubled * extent - 1) * 0.5)
    mirror: PadMode = "reflect" if align_corners else "symmetric"
    outside: dict[str, PadMode] = {"zeros": "constant", "border": "edge", "reflection": mirror}
    return channels_first(narrowed(sample(data, coordinates, mode, outside[padding]), x.dtype))


def crop_and_resize(x: Value, images: Value, boxes: Value, shape: Shape, mode: Interpolation, outside: float) -> Value:
    """Channels are last. A box is its first corner and then its last, with 0 and 1 at the outermost pixels' centres."""
    axes, is_inside = [[Tap(along(images, 0, 3))]], []
    for axis, count in enumerate(shape):
        first, last = (along(pick(boxes, 1, at), 0, 3) for at in (axis, axis + 2))
        reach, steps = x.shape[axis + 1] - 1, along(cast(iota(count), boxes.dtype), axis + 1, 3)
        if active().decide(symbols.less(1, count), likely=True):
            points = first * reach + steps * ((last - first) * reach / (count - 1))
        else:
            points = (first + last) * 0.5 * reach + steps
        is_inside.append((points >= 0) & (points <= reach))
        axes.append(taps_around(floor(points + 0.5) if mode == "nearest" else points, reach + 1, mode, "edge"))
    return where(unsqueeze(is_inside[0] & is_inside[1], -1), blend(x, axes), outside)


def affine_grid(theta: Value, size: Shape, *, align_corners: bool, lone_pixel: int) -> Value:
    """For a channels-first image of that size. With aligned corners, an axis of one pixel has it at `lone_pixel`."""
    batch, _, *spatial = size
    rank = len(spatial)
    active().same_shape(theta.shape, (batch, rank, rank + 1), "theta and the image")
    matrix = unsqueeze(widened(theta), range(1, rank + 1))
    result = pick(matrix, -1, rank)
    for axis, extent in enumerate(spatial):
        doubled = cast(along(iota(extent), axis + 1, rank + 2) * 2, matrix.dtype)
        if align_corners:
            steps = (doubled + (1 + lone_pixel) * symbols.equal(extent, 1)) / symbols.maximum(extent - 1, 1)
        else:
            steps = (doubled + 1) / extent
        result = result + pick(matrix, -1, rank - 1 - axis) * (steps - 1)
    return narrowed(result, theta.dtype)


def deformable_conv(
    x: Value,
    weights: Value,
    offsets: Sequence[Value],
    mask: Value | None,
    window: Window,
    groups: int,
    bias: Value | None,
) -> Value:
    """The offsets along each spatial axis, and the mask, are [batch, *positions, *taps, groups of channels]."""
    batch, *spatial, channels = x.shape
    rank, shifted_groups = offsets[0].rank, offsets[0].shape[-1]
    axes = [[Tap(along(iota(batch), 0, rank))]]
    for positions, offset, extent in zip(tap_positions(window, tuple(spatial)), offsets, spatial, strict=True):
        axes.append(taps_around(offset + cast(unsqueeze(positions, -1), x.dtype), extent, "linear", "constant"))
    axes.append([Tap(along(iota(shifted_groups), -1, rank))])
    met = blend(reshape(x, (batch, *spatial, shifted_groups, channels // shifted_groups)), axes)
    if mask:
        met = met * unsqueeze(mask, -1)
    counts, taps = window.positions(tuple(spatial)), math.prod(window.taps)
    rows = reshape(met, (batch, symbols.product(counts), taps, channels))
    result = conv(rows, reshape(weights, (1, taps, *weights.shape[-2:])), Window.plain((1, taps)), groups, bias)
    return reshape(result, (batch, *counts, weights.shape[-1]))

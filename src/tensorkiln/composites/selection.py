"""Sorting, and results whose size depends on the data."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln import builder
from tensorkiln.builder.loops import Step
from tensorkiln.composites.indexing import scatter, zero_of
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import LARGEST_EXTENT, Size, Symbol
from tensorkiln.ir.types import BOOL, INT64, UINT8
from tensorkiln.ops.reduction import Cumulative
from tensorkiln.ops.selection import NonMaxSuppression, NonZero, TopK


def _count_up_to(most: Size) -> Symbol:
    return Symbol(upper=min(symbols.upper_bound(most), LARGEST_EXTENT))


def top_k(x: Value, count: Size, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """The values in order, and their positions. Of equal values, the earlier comes first."""
    values, positions = builder.active().apply(TopK(count, largest), builder.move_axis(x, axis, -1))
    return builder.move_axis(values, -1, axis), builder.move_axis(positions, -1, axis)


def sorting_order(x: Value) -> Value:
    """The positions that sort the last axis upward, stably."""
    return top_k(builder.cast(x, UINT8) if x.dtype == BOOL else x, x.shape[-1], largest=False)[1]


def sort_into_groups(groups: Value, group_count: Size) -> list[Value]:
    """The order that sorts a vector of numbers of groups, its inverse, and where each group then begins and ends."""
    order, limits = sorting_order(groups), builder.unsqueeze(builder.iota(group_count + 1), 1)
    below = builder.cast(builder.unsqueeze(groups, 0) < limits, INT64)
    return [order, sorting_order(order), builder.squeeze(builder.reduce("add", below, [1]), [1])]


def true_positions(flags: Value) -> Value:
    """Of a bool vector."""
    return builder.apply(NonZero(_count_up_to(flags.tensor.count)), flags)


def nonzero_coordinates(x: Value) -> Value:
    """[rank, count], in row-major order."""
    flags = x if x.dtype == BOOL else ~builder.equal(x, zero_of(x.dtype))
    flat = true_positions(builder.reshape(flags, (x.tensor.count,)))
    if not x.rank:
        return builder.full((0, *flat.shape), 0, INT64)
    inner = []
    for extent in reversed(x.shape[1:]):
        inner.append(flat % extent)
        flat = flat / extent
    return builder.stack([flat, *reversed(inner)], 0)


class Distinct(NamedTuple):
    values: Value
    first_positions: Value
    inverse: Value
    """For each slice of the input, its position among `values`."""
    counts: Value


def distinct(x: Value, axis: int, *, ascending: bool) -> Distinct:
    """The distinct slices along an axis, in lexicographic order or as they first occur. NaNs count as one value."""
    rows = builder.flatten(builder.move_axis(x, axis, 0), 1)
    count = rows.shape[0]
    order, places = _lexicographic_order(rows), builder.iota(count)
    current = builder.gather(rows, order)
    previous = builder.gather(current, builder.maximum(places - 1, 0))
    same = builder.equal(current, previous) | ~(builder.equal(current, current) | builder.equal(previous, previous))
    begins_group = builder.equal(places, 0) | ~builder.reduce("minimum", same, [1], keep=False)
    starts = true_positions(begins_group)
    ends = builder.narrow(builder.concat([starts, builder.tensor([count], INT64)], 0), 0, 1, starts.shape[0])
    groups = builder.apply(Cumulative("add", 0), builder.cast(begins_group, INT64)) - 1
    firsts, inverse, counts = builder.gather(order, starts), scatter(groups, [order], groups), ends - starts
    if not ascending:
        by_first = sorting_order(firsts)
        firsts, counts = builder.gather(firsts, by_first), builder.gather(counts, by_first)
        inverse = builder.gather(scatter(by_first, [by_first], builder.iota(starts.shape[0])), inverse)
    return Distinct(builder.gather(x, firsts, axis), firsts, inverse, counts)


def _lexicographic_order(rows: Value) -> Value:
    """One stable sort a column, from the last column to the first."""
    count, width = rows.shape

    def step(index: Size, carried: list[Value]) -> Step:
        [order] = carried
        keys = builder.gather(builder.pick(rows, 1, width - 1 - index), order)
        return None, [builder.gather(order, sorting_order(keys))], []

    return builder.loop(width, [builder.iota(count)], step)[0]


def ordered_corners(boxes: Value) -> Value:
    """Boxes given by any two opposite corners, as their lower corner and then their upper one."""
    one, other = builder.split(boxes, -1, (2, 2))
    return builder.concat([builder.minimum(one, other), builder.maximum(one, other)], -1)


def corners_from_centres(boxes: Value) -> Value:
    """Boxes given by their centre and their sides, as their lower corner and then their upper one."""
    centre, sides = builder.split(boxes, -1, (2, 2))
    return builder.concat([centre - sides * 0.5, centre + sides * 0.5], -1)


def non_max_suppression(
    boxes: Value, scores: Value, limit: Size, most_overlap: Value, least_score: Value | None = None
) -> Value:
    """Rows of (image, class, box): see `NonMaxSuppression`."""
    limit = symbols.clamp(limit, 0, scores.shape[-1])
    thresholds = [builder.reshape(x, ()) for x in (most_overlap, least_score) if x is not None]
    count = _count_up_to(symbols.product(scores.shape[:-1]) * limit)
    return builder.apply(NonMaxSuppression(limit, count), boxes, scores, *thresholds)

"""Slices, splits, paddings and broadcasts whose sizes a tensor gives, as TensorFlow and its descendants define them."""

from __future__ import annotations

from typing import Literal

from tensorkiln import builder
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import LARGEST_EXTENT, Shape, Size


def extents(numbers: Value, count: int | None = None) -> Shape:
    """Sizes that must not be negative."""
    sizes = builder.sizes(numbers)
    if count not in (None, len(sizes)):
        raise ModelError(f"{len(sizes)} sizes are given where {count} are needed")
    for size in sizes:
        builder.require(symbols.less_equal(0, size), "the size {} is negative", size)
    return sizes


def broadcast_to(x: Value, shape: Value) -> Value:
    sizes = extents(shape)
    result = builder.expand(x, sizes)
    builder.active().same_shape(result.shape, sizes, "the broadcast tensor and the shape that is asked for")
    return result


def broadcast_shapes(first: Value, second: Value) -> Value:
    left, right = builder.sizes(first), builder.sizes(second)
    common = []
    for a, b in zip((1,) * (len(right) - len(left)) + left, (1,) * (len(left) - len(right)) + right, strict=True):
        fit = symbols.either(symbols.equal(a, b), symbols.either(symbols.equal(a, 1), symbols.equal(b, 1)))
        builder.require(fit, "the sizes {} and {} cannot be broadcast together", a, b)
        common.append(symbols.select(symbols.equal(a, 1), b, a))
    return builder.tensor(common, first.dtype)


def slice_of(x: Value, begin: Value, size: Value) -> Value:
    """The size -1 takes the rest of an axis."""
    ranges: dict[int, tuple[Size, Size, Size]] = {}
    for axis, (start, given, extent) in enumerate(zip(extents(begin), builder.sizes(size), x.shape, strict=True)):
        count = extent - start if builder.active().decide(symbols.equal(given, -1), likely=False) else given
        for small, large in ((0, count), (start + count, extent)):
            builder.require(symbols.less_equal(small, large), "{} elements from {} exceed {}", count, start, extent)
        ranges[axis] = (start, 1, count)
    return builder.take_ranges(x, ranges)


def split_unevenly(x: Value, sizes: Value, axis: Value, *, output_count: int) -> list[Value]:
    """One size may be -1, for what the others leave."""
    [along], counts = builder.axes_of(x, axis), list(builder.sizes(sizes))
    if len(counts) != output_count:
        raise ModelError(f"it has {output_count} outputs for {len(counts)} parts")
    for position, count in enumerate(counts):
        if builder.active().decide(symbols.equal(count, -1), likely=False):
            counts[position] = x.shape[along] - (sum(counts) - count)
            break
    return builder.split(x, along, counts)


def unpack(x: Value, *, axis: int = 0, output_count: int) -> list[Value]:
    return [builder.squeeze(part, axis) for part in builder.split(x, builder.axis_of(x, axis), [1] * output_count)]


def reverse(x: Value, axes: Value) -> Value:
    for axis in sorted(set(builder.axes_of(x, axes))):
        x = builder.flip(x, axis)
    return x


def mirror_pad(x: Value, paddings: Value, *, mode: Literal["REFLECT", "SYMMETRIC"] = "REFLECT") -> Value:
    widths = extents(paddings, 2 * x.rank)
    return builder.pad(x, widths[::2], widths[1::2], mode="reflect" if mode == "REFLECT" else "symmetric")


def squeeze(x: Value, *, squeeze_dims: tuple[int, ...] = ()) -> Value:
    decide = builder.active().decide
    return builder.squeeze(x, squeeze_dims or [at for at, size in enumerate(x.shape) if decide(symbols.equal(size, 1))])


def split(axis: Value, x: Value, *, num_splits: int, output_count: int) -> list[Value]:
    [along] = builder.axes_of(x, axis)
    if num_splits != output_count:
        raise ModelError(f"it has {output_count} outputs for {num_splits} parts")
    return builder.split(x, along, [x.shape[along] // num_splits] * num_splits)


def pad(x: Value, paddings: Value, fill: Value | None = None) -> Value:
    widths = builder.sizes(paddings)
    if len(widths) != 2 * x.rank:
        raise ModelError(f"{len(widths)} widths are given for {x.rank} axes")
    for width in widths:
        builder.require(symbols.less_equal(0, width), "the padding {} is negative", width)
    return builder.pad(x, widths[::2], widths[1::2], fill)


def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """NumPy's basic indexing: each entry is an ellipsis, a new axis, one position or a range, as its bits say."""
    entries = list(zip(builder.sizes(begin), builder.sizes(end), builder.fixed(strides), strict=True))
    indexed = sum(not (ellipsis_mask | new_axis_mask) >> position & 1 for position in range(len(entries)))
    if indexed > x.rank or (ellipsis_mask % (1 << len(entries))).bit_count() > 1:
        raise ModelError(f"{len(entries)} ranges with the ellipses {ellipsis_mask:b} do not fit {x.rank} axes")
    ranges: dict[int, tuple[Size, Size, Size]] = {}
    shape: list[Size] = []
    axis = 0
    for position, (start, stop, step) in enumerate(entries):
        if ellipsis_mask >> position & 1:
            shape += x.shape[axis : axis + x.rank - indexed]
            axis += x.rank - indexed
            continue
        if new_axis_mask >> position & 1:
            shape.append(1)
            continue
        extent, far = x.shape[axis], LARGEST_EXTENT if step > 0 else -LARGEST_EXTENT
        if begin_mask >> position & 1:
            start = 0 if step > 0 else -1
        if shrink_axis_mask >> position & 1:
            start = start + symbols.less(start, 0) * extent
            inside = symbols.less_equal(0, start) * symbols.less(start, extent)
            builder.require(inside, "index {} is out of range for an axis of size {}", start, extent)
            ranges[axis] = (start, 1, 1)
        else:
            stop = far if end_mask >> position & 1 else stop + start if offset else stop
            ranges[axis] = builder.slice_range(extent, start, stop, step)
            shape.append(ranges[axis][2])
        axis += 1
    return builder.reshape(builder.take_ranges(x, ranges), (*shape, *x.shape[axis:]))

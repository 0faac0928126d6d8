"""Operators that make, measure and rearrange tensors."""

from typing import Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.builder import Sizes
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT32, INT64, STRING, Array

PadMode = Literal["constant", "edge", "reflect", "wrap"]


@imports("Identity")
def identity(x: Value) -> Value:
    return x


@imports("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
    value_string: str | None = None,
    value_strings: tuple[str, ...] | None = None,
) -> Value:
    forms = {
        None: (value, sparse_value),
        FLOAT32: (value_float, value_floats),
        INT64: (value_int, value_ints),
        STRING: (value_string, value_strings),
    }
    given = [np.asarray(item, dtype) for dtype, items in forms.items() for item in items if item is not None]
    if len(given) != 1:
        raise ModelError(f"a constant has one value, not {len(given)}")
    return Value.of(given[0])


@imports("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    return builder.full(builder.sizes(shape), 0.0 if value is None else value)


@imports("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return builder.tensor(x.shape[start:end], INT64)


@imports("Size")
def size_of(x: Value) -> Value:
    return builder.tensor(x.tensor.count, INT64)


@imports("Reshape")
def reshape(x: Value, shape: Sizes, *, allowzero: Literal[0, 1] = 0) -> Value:
    sizes = list(builder.sizes(shape))
    for axis, (size, extent) in enumerate(zip(sizes, () if allowzero else x.shape, strict=False)):
        copies = symbols.equal(size, 0) * (1 - symbols.equal(extent, 0))
        if size == 0 or (size != extent and builder.active().decide(copies, likely=False)):
            sizes[axis] = extent
    return builder.reshape(x, sizes)


@imports("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return builder.flatten(x, axis if axis == x.rank else builder.axis_of(x, axis))


@imports("Squeeze")
def squeeze(x: Value, axes: Sizes | None = None) -> Value:
    if axes is None or not builder.sizes(axes):
        axes = [axis for axis, size in enumerate(x.shape) if builder.active().decide(symbols.equal(size, 1))]
    return builder.squeeze(x, axes)


@imports("Unsqueeze")
@imports("ExpandDims", domain=MICROSOFT)
def unsqueeze(x: Value, axes: Sizes) -> Value:
    return builder.unsqueeze(x, axes)


@imports("Transpose")
def transpose(x: Value, *, perm: tuple[int, ...] | None = None) -> Value:
    return builder.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@imports("Expand")
def expand(x: Value, shape: Value) -> Value:
    return builder.expand(x, builder.sizes(shape))


@imports("Concat")
def concat(*values: Value, axis: int = 1) -> Value:
    return builder.concat(values, axis)


@imports("Split")
def split_(
    x: Value, split: Sizes | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Value]:
    axis = builder.axis_of(x, axis)
    if split is not None and builder.sizes(split):
        return builder.split(x, axis, builder.sizes(split))
    parts = len(builder.active().unrolled(num_outputs or output_count))
    each = symbols.ceiling_quotient(x.shape[axis], parts)
    return builder.split(x, axis, [*[each] * (parts - 1), x.shape[axis] - each * (parts - 1)])


def _reversing_ends(ends: Value, steps: Value) -> Value:
    """As in ONNX Runtime, the largest int32 or int64 means "all the way" in either direction."""
    is_unbounded = builder.equal(ends, 2**31 - 1) | builder.equal(ends, 2**63 - 1)
    return builder.where(is_unbounded & (steps < 0), -symbols.LARGEST_EXTENT, ends)


@imports("Slice", "DynamicSlice")
def slice_(x: Value, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None) -> Value:
    firsts = builder.sizes(starts)
    chosen = range(len(firsts)) if axes is None else builder.axes_of(x, axes)
    strides = (1,) * len(firsts) if steps is None else builder.sizes(steps)
    if len(set(chosen)) < len(chosen):
        raise ModelError("an axis is named twice")
    if isinstance(ends, Value) and isinstance(steps, Value) and min(map(symbols.lower_bound, strides), default=0) < 0:
        ends = _reversing_ends(builder.cast(ends, INT64), steps)
    ranges = zip(chosen, firsts, builder.sizes(ends), strides, strict=True)
    return builder.take_ranges(x, {axis: builder.slice_range(x.shape[axis], *rest) for axis, *rest in ranges})


@imports("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return builder.gather(x, indices, axis)


@imports("Pad", since=2)
@imports("Pad", domain=MICROSOFT)
def pad(
    x: Value,
    pads: Sizes,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: PadMode = "constant",
) -> Value:
    chosen = range(x.rank) if axes is None else builder.axes_of(x, axes)
    widths = builder.sizes(pads)
    if len(widths) != 2 * len(chosen):
        raise ModelError(f"{len(chosen)} axes take {2 * len(chosen)} pads, not {len(widths)}")
    before: list[Size] = [0] * x.rank
    after: list[Size] = [0] * x.rank
    for position, axis in enumerate(chosen):
        before[axis], after[axis] = widths[position], widths[len(chosen) + position]
    return builder.pad(x, tuple(before), tuple(after), value, mode)

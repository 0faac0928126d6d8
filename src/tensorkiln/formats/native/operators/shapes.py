"""Sizes, and operators that only move elements. An axis may count from the back."""

from tensorkiln import builder
from tensorkiln.composites import resize as resizing
from tensorkiln.formats.native.table import entry
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import INT64
from tensorkiln.ops.movement import PadMode


def _shape(sizes: tuple[Value, ...]) -> Shape:
    return tuple(map(builder.size, sizes))


@entry()
def size(x: Value, *, axis: int) -> Value:
    return builder.tensor(x.shape[builder.axis_of(x, axis)], INT64)


@entry()
def iota(count: Value) -> Value:
    return builder.iota(builder.size(count))


@entry(role="selects")
def reshape(x: Value, *sizes: Value) -> Value:
    """One size may be -1."""
    return builder.reshape(x, _shape(sizes))


@entry(role="selects")
def squeeze(x: Value, *, axes: tuple[int, ...]) -> Value:
    return builder.squeeze(x, axes)


@entry(role="selects")
def unsqueeze(x: Value, *, axes: tuple[int, ...]) -> Value:
    return builder.unsqueeze(x, axes)


@entry(role="selects")
def transpose(x: Value, *, axes: tuple[int, ...]) -> Value:
    return builder.transpose(x, builder.axes_of(x, axes))


@entry()
def expand(x: Value, *sizes: Value) -> Value:
    """As NumPy's `broadcast_to`: the result has exactly these sizes."""
    result = builder.expand(x, shape := _shape(sizes))
    builder.active().same_shape(result.shape, shape, "the result and the shape that is wanted")
    return result


@entry()
def concat(*parts: Value, axis: int) -> Value:
    return builder.concat(parts, axis)


@entry()
def narrow(x: Value, start: Value, count: Value, *, axis: int) -> Value:
    """The range must lie within the axis."""
    return builder.narrow(x, axis, builder.size(start), builder.size(count))


@entry()
def slice_(x: Value, start: Value, stop: Value, *, axis: int, step: int = 1) -> Value:
    """As Python's: ends count from the back if they are negative, and are clamped."""
    axis = builder.axis_of(x, axis)
    ends = builder.size(start), builder.size(stop)
    first, stride, count = builder.slice_range(x.shape[axis], *ends, step)
    if step < 0:  # `slice_range` moves a start that is before the axis onto its first element
        count *= symbols.less_equal(0, ends[0] + x.shape[axis])
    return builder.take_ranges(x, {axis: (first, stride, count)})


@entry(role="pads")
def pad(x: Value, fill: Value, *widths: Value, mode: PadMode = "constant") -> Value:
    """`widths` are those before each of the last axes, and then those after."""
    count = len(widths) // 2
    before, after = ((0,) * (x.rank - count) + _shape(side) for side in (widths[:count], widths[count:]))
    return builder.pad(x, before, after, fill, mode)


@entry()
def resize(x: Value, length: Value, *, axis: int, cubic: bool = False, antialias: bool = True) -> Value:
    """By Pillow's bilinear or bicubic filter, which with `antialias` widens as the axis shrinks."""
    axis = builder.axis_of(x, axis)
    stretch = resizing.Stretch.to_size(x.shape[axis], builder.size(length))
    changes = {} if stretch.is_identity else {axis: (stretch, stretch.coordinates("half_pixel"))}
    return resizing.interpolate(
        x, changes, resizing.Filter(-0.5 if cubic else None, antialias=antialias, exclude_outside=antialias)
    )

"""Reshaping, joining, slicing and padding."""

from tensorkiln import builder
from tensorkiln.composites import indexing
from tensorkiln.errors import ModelError
from tensorkiln.formats.tflite.calls import decoded
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import LARGEST_EXTENT, Size
from tensorkiln.ir.types import INT32, INT64


@imports("RESHAPE")
def reshape(x: Value, shape: Value | None = None, *, new_shape: tuple[int, ...] = ()) -> Value:
    """The operand counts only if it is a vector of int32. Old files write a scalar's shape as (0,)."""
    if shape and shape.rank == 1 and (shape.dtype == INT32 or not new_shape):
        return builder.reshape(x, builder.sizes(shape))
    return builder.reshape(x, () if new_shape == (0,) else new_shape)


@imports("SQUEEZE")
def squeeze(x: Value, *, squeeze_dims: tuple[int, ...] = ()) -> Value:
    decide = builder.active().decide
    return builder.squeeze(x, squeeze_dims or [at for at, size in enumerate(x.shape) if decide(symbols.equal(size, 1))])


@imports("TRANSPOSE")
def transpose(x: Value, permutation: Value) -> Value:
    return builder.transpose(x, builder.axes_of(x, permutation))


@imports("CONCATENATION")
def concatenation(first: Value, *rest: Value, axis: int = 0) -> Value:
    return builder.concat([builder.reshape(x, x.shape or (1,)) for x in (first, *rest)], axis)


@imports("SPLIT")
def split(axis: Value, x: Value, *, num_splits: int, output_count: int) -> list[Value]:
    [along] = builder.axes_of(x, axis)
    if num_splits != output_count:
        raise ModelError(f"it has {output_count} outputs for {num_splits} parts")
    return builder.split(x, along, [x.shape[along] // num_splits] * num_splits)


@imports("GATHER", packed=0)
def gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0, input_tensors: tuple[Tensor, ...]) -> Value:
    """The leading `batch_dims` axes are shared by the tensor and the indices."""
    if builder.axis_of(x, axis) == x.rank - 1:
        return _gather(decoded(x, input_tensors[0]), indices, axis, batch_dims)
    return decoded(x, input_tensors[0], lambda rows: _gather(rows, indices, axis, batch_dims))


def _gather(x: Value, indices: Value, axis: int, batch_dims: int) -> Value:
    axis, shared = builder.axis_of(x, axis), batch_dims + indices.rank * (batch_dims < 0)
    if not 0 <= shared <= min(axis, indices.rank):
        raise ModelError(f"batch_dims is {batch_dims}, for axis {axis} and indices of rank {indices.rank}")
    if not shared:
        return builder.gather(x, indices, axis)
    builder.active().same_shape(x.shape[:shared], indices.shape[:shared], "the batches")
    positions = builder.unsqueeze(builder.cast(indices, INT64), range(shared, axis))
    return builder.gather(x, [*indexing.coordinates(x.shape[:axis], positions.rank), positions])


@imports("PAD", "PADV2")
def pad(x: Value, paddings: Value, fill: Value | None = None) -> Value:
    widths = builder.sizes(paddings)
    if len(widths) != 2 * x.rank:
        raise ModelError(f"{len(widths)} widths are given for {x.rank} axes")
    for width in widths:
        builder.require(symbols.less_equal(0, width), "the padding {} is negative", width)
    return builder.pad(x, widths[::2], widths[1::2], fill)


@imports("STRIDED_SLICE")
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

"""Ranges, tiles, and reading and writing at positions that a tensor names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from tensorkiln import builder
from tensorkiln.builder.folding import elements_of
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Operand, Value
from tensorkiln.ir.symbols import LARGEST_EXTENT, Shape, Size
from tensorkiln.ir.types import BOOL, FLOAT64, INT64, STRING, UINT64, DType, is_float, is_integer, kind_of
from tensorkiln.ops.elementwise import FUNCTIONS
from tensorkiln.ops.indexing import Scatter

Combine = Literal["replace", "add", "multiply", "minimum", "maximum", "mean"]
_ZERO_STEP = "the step of a range is zero"


def require_all(condition: Value, message: str, *shown: Size) -> None:
    """As `builder.require`, for every element of a bool tensor."""
    builder.require(builder.size(builder.reduce("minimum", condition, range(condition.rank))), message, *shown)


def zero_of(dtype: DType) -> Value:
    return builder.tensor("" if dtype == STRING else 0, dtype)  # type: ignore[arg-type]


def arithmetic_range(start: Value, limit: Value, step: Value) -> Value:
    """`start + i * step` for as long as it is short of `limit`."""
    builder.active().same_dtype(start.tensor, limit.tensor, step.tensor)
    start, limit, step = (builder.reshape(x, ()) for x in (start, limit, step))
    result = builder.cast(builder.iota(_range_count(start, limit, step)), start.dtype)
    if step.constant != 1:
        result = result * step
    return result if start.constant == 0 else result + start


def _range_count(start: Value, limit: Value, step: Value) -> Size:
    if all(elements_of(x) is not None for x in (start, limit, step)):
        distance, stride = builder.size(limit) - builder.size(start), builder.size(step)
        builder.require(1 - symbols.equal(stride, 0), _ZERO_STEP)
        if symbols.lower_bound(stride) > 0:
            return symbols.maximum(symbols.ceiling_quotient(distance, stride), 0)
        return symbols.maximum(-symbols.quotient(-distance, stride), 0)
    require_all(~builder.equal(step, 0), _ZERO_STEP)
    if is_float(start.dtype):
        steps = builder.elementwise("ceil", builder.cast(limit - start, FLOAT64) / builder.cast(step, FLOAT64))
    elif start.constant == 0 and step.constant == 1:
        steps = limit  # shares its symbol with the shapes that are read from the same value
    else:
        steps = _whole_steps(*(builder.cast(x, INT64) for x in (start, limit, step)))
    count = builder.size(steps)
    builder.require(symbols.less(count, LARGEST_EXTENT), "a range has too many elements")
    return symbols.maximum(count, 0)


def _whole_steps(start: Value, limit: Value, step: Value) -> Value:
    """The distance between two int64 numbers fits only an unsigned type."""
    low, high = builder.where(step > 0, start, limit), builder.where(step > 0, limit, start)
    distance, stride = (builder.bitcast(x, UINT64) for x in (high - low, builder.absolute(step)))
    return builder.where(low < high, builder.minimum((distance - 1) / stride + 1, LARGEST_EXTENT), 0)


def tile(x: Value, repeats: Shape) -> Value:
    builder.active().equal(len(repeats), x.rank, "the numbers of repeats and of axes")
    single: list[Size] = []
    repeated: list[Size] = []
    for count, extent in zip(repeats, x.shape, strict=True):
        single += [extent] if count == 1 else [1, extent]
        repeated += [extent] if count == 1 else [count, extent]
    tiles = builder.expand(builder.reshape(x, single), repeated)
    return builder.reshape(tiles, [count * extent for count, extent in zip(repeats, x.shape, strict=True)])


def coordinates(shape: Shape, rank: int) -> list[Value]:
    """The position along each of the leading axes `shape`, shaped to broadcast against a tensor of that rank."""
    return [builder.along(builder.iota(extent), axis, rank) for axis, extent in enumerate(shape)]


def element_positions(x: Value, indices: Value, axis: int) -> list[Value]:
    """An index tensor for each axis of `x`: `indices` for `axis`, and their own coordinates for the others."""
    builder.active().equal(x.rank, indices.rank, "the ranks of the data and the indices")
    positions = coordinates(indices.shape, indices.rank)
    positions[builder.axis_of(x, axis)] = indices
    return positions


def tuple_positions(tuples: Value) -> list[Value]:
    """An index tensor for each component of the tuples along the last axis."""
    [length] = builder.fixed(tuples.shape[builder.axis_of(tuples, -1)])
    return [builder.pick(tuples, -1, component) for component in range(length)]


def gather_tuples(x: Value, tuples: Value, batch_axes: int = 0) -> Value:
    """The leading `batch_axes` are shared; each tuple indexes the axes that follow them."""
    if not 0 <= batch_axes < min(x.rank, tuples.rank):
        raise ModelError(f"{x.type} and {tuples.type} cannot share {batch_axes} batch axes")
    batch = builder.active().same_shape(tuples.shape[:batch_axes], x.shape[:batch_axes], "the batch axes")
    positions = tuple_positions(tuples)
    if not positions:
        raise ModelError("the index tuples are empty")
    return builder.gather(x, [*coordinates(batch, tuples.rank - 1), *positions])


def unfold(x: Value, axis: int, size: int, step: int) -> Value:
    """The windows along an axis, whose elements lie along a new last one."""
    axis = builder.axis_of(x, axis)
    start, inner = coordinates(((x.shape[axis] - size) // step + 1, size), 2)
    return builder.move_axis(builder.gather(x, start * step + inner, axis), axis + 1, -1)


def scatter(x: Value, positions: Sequence[Value], updates: Value, combine: Combine = "replace") -> Value:
    """`positions` broadcast together and index the leading axes. A mean counts the element of `x` too."""
    if combine == "mean":
        return _scatter_mean(x, positions, updates)
    if x.dtype == BOOL and combine in ("add", "multiply"):
        combine = "maximum" if combine == "add" else "minimum"
    if combine != "replace" and kind_of(x.dtype) not in FUNCTIONS[combine].kinds:
        raise UnsupportedError(f"{combine} of scattered {x.type}")
    return builder.apply(Scatter(combine), x, updates, *builder.active().broadcast(positions))


def scatter_tuples(x: Value, tuples: Value, updates: Value, combine: Combine = "replace") -> Value:
    if positions := tuple_positions(tuples):
        return scatter(x, positions, updates, combine)
    whole = builder.full(tuples.shape[:-1], 0, INT64)
    return builder.squeeze(scatter(builder.unsqueeze(x, 0), [whole], updates, combine), 0)


def _scatter_mean(x: Value, positions: Sequence[Value], updates: Value) -> Value:
    """Integers round down. Their quotients and remainders are summed apart, so that no sum overflows."""
    if not is_float(x.dtype) and not is_integer(x.dtype):
        raise ModelError(f"{x.type} has no mean")
    wide = FLOAT64 if is_float(x.dtype) else UINT64 if x.dtype == UINT64 else INT64
    own, given = builder.cast(x, wide), builder.cast(updates, wide)
    counts = scatter(builder.full(x.shape, 1, wide), positions, builder.full(updates.shape, 1, wide), "add")
    if is_float(x.dtype):
        return builder.cast(scatter(own, positions, given, "add") / counts, x.dtype)
    shares = builder.gather(counts, positions)
    whole, rest = (
        scatter(builder.elementwise(part, own, counts), positions, builder.elementwise(part, given, shares), "add")
        for part in ("divide", "remainder")
    )
    return builder.cast(whole + (rest - rest % counts) / counts, x.dtype)


def one_hot(indices: Value, depth: Size, axis: int, on: Operand, off: Operand) -> Value:
    """An index outside [0, depth) turns nothing on."""
    classes = builder.along(builder.iota(depth), builder.axis_of(indices.rank + 1, axis), indices.rank + 1)
    return builder.where(builder.equal(builder.unsqueeze(builder.cast(indices, INT64), axis), classes), on, off)


def diagonal_numbers(rows: Size, columns: Size) -> Value:
    """Each element's column less its row: 0 on the main diagonal, and positive above it."""
    row, column = coordinates((rows, columns), 2)
    return column - row


def checked_lengths(lengths: Value, batch: Size, longest: Size) -> Value:
    """The lengths of the sequences in a padded batch, as int64."""
    builder.active().same_shape(lengths.shape, (batch,), "the sequence lengths and the batch")
    lengths = builder.cast(builder.reshape(lengths, (batch,)), INT64)
    require_all((lengths >= 0) & (lengths <= longest), "a sequence's length is negative or exceeds {}", longest)
    return lengths


def reverse_sequences(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Reverses the start of each sequence, and leaves its padding in place."""
    time_axis, batch_axis = builder.axes_of(x, (time_axis, batch_axis))
    if time_axis == batch_axis:
        raise ModelError("time and the batch are on one axis")
    rank = max(time_axis, batch_axis) + 1
    ends = builder.along(checked_lengths(lengths, x.shape[batch_axis], x.shape[time_axis]), batch_axis, rank)
    positions = coordinates(x.shape[:rank], rank)
    time = positions[time_axis]
    positions[time_axis] = builder.where(time < ends, ends - 1 - time, time)
    return builder.gather(x, positions)


def gather_in_batches(x: Value, indices: Value, axis: int, batch_dims: int) -> Value:
    """The leading `batch_dims` axes are shared by the tensor and the indices."""
    axis, shared = builder.axis_of(x, axis), batch_dims + indices.rank * (batch_dims < 0)
    if not 0 <= shared <= min(axis, indices.rank):
        raise ModelError(f"batch_dims is {batch_dims}, for axis {axis} and indices of rank {indices.rank}")
    if not shared:
        return builder.gather(x, indices, axis)
    builder.active().same_shape(x.shape[:shared], indices.shape[:shared], "the batches")
    positions = builder.unsqueeze(builder.cast(indices, INT64), range(shared, axis))
    return builder.gather(x, [*coordinates(x.shape[:axis], positions.rank), positions])


def set_diagonal(x: Value, diagonal: Value) -> Value:
    *outer, rows, columns = x.shape
    expected = (*outer, symbols.minimum(rows, columns))
    builder.active().same_shape(diagonal.shape, expected, "the diagonals and what the matrices need")
    by_row = builder.pad(diagonal, (0,) * diagonal.rank, (*(0,) * len(outer), rows - expected[-1]))
    is_diagonal = builder.equal(diagonal_numbers(rows, columns), 0)
    return builder.where(is_diagonal, builder.reshape(by_row, (*outer, rows, 1)), x)


def select_rows(condition: Value, if_true: Value, if_false: Value) -> Value:
    """A vector of conditions chooses along the first axis."""
    by_row = condition.rank == 1 and if_true.rank > 1
    return builder.where(builder.along(condition, 0, if_true.rank) if by_row else condition, if_true, if_false)

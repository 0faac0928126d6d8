"""StableHLO's reading and writing of windows at positions that a tensor names."""

from collections.abc import Sequence

from tensorkiln import builder
from tensorkiln.composites import indexing, selection
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.operators.indexing import update_slice
from tensorkiln.formats.tflite.operators.stablehlo import Integers, placed
from tensorkiln.formats.tflite.operators.stablehlo_reductions import combiner_of
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import INT64
from tensorkiln.passes.specialise import Subgraph


def _others(axes: Sequence[int], rank: int) -> list[int]:
    if len(set(axes)) < len(axes) or not all(0 <= axis < rank for axis in axes):
        raise ModelError(f"{list(axes)} are not distinct axes of {rank}")
    return [axis for axis in range(rank) if axis not in axes]


def _starts(indices: Value, vector_axis: int, axes: Integers) -> tuple[Shape, dict[int, Value]]:
    """The shape of the batch of windows, and for each of these axes of the operand where each window starts."""
    indices = builder.cast(indices, INT64)
    tuples = (
        builder.unsqueeze(indices, -1) if vector_axis == indices.rank else builder.move_axis(indices, vector_axis, -1)
    )
    builder.active().equal(tuples.shape[-1], len(axes), "the numbers of indices and of the axes that they index")
    return tuples.shape[:-1], dict(zip(axes, indexing.tuple_positions(tuples), strict=True))


def _positions(batch: Shape, starts: Sequence[Value], sizes: Shape) -> list[Value]:
    """For each axis, the windows' positions. They broadcast to [*batch, *sizes]."""
    offsets = indexing.coordinates((*batch, *sizes), len(batch) + len(sizes))[len(batch) :]
    ends = (builder.reshape(builder.expand(start, batch), (*batch, *(1,) * len(sizes))) for start in starts)
    return [start if size == 1 else start + offset for start, offset, size in zip(ends, offsets, sizes, strict=True)]


def _require_fit(sizes: Shape, x: Value) -> None:
    for size, extent in zip(sizes, x.shape, strict=True):
        fits = symbols.less_equal(0, size) * symbols.less_equal(size, extent)
        builder.require(fits, "a window of {} does not fit in {}", size, extent)


@imports("STABLEHLO_GATHER", ignores=("indices_are_sorted",))
def gather(
    x: Value,
    indices: Value,
    *,
    offset_dims: Integers = (),
    collapsed_slice_dims: Integers = (),
    start_index_map: Integers = (),
    index_vector_dim: int = 0,
    slice_sizes: Integers = (),
) -> Value:
    """Each start is clamped so that its window fits."""
    _require_fit(slice_sizes, x)
    rest, (batch, starts) = _others(start_index_map, x.rank), _starts(indices, index_vector_dim, start_index_map)
    clamped = [builder.clip(start, 0, x.shape[axis] - slice_sizes[axis]) for axis, start in starts.items()]
    found = builder.take_ranges(x, {axis: (0, 1, slice_sizes[axis]) for axis in rest})
    found = builder.transpose(found, [*starts, *rest])
    if starts:
        found = builder.gather(found, _positions(batch, clamped, tuple(slice_sizes[axis] for axis in starts)))
    else:
        found = builder.expand(found, (*batch, *found.shape))
    found = placed(found, [*range(len(batch)), *(len(batch) + axis for axis in (*starts, *rest))])
    found = builder.squeeze(found, [len(batch) + axis for axis in collapsed_slice_dims])
    return placed(found, [*_others(offset_dims, found.rank), *offset_dims])


@imports("STABLEHLO_SCATTER", ignores=("indices_are_sorted", "unique_indices"))
def scatter(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    update_window_dims: Integers = (),
    inserted_window_dims: Integers = (),
    scatter_dims_to_operand_dims: Integers = (),
    index_vector_dim: int = 0,
    update_computation_subgraph: Subgraph,
) -> Value:
    """An element that falls outside the operand is left out."""
    if (combine := combiner_of(update_computation_subgraph)) is None:
        raise UnsupportedError("an update that is not a replacement, a sum, a product, a minimum or a maximum")
    batch, starts = _starts(indices, index_vector_dim, scatter_dims_to_operand_dims)
    updates = builder.transpose(updates, [*_others(update_window_dims, updates.rank), *update_window_dims])
    updates = builder.unsqueeze(updates, [len(batch) + axis for axis in inserted_window_dims])
    builder.active().same_shape(updates.shape[: len(batch)], batch, "the updates and their indices")
    _require_fit(sizes := updates.shape[len(batch) :], x)
    origin, unindexed = builder.tensor(0, INT64), _others(scatter_dims_to_operand_dims, x.rank)
    starts |= {axis: origin for axis in unindexed if sizes[axis] != x.shape[axis] or not scatter_dims_to_operand_dims}
    order, counts = [*starts, *_others(list(starts), x.rank)], tuple(sizes[axis] for axis in starts)
    count, x = symbols.product((*batch, *counts)), builder.transpose(x, order)
    updates = builder.transpose(updates, [*range(len(batch)), *(len(batch) + axis for axis in order)])
    positions = [
        builder.reshape(builder.expand(each, (*batch, *counts)), (count,))
        for each in _positions(batch, list(starts.values()), counts)
    ]
    is_inside = builder.full((count,), True)
    for position, extent in zip(positions, x.shape, strict=False):
        is_inside = is_inside & (position >= 0) & (position < extent)
    kept = selection.true_positions(is_inside)
    rows = builder.gather(builder.reshape(updates, (count, *x.shape[len(starts) :])), kept)
    return placed(indexing.scatter(x, [builder.gather(each, kept) for each in positions], rows, combine), order)


@imports("STABLEHLO_DYNAMIC_SLICE")
def dynamic_slice(x: Value, *starts: Value, slice_sizes: Integers = ()) -> Value:
    _require_fit(slice_sizes, x)
    axes = enumerate(zip(map(builder.size, starts), slice_sizes, x.shape, strict=True))
    return builder.take_ranges(
        x, {axis: (symbols.clamp(at, 0, whole - size), 1, size) for axis, (at, size, whole) in axes}
    )


@imports("STABLEHLO_DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Value, update: Value, *starts: Value) -> Value:
    return update_slice(x, update, builder.tensor(list(map(builder.size, starts)), INT64))

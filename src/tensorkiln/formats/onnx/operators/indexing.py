"""Operators that make positions, and that read or write at them."""

from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import indexing
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.dtypes import dtype_of
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT64, is_narrow_float

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINES: dict[Reduction, indexing.Combine] = {
    "none": "replace",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
    "mean": "mean",
}


@imports("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: Literal[1, 10, 11, 16] = 1) -> Value:
    working = dtype_of(stash_type) if is_narrow_float(start.dtype) else start.dtype
    operands = (builder.cast(x, working) if is_narrow_float(x.dtype) else x for x in (start, limit, delta))
    return builder.cast(indexing.arithmetic_range(*operands), start.dtype)


@imports("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    return indexing.tile(x, builder.sizes(repeats))


@imports("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return builder.gather(x, indexing.element_positions(x, indices, axis))


@imports("GatherND")
@imports("GatherND", domain=MICROSOFT)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_tuples(x, indices, batch_dims)


@imports("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    return indexing.scatter(x, indexing.element_positions(x, indices, axis), updates, _COMBINES[reduction])


@imports("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    return indexing.scatter_tuples(x, indices, updates, _COMBINES[reduction])


@imports("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = builder.axis_of(cache, axis)
    if axis == 0:
        raise ModelError("the sequence axis cannot be the batch axis")
    *outer, places = indexing.coordinates((*cache.shape[:axis], update.shape[axis]), axis + 1)
    if write_indices is not None:
        builder.active().same_shape(write_indices.shape, cache.shape[:1], "the write indices and the batch")
        if mode == "linear":
            indexing.require_all(write_indices >= 0, "a write index is negative")
        places = places + builder.along(write_indices, 0, axis + 1)
    return indexing.scatter(cache, [*outer, places % cache.shape[axis] if mode == "circular" else places], update)


@imports("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, opset: int) -> Value:
    classes, indices = builder.size(depth), builder.cast(indices, INT64)
    if opset >= 11:
        indices = builder.where(indices < 0, indices + classes, indices)
    pair = builder.reshape(values, (2,))
    return indexing.one_hot(indices, classes, axis, builder.pick(pair, 0, 1), builder.pick(pair, 0, 0))


@imports("Trilu")
@imports("Trilu", domain=MICROSOFT)
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonals = indexing.diagonal_numbers(x.shape[builder.axis_of(x, -2)], x.shape[-1])
    edge = 0 if k is None else builder.reshape(k, ())
    return builder.where(diagonals >= edge if upper else diagonals <= edge, x, indexing.zero_of(x.dtype))


@imports("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise ModelError(f"{x.type} is not a matrix")
    ones = builder.equal(indexing.diagonal_numbers(*x.shape), k)
    return builder.cast(ones, x.dtype if dtype is None else dtype_of(dtype))


@imports("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0) -> Value:
    return indexing.reverse_sequences(x, lengths, time_axis, batch_axis)

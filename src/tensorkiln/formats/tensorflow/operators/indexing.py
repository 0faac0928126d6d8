"""Reading and writing at positions that a tensor names, and choosing elements by their values."""

from collections.abc import Callable
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import indexing, segments, selection
from tensorkiln.composites.slicing import extents
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tensorflow.dtypes import dtype_of
from tensorkiln.formats.tensorflow.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT64

Policy = Literal["", "DEFAULT", "ERROR"]

imports("SparseToDense")(segments.sparse_to_dense)
imports("MatrixSetDiag")(indexing.set_diagonal)


@imports("Gather GatherV2")
def gather(x: Value, indices: Value, axis: Value | None = None, *, batch_dims: int = 0) -> Value:
    [along] = builder.fixed(axis or 0)
    return indexing.gather_in_batches(x, indices, along, batch_dims)


@imports("GatherNd")
def gather_tuples(x: Value, tuples: Value, *, bad_indices_policy: Policy = "") -> Value:
    return indexing.gather_tuples(x, tuples)


@imports("ScatterNd")
def scatter_into_zeros(tuples: Value, updates: Value, shape: Value, *, bad_indices_policy: Policy = "") -> Value:
    return indexing.scatter_tuples(builder.full(extents(shape), 0, updates.dtype), tuples, updates, "add")


def _scatter(combine: indexing.Combine) -> Callable[..., Value]:
    def importer(x: Value, tuples: Value, updates: Value, *, bad_indices_policy: Policy = "") -> Value:
        return indexing.scatter_tuples(x, tuples, updates, combine)

    return importer


imports("TensorScatterUpdate")(_scatter("replace"))
imports("TensorScatterAdd")(_scatter("add"))
imports("TensorScatterMin")(_scatter("minimum"))
imports("TensorScatterMax")(_scatter("maximum"))


@imports("OneHot")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    [count] = extents(depth, 1)
    return indexing.one_hot(indices, count, axis, on, off)


@imports("InvertPermutation")
def invert_permutation(order: Value) -> Value:
    return indexing.scatter(order, [order], builder.cast(builder.iota(order.shape[0]), order.dtype))


def _require_main(diagonals: Value) -> None:
    if set(builder.fixed(diagonals)) != {0}:
        raise UnsupportedError("other diagonals than the main one")


@imports("MatrixSetDiagV2 MatrixSetDiagV3", ignores="align")
def set_diagonals(x: Value, diagonal: Value, which: Value) -> Value:
    _require_main(which)
    return indexing.set_diagonal(x, diagonal)


@imports("MatrixDiag")
def diagonal_matrix(diagonal: Value) -> Value:
    return indexing.set_diagonal(builder.full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype), diagonal)


@imports("MatrixDiagV2 MatrixDiagV3", ignores="align")
def padded_diagonal_matrix(diagonal: Value, which: Value, rows: Value, columns: Value, padding: Value) -> Value:
    _require_main(which)
    sides = [diagonal.shape[-1] if size == -1 else size for size in map(builder.size, (rows, columns))]
    return indexing.set_diagonal(builder.full((*diagonal.shape[:-1], *sides), padding), diagonal)


@imports("MatrixBandPart")
def band(x: Value, lower: Value, upper: Value) -> Value:
    """A negative width keeps the whole triangle."""
    numbers, (lower, upper) = indexing.diagonal_numbers(*x.shape[-2:]), (builder.cast(n, INT64) for n in (lower, upper))
    inside = ((lower < 0) | (-numbers <= lower)) & ((upper < 0) | (numbers <= upper))
    return builder.where(inside, x, indexing.zero_of(x.dtype))


@imports("Where")
def nonzero(x: Value) -> Value:
    return builder.transpose(selection.nonzero_coordinates(x), (1, 0))


@imports("TopKV2", results="values indices", ignores="sorted")
def top_k(x: Value, count: Value, *, index_type: str = "int32") -> list[Value]:
    values, positions = selection.top_k(x, builder.size(count))
    return [values, builder.cast(positions, dtype_of(index_type))]


@imports("Unique", results="y idx")
def unique(x: Value, *, out_idx: str = "int32") -> list[Value]:
    builder.active().equal(x.rank, 1, "the ranks of the input and a vector")
    found = selection.distinct(x, 0, ascending=False)
    return [found.values, builder.cast(found.inverse, dtype_of(out_idx))]


@imports("ListDiff", results="out idx")
def difference(x: Value, unwanted: Value, *, out_idx: str = "int32") -> list[Value]:
    met = builder.reduce("maximum", builder.equal(builder.unsqueeze(x, 1), unwanted), [1], keep=False)
    positions = selection.true_positions(~met)
    return [builder.gather(x, positions), builder.cast(positions, dtype_of(out_idx))]

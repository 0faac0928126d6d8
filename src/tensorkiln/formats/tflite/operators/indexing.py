"""Reading and writing at positions that a tensor names, and look-up tables."""

from typing import Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites import indexing, lookups
from tensorkiln.composites.searching import count_not_above
from tensorkiln.composites.segments import sparse_to_dense
from tensorkiln.composites.slicing import extents
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.calls import as_hybrid_weights, decoded
from tensorkiln.formats.tflite.operators.casts import declared_dtype
from tensorkiln.formats.tflite.operators.convolutions import require_real
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT64, UINT8, Array, is_float


@imports("GATHER_ND")
def gather_tuples(x: Value, tuples: Value) -> Value:
    return indexing.gather_tuples(x, tuples)


@imports("SCATTER_ND", raw=True)
def scatter_tuples(tuples: Value, updates: Value, shape: Value) -> Value:
    """As in LiteRT, the stored integers of a quantised tensor are summed, from 0."""
    return indexing.scatter_tuples(builder.full(extents(shape), 0, updates.dtype), tuples, updates, "add")


imports("SPARSE_TO_DENSE", ignores=("validate_indices",))(sparse_to_dense)


@imports("DYNAMIC_UPDATE_SLICE")
def update_slice(x: Value, update: Value, starts: Value) -> Value:
    """Each start is clamped so that the update fits."""
    offsets = []
    for start, count, extent in zip(builder.sizes(starts), update.shape, x.shape, strict=True):
        builder.require(symbols.less_equal(count, extent), "an update of {} does not fit in {}", count, extent)
        offsets.append(symbols.clamp(start, 0, extent - count))
    partial = max((axis + 1 for axis in range(x.rank) if update.shape[axis] != x.shape[axis]), default=0)
    positions = zip(indexing.coordinates(update.shape[:partial], partial), offsets, strict=False)
    return indexing.scatter(x, [position + offset for position, offset in positions], update) if partial else update


@imports("ONE_HOT")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0) -> Value:
    [count] = extents(depth, 1)
    return indexing.one_hot(indices, count, axis, builder.reshape(on, ()), builder.reshape(off, ()))


@imports("MATRIX_DIAG", raw=True)
def diagonal_matrix(diagonal: Value) -> Value:
    """As in LiteRT, the stored integers off the diagonal of a quantised matrix are 0."""
    return indexing.set_diagonal(builder.full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype), diagonal)


imports("MATRIX_SET_DIAG")(indexing.set_diagonal)


@imports("EMBEDDING_LOOKUP", raw=True, packed=1)
def embedding_lookup(
    rows: Value, table: Value, *, input_tensors: tuple[Tensor, ...], output_tensors: tuple[Tensor, ...]
) -> Value:
    """Only the rows in use are dequantised."""
    found = decoded(table, input_tensors[1], lambda whole: builder.gather(whole, rows))
    dtype = declared_dtype(output_tensors[0])
    if is_float(found.dtype) == is_float(dtype):
        return builder.narrowed(found, dtype)
    quantization = input_tensors[1].quantization
    if quantization is None:
        raise UnsupportedError(f"rows of {dtype} from a table of {table.dtype} that has no scale")
    found, quantization = as_hybrid_weights(found, quantization)

    def for_rows(parameter: Value) -> Value:
        return builder.gather(parameter, rows) if parameter.rank == table.rank else parameter

    scale, zero_point = (for_rows(builder.tensor(array)) for array in (quantization.scale, quantization.zero_point))
    return builder.narrowed(builder.dequantize(found, scale, zero_point), dtype)


@imports("EMBEDDING_LOOKUP_SPARSE")
def sparse_embedding_lookup(
    rows: Value,
    places: Value,
    dense_shape: Value,
    factors: Value,
    table: Value,
    *,
    combiner: Literal["SUM", "MEAN", "SQRTN"] = "SUM",
) -> Value:
    """Rows whose places differ only in the last coordinate are combined. A place that has none gets zeros."""
    require_real(factors, table)
    bags, positions = extents(dense_shape)[:-1], indexing.tuple_positions(places)[:-1]
    if len(bags) != len(positions):
        raise ModelError(f"places of {len(positions) + 1} coordinates do not fit {len(bags) + 1} axes")

    def summed(terms: Value) -> Value:
        tuples = builder.narrow(places, -1, 0, len(bags))
        return indexing.scatter_tuples(builder.full((*bags, *terms.shape[1:]), 0, terms.dtype), tuples, terms, "add")

    factors = builder.along(factors, 0, table.rank)
    total = summed(builder.gather(table, rows) * factors)
    if combiner == "SUM":
        return total
    divisor = summed(factors) if combiner == "MEAN" else builder.sqrt(summed(factors * factors))
    return builder.where(summed(builder.full(factors.shape, 1, factors.dtype)) > 0, total / divisor, 0)


@imports("HASHTABLE_LOOKUP", raw=True)
def sorted_table_lookup(wanted: Value, keys: Value, table: Value) -> list[Value]:
    """The row of each key, or zeros, and whether it was found. The keys are in order."""
    builder.active().same_shape(keys.shape, table.shape[:1], "the keys and the rows")
    rows = builder.maximum(count_not_above(keys, wanted) - 1, 0)
    found = builder.equal(builder.gather(keys, rows), wanted)
    result = builder.where(
        builder.along(found, 0, table.rank), builder.gather(table, rows), indexing.zero_of(table.dtype)
    )
    return [result, builder.cast(found, UINT8)]


def _known_keys(keys: Value) -> Array:
    if keys.constant is None:
        raise UnsupportedError("a hash table whose keys are not constants")
    return keys.constant.ravel()


@imports("HASHTABLE_FIND", raw=True)
def find(keys: Value, values: Value, wanted: Value, default: Value) -> Value:
    """The reader gives a table's keys and values for its handle. The first of equal keys counts."""
    count = builder.active().equal(keys.tensor.count, values.tensor.count, "the numbers of keys and of values")
    absent = builder.gather(builder.reshape(default, (-1,)), builder.tensor([0], INT64))
    table = builder.concat([builder.flip(builder.reshape(values, (count,)), 0), absent], 0)
    return builder.gather(table, lookups.find(wanted, _known_keys(keys)[::-1]))


@imports("HASHTABLE_SIZE", raw=True)
def table_size(keys: Value, _values: Value) -> Value:
    return builder.tensor([len(np.unique(_known_keys(keys)))], INT64)

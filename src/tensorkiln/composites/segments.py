"""Reductions over segments, and dense tensors from sparse ones."""

from __future__ import annotations

import ml_dtypes

from tensorkiln import builder
from tensorkiln.composites.indexing import require_all, scatter, scatter_tuples
from tensorkiln.composites.slicing import extents
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import INT64, is_float
from tensorkiln.ops.reduction import Combiner, identity_of


def by_segment(combiner: Combiner, x: Value, segments: Value, count: Size) -> Value:
    """Rows of a negative segment are dropped. The extreme of an empty segment is finite."""
    builder.require(symbols.less_equal(0, count), "there cannot be {} segments", count)
    empty = identity_of(combiner, x.dtype)
    if is_float(x.dtype) and combiner in ("minimum", "maximum"):
        limits = ml_dtypes.finfo(x.dtype)
        empty = limits.max if combiner == "minimum" else limits.min
    initial = builder.full((count + 1, *x.shape[segments.rank :]), empty, x.dtype)
    rows = builder.maximum(builder.cast(segments, INT64), -1) + 1
    return builder.narrow(scatter(initial, [rows], x, combiner), 0, 1, count)


def sorted_segment_sum(x: Value, segments: Value) -> Value:
    require_all(segments >= 0, "a segment's number is negative")
    last = builder.maximum(builder.reduce("maximum", segments, [0]), -1)
    return by_segment("add", x, segments, symbols.maximum(builder.size(last) + 1, 0))


def sparse_to_dense(indices: Value, shape: Value, elements: Value, default: Value) -> Value:
    tuples = indices if indices.rank == 2 else builder.reshape(indices, (indices.tensor.count, 1))
    dense = builder.full(extents(shape), default)
    return scatter_tuples(dense, tuples, builder.expand(elements, tuples.shape[:1]))

"""ONNX Runtime's other forms of standard operators, and what exporters take from it where the standard has nothing."""

from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import indexing, matrices, reductions, selection
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.operators.pooling import Pool, max_pool
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT32, UINT32

imports("Inverse", domain=MICROSOFT)(matrices.inverse)


@imports("Range", domain=MICROSOFT)
def range_(start: Value, limit: Value, delta: Value | None = None) -> Value:
    return indexing.arithmetic_range(start, limit, delta or builder.tensor(1, start.dtype))


@imports("Unique", domain=MICROSOFT)
def unique(x: Value) -> list[Value]:
    found = selection.distinct(x, 0, ascending=False)
    return [found.values, found.inverse, found.counts]


@imports("UnfoldTensor", domain=MICROSOFT)
def unfold(x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    if min(size, step) < 1:
        raise ModelError(f"the size {size} and the step {step} must be positive")
    extent = x.shape[builder.axis_of(x, dim)]
    builder.require(symbols.less_equal(size, extent), "an axis of size {} is shorter than the window", extent)
    return indexing.unfold(x, dim, size, step)


@imports("TorchEmbedding", domain=MICROSOFT)
def embedding(table: Value, indices: Value, *_for_training: Value | None) -> Value:
    return builder.gather(table, indices)


@imports("MatMulInteger16", domain=MICROSOFT)
def matmul_of_halves(a: Value, b: Value) -> Value:
    product = builder.matmul(builder.cast(a, INT32), builder.cast(b, INT32))
    return builder.bitcast(product, UINT32) if a.dtype.kind == b.dtype.kind == "u" else product


@imports("CDist", domain=MICROSOFT)
def distances(a: Value, b: Value, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean") -> Value:
    builder.active().same_shape(a.shape[1:], b.shape[1:], "the points of the two sets")
    measure = reductions.l2_norm if metric == "euclidean" else reductions.sum_of_squares
    return builder.squeeze(measure(builder.unsqueeze(a, 1) - b, [2]), 2)


@imports("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(x: Value, *, pool: Pool) -> Value:
    return builder.channels_last(max_pool(builder.channels_first(x), pool=pool, output_count=1)[0])

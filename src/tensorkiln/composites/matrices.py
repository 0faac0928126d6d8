"""Matrix computations that take a loop."""

from __future__ import annotations

from tensorkiln import builder
from tensorkiln.builder.loops import Step
from tensorkiln.composites.indexing import coordinates, diagonal_numbers, require_all, scatter
from tensorkiln.composites.selection import true_positions
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import INT64
from tensorkiln.ops.reduction import ArgExtreme


def _square_matrices(x: Value) -> Value:
    """The last two axes, as [count, order, order]."""
    if x.rank < 2:
        raise ModelError(f"{x.type} holds no matrices")
    order = builder.active().equal(x.shape[-2], x.shape[-1], "the sides of a square matrix")
    return builder.reshape(builder.widened(x), (symbols.product(x.shape[:-2]), order, order))


def _eliminated(x: Value) -> list[Value]:
    """Gauss-Jordan elimination with partial pivoting makes the leading squares diagonal.

    Gives the matrices, the squares' determinants, and the diagonals as [order, count, 1].
    """
    count, order, _ = x.shape
    matrix, row = coordinates((count, order), 2)

    def eliminate(index: Size, carried: list[Value]) -> Step:
        matrices, product = carried
        candidates = builder.where(row < index, -1, builder.absolute(builder.pick(matrices, 2, index)))
        best = builder.apply(ArgExtreme("maximum", 1), candidates)
        exchange = builder.where(builder.equal(row, index), best, builder.where(builder.equal(row, best), index, row))
        matrices = builder.gather(matrices, [matrix, exchange])
        column = builder.pick(matrices, 2, index)
        pivot = builder.narrow(column, 1, index, 1)
        factors = builder.where(builder.equal(row, index) | builder.equal(pivot, 0), 0, column / pivot)
        reduced = matrices - builder.unsqueeze(factors, 2) * builder.narrow(matrices, 1, index, 1)
        return None, [reduced, product * builder.where(builder.equal(best, index), pivot, -pivot)], [pivot]

    start = [x, builder.full((count, 1), 1, x.dtype)]
    if order == 0:
        return [*start, builder.full((0, count, 1), 1, x.dtype)]
    return builder.loop(order, start, eliminate)


def determinant(x: Value) -> Value:
    """Of the last two axes."""
    return builder.narrowed(builder.reshape(_eliminated(_square_matrices(x))[1], x.shape[:-2]), x.dtype)


def inverse(x: Value) -> Value:
    """Of the last two axes. A singular matrix gives infinities or NaN."""
    matrices = _square_matrices(x)
    order = matrices.shape[1]
    identity = builder.cast(builder.equal(diagonal_numbers(order, order), 0), matrices.dtype)
    reduced, _, pivots = _eliminated(builder.concat([matrices, builder.expand(identity, matrices.shape)], 2))
    result = builder.narrow(reduced, 2, order, order) / builder.transpose(pivots, (1, 0, 2))
    return builder.narrowed(builder.reshape(result, x.shape), x.dtype)


def grouped_matmul(x: Value, weights: Value, groups: Value, bias: Value | None = None) -> Value:
    """`x[row] @ weights[group] + bias[group]` for each of `groups[row]`, by one product for each group in use."""
    if (x.rank, weights.rank, groups.rank) != (2, 3, 2):
        raise ModelError(f"{x.type}, {weights.type} and {groups.type} do not have 2, 3 and 2 axes")
    builder.active().equal(x.shape[0], groups.shape[0], "the numbers of rows and of their selections")
    group_count, _, width = weights.shape
    wide, flat = builder.widened(x), builder.cast(builder.reshape(groups, (groups.tensor.count,)), INT64)
    require_all((flat >= 0) & (flat < group_count), "a group index is outside the {} groups", group_count)

    def step(group: Size, carried: list[Value]) -> Step:
        slots = true_positions(builder.equal(flat, group))

        def fill() -> list[Value]:
            rows = builder.gather(wide, slots / groups.shape[1])
            product = builder.matmul(rows, builder.widened(builder.pick(weights, 0, group)))
            return [scatter(carried[0], [slots], product)]

        return None, builder.branch(symbols.less(0, slots.shape[0]), fill, lambda: carried), []

    [result] = builder.loop(group_count, [builder.full((*flat.shape, width), 0, wide.dtype)], step)
    if bias is not None:
        builder.active().same_shape(bias.shape, (group_count, width), "the bias and the groups' results")
        result = result + builder.widened(builder.gather(bias, flat))
    return builder.narrowed(builder.reshape(result, (*groups.shape, width)), x.dtype)

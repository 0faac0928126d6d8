"""A decoder's layers over a paged cache, for tokens of several sequences that lie in one row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import builder
from tensorkiln.composites import indexing
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ops.paged import PAGE, PagedAttention, WritePages


@dataclass(frozen=True)
class Paging:
    """Each token has a row of the table, which lists its sequence's pages, and a position in that sequence."""

    table: Value
    sequences: Value
    positions: Value

    def slots(self, positions: Value) -> tuple[Value, Value]:
        """The pages of one position for each token, and the places in them."""
        return builder.gather(self.table, [self.sequences, positions / PAGE]), positions & (PAGE - 1)


def attend(
    projections: Sequence[Value], pool: Value, paging: Paging, key_heads: int, window: int | None, scale: float | None
) -> list[Value]:
    """The result, and the pool with the new keys and values. The projections are [1, tokens, heads * depth]."""
    keys, values = (_heads(x, key_heads) for x in projections[1:])
    pages, places = paging.slots(paging.positions)
    pool, ends = builder.apply(WritePages(), pool, keys, values, pages * PAGE + places), paging.positions + 1
    starts = builder.full(ends.shape, 0, ends.dtype) if window is None else ends - window
    return [_read(projections[0], pool, [paging.table, paging.sequences, starts, ends], scale), pool]


def fill(pool: Value, keys: Value, values: Value) -> Value:
    """The pool with an encoder's keys and values, of [1, positions, heads * depth], in its first pages."""
    heads = (_heads(x, pool.shape[1]) for x in (keys, values))
    return builder.apply(WritePages(), pool, *heads, builder.iota(keys.shape[1]))


def attend_across(queries: Value, pool: Value, length: Value) -> Value:
    """Each of [1, tokens, heads * depth] sees so many first positions of a pool that `fill` has written."""
    zeros = builder.full(queries.shape[1:2], 0, length.dtype)
    return _read(queries, pool, [builder.unsqueeze(builder.iota(pool.shape[0]), 0), zeros, zeros, zeros + length], None)


def _heads(x: Value, count: Size) -> Value:
    return builder.reshape(x, (x.shape[1], *builder.fixed([count, x.shape[-1] // count])))


def _read(queries: Value, pool: Value, places: Sequence[Value], scale: float | None) -> Value:
    heads, depth = builder.fixed([pool.shape[1], pool.shape[-1] // PAGE])
    grouped = builder.reshape(queries, (queries.shape[1], heads, queries.shape[-1] // heads // depth, depth))
    operator = PagedAttention(1 / math.sqrt(depth) if scale is None else scale)
    return builder.reshape(builder.apply(operator, grouped, pool, *places), queries.shape)


def recall(x: Value, pool: Value, paging: Paging, count: int) -> list[Value]:
    """What stood 1 to `count` positions before each row of [1, tokens, width], and the pool with these rows.

    The pool is [pages, PAGE, width]. Zeros stand before a sequence.
    """
    pool, earlier = indexing.scatter(pool, paging.slots(paging.positions), builder.squeeze(x, [0])), []
    for distance in range(1, count + 1):
        rows = builder.gather(pool, list(paging.slots(builder.maximum(paging.positions - distance, 0))))
        earlier.append(
            builder.reshape(builder.where(builder.unsqueeze(paging.positions < distance, 1), 0, rows), x.shape)
        )
    return [*earlier, pool]

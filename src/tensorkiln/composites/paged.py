"""A decoder's layers over a paged cache, for tokens of several sequences that lie in one row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import builder
from tensorkiln.composites import indexing
from tensorkiln.ir.graph import Value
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
    (tokens,), [depth] = paging.positions.shape, builder.fixed([projections[1].shape[-1] // key_heads])
    keys, values = (builder.reshape(x, (tokens, key_heads, depth)) for x in projections[1:])
    queries = builder.reshape(
        projections[0], (tokens, key_heads, projections[0].shape[-1] // key_heads // depth, depth)
    )
    pages, places = paging.slots(paging.positions)
    pool, ends = builder.apply(WritePages(), pool, keys, values, pages * PAGE + places), paging.positions + 1
    starts = builder.full(ends.shape, 0, ends.dtype) if window is None else ends - window
    operator = PagedAttention(1 / math.sqrt(depth) if scale is None else scale)
    mixed = builder.apply(operator, queries, pool, paging.table, paging.sequences, starts, ends)
    return [builder.reshape(mixed, projections[0].shape), pool]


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

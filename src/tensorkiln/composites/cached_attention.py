"""A decoder's attention over a key/value cache."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import attention, indexing
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Operand, Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import INT64


@dataclass(frozen=True)
class Cache:
    """The past may have room to spare: `last_positions` says where each sequence ends after this step."""

    keys: Value | None
    values: Value | None
    last_positions: Value
    total_length: Size


@dataclass(frozen=True)
class Rotation:
    """Rotary position embedding. The tables have a row for each position."""

    cosines: Value
    sines: Value
    interleaved: bool = False
    positions: Value | None = None
    """In place of the tokens' own."""

    def apply(self, x: Value, positions: Value) -> Value:
        """`positions` are [batch or 1, tokens]."""
        positions = builder.cast(self.positions, INT64) if self.positions else positions
        attention.require_rank(2, positions, self.cosines, self.sines)
        rows = (builder.widened(builder.gather(table, positions)) for table in (self.cosines, self.sines))
        return attention.rotate(x, *(builder.unsqueeze(row, 1) for row in rows), interleaved=self.interleaved)


def counted_from(first: Value | Size, count: Size) -> Value:
    return builder.reshape(builder.iota(count), (1, count)) + first


def attend(
    query: Value,
    key: Value | None,
    value: Value | None,
    cache: Cache,
    heads: int,
    key_heads: int,
    *,
    rotation: Rotation | None = None,
    window: int | None = None,
    scale: float | None = None,
    bias: Value | None = None,
    softcap: float = 0.0,
    sink: Operand | None = None,
    norms: tuple[attention.Adjustment, attention.Adjustment] | None = None,
    causal: bool = True,
    shows: Literal["scores", "weights"] | None = None,
) -> list[Value]:
    """The result, the extended keys and values, and what it `shows`.

    Without a key and a value, the query holds all three. The `norms` of queries and keys come before the rotation.
    """
    if (cache.keys is None) != (cache.values is None) or min(heads, key_heads) < 1:
        raise ModelError("past keys and past values come together, and there is at least one head")
    if key and value:
        queries = attention.split_heads(builder.widened(query), heads)
        keys, values = (attention.split_heads(builder.widened(x), key_heads) for x in (key, value))
    else:
        together = attention.split_heads(builder.widened(query), heads + 2 * key_heads)
        queries, keys, values = builder.split(together, 1, (heads, key_heads, key_heads))
    (batch, _, count, _), total = queries.shape, cache.total_length
    past, seen = _lengths(cache.last_positions, batch, count, total, cache.keys.shape[2] if cache.keys else 0)
    positions = counted_from(past, count)
    if norms:
        queries, keys = norms[0](queries), norms[1](keys)
    if rotation:
        queries, keys = (rotation.apply(x, positions) for x in (queries, keys))
    caches = [
        attention.cached(earlier, builder.narrowed(x, query.dtype), positions, total)
        for earlier, x in ((cache.keys, keys), (cache.values, values))
    ]
    keys, values = (  # a file may leave the cache's depth open
        builder.widened(builder.take_ranges(extended, {2: (0, 1, seen), 3: (0, 1, x.shape[3])}))
        for extended, x in zip(caches, (keys, values), strict=True)
    )
    columns, rows = attention.key_positions(seen), builder.unsqueeze(positions, (1, 3))
    if bias:
        attention.require_rank(4, bias)
        builder.active().equal(bias.shape[3], total, "the numbers of positions and of the bias's columns")
        bias = builder.widened(builder.narrow(bias, 3, 0, seen))
    visible = columns <= (rows if causal else builder.narrow(rows, 2, count - 1, 1))
    if batch != 1:
        bias = attention.masked(visible, bias, queries.dtype)
    if window is not None:
        bias = attention.masked(rows - window < columns, bias, queries.dtype)
    shown = []
    if softcap > 0 or sink is not None or shows:
        bias = attention.masked(visible, bias, queries.dtype)
        steps = _attend_softly(queries, keys, values, scale, bias, softcap, -math.inf if sink is None else sink)
        output, chosen = steps.output, steps.weights if shows == "weights" else builder.where(visible, steps.biased, 0)
        if shows:
            shown = [builder.narrowed(builder.pad(chosen, (0,) * 4, (0, 0, 0, total - seen)), query.dtype)]
    elif causal:
        output = attention.attend_causally(queries, keys, values, scale, bias)
    else:
        output = attention.attend(queries, keys, values, scale, bias).output
    return [builder.narrowed(attention.merge_heads(output), query.dtype), *caches, *shown]


def _lengths(last_positions: Value, batch: Size, count: Size, total: Size, room: Size) -> tuple[Value | Size, Size]:
    """How many positions each sequence had before this step, and how many the longest may have after it."""
    builder.active().equal(last_positions.tensor.count, batch, "the numbers of sequences and of their lengths")
    message = "a sequence's length is not within the past and the total of {}"
    if batch == 1:  # its length is then a size, and no key beyond it is read
        last = builder.size(last_positions)
        past = symbols.maximum(last + 1 - count, 0)
        for condition in ((0, last), (past, room), (past + count, total)):
            builder.require(symbols.less_equal(*condition), message, total)
        return past, past + count
    ends = builder.reshape(builder.cast(last_positions, INT64), (batch, 1)) + 1
    pasts = builder.maximum(ends - count, 0)
    indexing.require_all((ends > 0) & (pasts <= symbols.minimum(room, total - count)), message, total)
    builder.require(symbols.less_equal(count, total), message, total)
    return pasts, total


def _attend_softly(
    queries: Value, keys: Value, values: Value, scale: float | None, bias: Value, softcap: float, sink: Operand
) -> attention.Attended:
    """The sink is the score of one more key, whose value is zero."""
    capped = (lambda scores: builder.tanh(scores / softcap) * softcap) if softcap > 0 else None
    steps = attention.attend(queries, keys, values, scale, bias, adjust_scores=capped)
    peak = builder.reduce("maximum", steps.biased, [-1])
    total = builder.reduce("add", builder.exp(steps.biased - peak), [-1])
    share = total / (total + builder.exp(builder.elementwise("subtract", sink, peak)))
    return replace(steps, output=steps.output * share, weights=steps.weights * share)

"""The attention of ONNX Runtime's exports of language models."""

import math
from typing import Literal

from tensorkiln import compose
from tensorkiln.compose import attention, indexing
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Operand, Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import INT64


def _rotated(x: Value, positions: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    """`positions` are [batch or 1, tokens]."""
    attention.require_rank(2, positions, cosines, sines)
    tables = (compose.unsqueeze(compose.widened(compose.gather(table, positions)), 1) for table in (cosines, sines))
    return attention.rotate(x, *tables, interleaved=bool(interleaved))


def _counted_from(first: Value | Size, count: Size) -> Value:
    return compose.reshape(compose.iota(count), (1, count)) + first


@imports("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Value:
    """`scale` has no effect in ONNX Runtime either."""
    attention.require_rank(2, cos_cache, sin_cache)
    heads = compose.widened(x)
    if x.rank == 3:
        heads = attention.split_heads(heads, num_heads or compose.fixed(x.shape[2] // (2 * cos_cache.shape[1]))[0])
    attention.require_rank(4, heads)
    positions = compose.cast(position_ids, INT64)
    if positions.rank < 2:
        positions = _counted_from(compose.reshape(positions, ()), heads.shape[2])
    indexing.require_all(positions >= 0, "a position is negative")
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    compose.require(symbols.less_equal(pairs, cos_cache.shape[1]), "{} pairs have {} angles", pairs, cos_cache.shape[1])
    compose.builder().same_shape(cos_cache.shape, sin_cache.shape, "the cosines and the sines")
    cosines, sines = (compose.narrow(table, 1, 0, pairs) for table in (cos_cache, sin_cache))
    result = _rotated(heads, positions, cosines, sines, interleaved)
    return compose.narrowed(attention.merge_heads(result) if x.rank == 3 else result, x.dtype)


@imports("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    head_sink: Value | None = None,
    *others: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: Literal[0, 1] = 0,
    rotary_interleaved: Literal[0, 1] = 0,
    smooth_softmax: Literal[-1, 0, 1] = 0,
    causal: Literal[1] = 1,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0, 1] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
) -> list[Value]:
    """The past may have room to spare: `last_positions` says where each sequence ends after this step."""
    if any(others):
        raise UnsupportedError("a quantised cache, norms of queries and keys, or query_seqlens")
    if (past_key is None) != (past_value is None) or min(num_heads, kv_num_heads) < 1:
        raise ModelError("past keys and past values come together, and there is at least one head")
    if key and value:
        queries = attention.split_heads(compose.widened(query), num_heads)
        keys, values = (attention.split_heads(compose.widened(x), kv_num_heads) for x in (key, value))
    else:
        together = attention.split_heads(compose.widened(query), num_heads + 2 * kv_num_heads)
        queries, keys, values = compose.split(together, 1, (num_heads, kv_num_heads, kv_num_heads))
    batch, _, count, _ = queries.shape
    total = compose.size(total_length)
    room = past_key.shape[2] if past_key else 0
    if sliding_window_cache:  # until it is full, it is laid out as any other
        message = "a sliding_window_cache must have room for all {} positions, not {}: evicting is not supported"
        compose.require(symbols.less_equal(total, room), message, total, room)
    past, seen = _lengths(last_positions, batch, count, total, room)
    positions = _counted_from(past, count)
    if do_rotary:
        if not cos_cache or not sin_cache:
            raise ModelError("do_rotary needs the tables of cosines and sines")
        angles = compose.cast(position_ids, INT64) if position_ids else positions
        queries, keys = (_rotated(x, angles, cos_cache, sin_cache, rotary_interleaved) for x in (queries, keys))
    caches = [
        attention.cached(earlier, compose.narrowed(x, query.dtype), positions, total)
        for earlier, x in ((past_key, keys), (past_value, values))
    ]
    keys, values = (  # a file may leave the cache's depth open
        compose.widened(compose.take_ranges(cache, {2: (0, 1, seen), 3: (0, 1, x.shape[3])}))
        for cache, x in zip(caches, (keys, values), strict=True)
    )
    columns, rows = attention.key_positions(seen), compose.unsqueeze(positions, (1, 3))
    if bias:
        attention.require_rank(4, bias)
        compose.builder().equal(bias.shape[3], total, "the numbers of positions and of the bias's columns")
        bias = compose.widened(compose.narrow(bias, 3, 0, seen))
    if batch != 1:
        bias = attention.masked(columns <= rows, bias, queries.dtype)
    if local_window_size >= 0:
        bias = attention.masked(rows - local_window_size < columns, bias, queries.dtype)
    if softcap > 0 or head_sink or smooth_softmax > 0:
        bias = attention.masked(columns <= rows, bias, queries.dtype)
        sink = compose.along(compose.widened(head_sink), 1, 4) if head_sink else 0 if smooth_softmax > 0 else -math.inf
        output = _attend_softly(queries, keys, values, scale, bias, softcap, sink)
    else:
        output = attention.attend_causally(queries, keys, values, scale or None, bias)
    return [compose.narrowed(attention.merge_heads(output), query.dtype), *caches]


def _lengths(last_positions: Value, batch: Size, count: Size, total: Size, room: Size) -> tuple[Value | Size, Size]:
    """How many positions each sequence had before this step, and how many the longest may have after it."""
    compose.builder().equal(last_positions.tensor.count, batch, "the numbers of sequences and of their lengths")
    message = "a sequence's length is not within the past and the total of {}"
    if batch == 1:  # its length is then a size, and no key beyond it is read
        last = compose.size(last_positions)
        past = symbols.maximum(last + 1 - count, 0)
        for condition in ((0, last), (past, room), (past + count, total)):
            compose.require(symbols.less_equal(*condition), message, total)
        return past, past + count
    ends = compose.reshape(compose.cast(last_positions, INT64), (batch, 1)) + 1
    pasts = compose.maximum(ends - count, 0)
    indexing.require_all((ends > 0) & (pasts <= symbols.minimum(room, total - count)), message, total)
    compose.require(symbols.less_equal(count, total), message, total)
    return pasts, total


def _attend_softly(
    queries: Value, keys: Value, values: Value, scale: float, bias: Value, softcap: float, sink: Operand
) -> Value:
    """The sink is the score of one more key, whose value is zero."""
    capped = (lambda scores: compose.tanh(scores / softcap) * softcap) if softcap > 0 else None
    steps = attention.attend(queries, keys, values, scale or None, bias, adjust_scores=capped)
    peak = compose.reduce("maximum", steps.biased, [-1])
    total = compose.reduce("add", compose.exp(steps.biased - peak), [-1])
    return steps.output * (total / (total + compose.exp(compose.elementwise("subtract", sink, peak))))

"""The attention of ONNX Runtime's exports of language models."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites import attention, indexing, normalization
from tensorkiln.composites.cached_attention import Cache, Rotation, attend, counted_from
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.onnx.operators import attention as standard
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import INT64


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
    heads = builder.widened(x)
    if x.rank == 3:
        heads = attention.split_heads(heads, num_heads or builder.fixed(x.shape[2] // (2 * cos_cache.shape[1]))[0])
    attention.require_rank(4, heads)
    positions = builder.cast(position_ids, INT64)
    if positions.rank < 2:
        positions = counted_from(builder.reshape(positions, ()), heads.shape[2])
    indexing.require_all(positions >= 0, "a position is negative")
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    builder.require(symbols.less_equal(pairs, cos_cache.shape[1]), "{} pairs have {} angles", pairs, cos_cache.shape[1])
    builder.active().same_shape(cos_cache.shape, sin_cache.shape, "the cosines and the sines")
    cosines, sines = (builder.narrow(table, 1, 0, pairs) for table in (cos_cache, sin_cache))
    result = Rotation(cosines, sines, bool(interleaved)).apply(heads, positions)
    return builder.narrowed(attention.merge_heads(result) if x.rank == 3 else result, x.dtype)


@imports("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: tuple[int, ...],
    mrope_layout: Literal[0, 1] = 0,
    interleaved: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a position in time, height and width. Each angle follows one of them, in runs or in turn."""
    attention.require_rank(3, position_ids)
    pairs, [columns] = sum(mrope_section), builder.fixed(cos_cache.shape[1:])
    if len(mrope_section) != 3 or min(mrope_section) < 0 or pairs > columns:
        raise ModelError(f"{columns} angles cannot be in the sections {mrope_section}")
    angles, streams = np.arange(pairs), np.repeat(range(3), mrope_section)
    if mrope_layout:
        streams = np.where(angles // 3 < np.array(mrope_section)[angles % 3], angles % 3, 0)
    indexing.require_all(position_ids >= 0, "a position is negative")
    rows = builder.gather(builder.move_axis(builder.cast(position_ids, INT64), 0, -1), Value.of(streams), -1)
    cosines, sines = (
        builder.widened(builder.gather(each, [rows, Value.of(angles)])) for each in (cos_cache, sin_cache)
    )
    return standard.rotary_embedding(
        x,
        cosines * scale,
        sines * scale,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _evicting(
    run: Callable[..., list[Value]],
    cache: Cache,
    rotation: Rotation | None,
    bias: Value | None,
    count: Size,
    window: int,
) -> list[Value]:
    """A full cache drops as many of its oldest positions at once as leave the window. The rest move to its front."""
    if not cache.keys or not cache.values or window < 1:
        raise ModelError("a sliding_window_cache needs a past and a local_window_size")
    attention.require_rank(4, cache.keys, cache.values)
    room = cache.keys.shape[2]
    builder.require(symbols.less_equal(window, room), "a cache of {} cannot hold a window of {}", room, window)

    def dropped(length: Value) -> Value:
        stride = room - window + 1
        return (builder.maximum(length - room, 0) + (stride - 1)) / stride * stride

    ends = builder.reshape(builder.cast(cache.last_positions, INT64), (-1, 1)) + 1
    pasts = builder.maximum(ends - count, 0)
    first, staged = dropped(pasts), room + count
    if rotation and not rotation.positions:
        rotation = replace(rotation, positions=counted_from(pasts, count))
    if bias:
        columns = builder.unsqueeze(builder.minimum(counted_from(first, staged), bias.shape[-1] - 1), (1, 2))
        bias = builder.gather(bias, [*indexing.coordinates(bias.shape[:3], 4), columns])
    keys, values = (builder.pad(x, (0,) * 4, (0, 0, count, 0)) for x in (cache.keys, cache.values))
    output, *extended = run(cache=Cache(keys, values, ends - 1 - first, staged), rotation=rotation, bias=bias)
    kept = builder.unsqueeze(builder.minimum(counted_from(dropped(ends) - first, room), staged - 1), 1)
    return [output, *(builder.gather(x, [*indexing.coordinates(x.shape[:2], 3), kept]) for x in extended)]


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
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: Literal[0, 1] = 0,
    rotary_interleaved: Literal[0, 1] = 0,
    smooth_softmax: Literal[-1, 0, 1] = 0,
    causal: Literal[0, 1] = 1,
    qk_output: Literal[0, 1, 2] = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    kv_cache_bit_width: Literal[0] = 0,
    sliding_window_cache: Literal[0, 1] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
) -> list[Value]:
    """The past may have room to spare: `last_positions` says where each sequence ends after this step."""
    if k_scale or v_scale or query_seqlens:
        raise UnsupportedError("a quantised cache, or query_seqlens")
    if (q_norm_weight is None) != (k_norm_weight is None):
        raise ModelError("the norms of queries and keys come together")

    def norm(weight: Value | None, epsilon: float) -> attention.Adjustment:
        return lambda x: normalization.rms_norm(x, weight, [-1], epsilon or qk_norm_epsilon)

    total, room = builder.size(total_length), past_key.shape[2] if past_key else 0
    rotation = None
    if do_rotary:
        if not cos_cache or not sin_cache:
            raise ModelError("do_rotary needs the tables of cosines and sines")
        rotation = Rotation(cos_cache, sin_cache, bool(rotary_interleaved), position_ids)
    run = partial(
        attend,
        query,
        key,
        value,
        heads=num_heads,
        key_heads=kv_num_heads,
        window=local_window_size if local_window_size >= 0 else None,
        scale=scale or None,
        softcap=softcap,
        sink=builder.along(builder.widened(head_sink), 1, 4) if head_sink else 0 if smooth_softmax > 0 else None,
        norms=(norm(q_norm_weight, q_norm_epsilon), norm(k_norm_weight, k_norm_epsilon)) if q_norm_weight else None,
        causal=bool(causal),
        shows=(None, "scores", "weights")[qk_output],
    )
    cache = Cache(past_key, past_value, last_positions, total)
    if not sliding_window_cache or builder.active().decide(symbols.less_equal(total, room), likely=True):
        return run(cache=cache, rotation=rotation, bias=bias)
    if qk_output:
        raise UnsupportedError("qk_output with a cache that evicts")
    return _evicting(run, cache, rotation, bias, query.shape[1], local_window_size)

"""The standard's attention operators."""

import math
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import attention as attending
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.dtypes import dtype_of
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Operand, Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import BOOL, FLOAT32, DType
from tensorkiln.passes.specialise import Subgraph

FloatCode = Literal[1, 10, 11, 16]


def _with_heads(x: Value, heads: int | None) -> Value:
    if x.rank != 3:
        attending.require_rank(4, x)
        if heads:
            builder.active().equal(x.shape[1], heads, "the numbers of heads found and declared")
        return x
    if not heads:
        raise ModelError("inputs with three axes need the number of heads")
    return attending.split_heads(x, heads)


def _mask_bias(mask: Value, keys: Size, dtype: DType, opset: int) -> Value:
    """From opset 24 a mask that is too short hides the last keys; before, one of length 1 is repeated."""
    bias = attending.masked(mask, None, dtype) if mask.dtype == BOOL else builder.cast(mask, dtype)
    if bias.rank == 0:
        return bias
    width, untouched = bias.shape[-1], (0,) * bias.rank
    builder.require(symbols.less_equal(width, symbols.maximum(keys, 1)), "a mask of {} keys for {}", width, keys)
    fits = symbols.either(symbols.less_equal(keys, width), symbols.equal(width, 1) if opset < 24 else 0)
    if builder.active().decide(fits, likely=width != 1):
        return bias
    padded = builder.pad(bias, untouched, (*untouched[1:], keys - width), -math.inf)
    return builder.reshape(padded, (*bias.shape[:-1], keys))


@imports("Attention", since=23)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: Literal[0, 1] = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: FloatCode | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    opset: int,
    output_count: int,
) -> list[Value]:
    if min(left_window_size, right_window_size) < -1:
        raise ModelError("the size of a window is -1 or more")
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise ModelError("past keys and past values come together, and not with nonpad_kv_seqlen")
    queries = builder.widened(_with_heads(query, q_num_heads))
    keys, values = _with_heads(key, kv_num_heads), _with_heads(value, kv_num_heads)
    dtype, query_count = queries.dtype, queries.shape[2]
    offset: Operand = 0
    if past_key and past_value:
        keys, values = builder.concat([past_key, keys], 2), builder.concat([past_value, values], 2)
        offset = past_key.shape[2]

    columns = attending.key_positions(keys.shape[2])
    bias = None if mask is None else _mask_bias(mask, keys.shape[2], dtype, opset)
    is_plain = not (mask or lengths or softcap > 0 or softmax_precision or output_count > 3 or left_window_size >= 0)
    if is_causal and is_plain and keys.shape[2] == query_count + (past_key.shape[2] if past_key else 0):
        output = attending.attend_causally(queries, builder.widened(keys), builder.cast(values, dtype), scale, None)
        output = attending.merge_heads(output) if query.rank == 3 else output
        return [builder.narrowed(output, query.dtype), keys, values]
    if lengths:
        ends = builder.along(lengths, 0, 4)
        bias, offset = attending.masked(columns < ends, bias, dtype), ends - query_count
    rows = attending.query_positions(query_count) + offset
    if is_causal or right_window_size >= 0:
        bias = attending.masked(columns <= rows + (0 if is_causal else right_window_size), bias, dtype)
    if left_window_size >= 0:
        bias = attending.masked(rows - left_window_size <= columns, bias, dtype)

    precision = dtype_of(softmax_precision) if softmax_precision else dtype
    steps = attending.attend(
        queries,
        builder.widened(keys),
        builder.cast(values, dtype),
        scale,
        bias,
        adjust_scores=(lambda scores: builder.tanh(scores / softcap) * softcap) if softcap > 0 else None,
        softmax_dtype=dtype if precision == query.dtype else precision,
    )
    output, weights = steps.output, steps.weights
    if bias and (mask or lengths or left_window_size >= 0):
        is_blind = builder.equal(builder.reduce("maximum", bias, [-1][: bias.rank]), -math.inf)
        output, weights = builder.where(is_blind, 0, output), builder.where(is_blind, 0, weights)
    shown = (steps.scaled, steps.adjusted, steps.biased, weights)[qk_matmul_output_mode]
    output = attending.merge_heads(output) if query.rank == 3 else output
    return [builder.narrowed(output, query.dtype), keys, values, builder.narrowed(shown, query.dtype)]


@imports("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    query: Value,
    key: Value,
    value: Value,
    *,
    scale: float | None = None,
    softmax_precision: FloatCode | None = None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
) -> Value:
    queries, keys, values = map(builder.widened, (query, key, value))
    precision = dtype_of(softmax_precision) if softmax_precision else queries.dtype
    steps = attending.attend(
        queries,
        keys,
        values,
        scale,
        softmax_dtype=precision,
        adjust_scores=(lambda scores: score_mod(builder.cast(scores, precision))[0]) if score_mod else None,
        adjust_weights=(lambda weights: prob_mod(weights)[0]) if prob_mod else None,
    )
    return builder.narrowed(steps.output, query.dtype)


@imports("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: Literal[0, 1] = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = builder.widened(_with_heads(x, num_heads if x.rank == 3 else None))

    def table(cache: Value) -> Value:
        rows = cache if position_ids is None else builder.gather(cache, position_ids)
        attending.require_rank(3, rows)
        turned = rotary_embedding_dim or heads.shape[3]
        builder.active().equal(rows.shape[2], turned // 2, "the numbers of angles and of rotated pairs")
        return builder.widened(builder.reshape(rows, (rows.shape[0], 1, rows.shape[1], turned // 2)))

    result = attending.rotate(heads, table(cos_cache), table(sin_cache), interleaved=bool(interleaved))
    return builder.narrowed(attending.merge_heads(result) if x.rank == 3 else result, x.dtype)


@imports("LinearAttention", since=27)
@imports("LinearAttention", domain=MICROSOFT)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: Literal[0] = 0,
    output_count: int,
) -> list[Value]:
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise ModelError(f"decay goes with the gated rules and beta with the delta rules, and this is {update_rule!r}")
    if min(q_num_heads, kv_num_heads) < 1 or v_num_heads < 0 or (v_num_heads and q_num_heads != kv_num_heads):
        raise ModelError(f"{q_num_heads}, {kv_num_heads} and {v_num_heads} heads do not go together")
    heads, same = v_num_heads or kv_num_heads, builder.active().same_shape

    def unpacked(x: Value, count: int) -> Value:
        same(x.shape[:2], query.shape[:2], "the queries and another input")
        return attending.split_heads(builder.cast(x, FLOAT32), count)

    queries = attending.repeat_heads(unpacked(query, q_num_heads), max(heads, q_num_heads))
    keys, values = attending.repeat_heads(unpacked(key, kv_num_heads), heads), unpacked(value, heads)
    shape = (query.shape[0], heads, keys.shape[3], values.shape[3])
    state = builder.full(shape, 0, FLOAT32) if past_state is None else builder.cast(past_state, FLOAT32)
    same(state.shape, shape, "the state given and expected")
    factors = None if decay is None else builder.exp(unpacked(decay, heads))
    rate = None
    if beta is not None:
        same(beta.shape[:-1], query.shape[:2], "the queries and beta")
        rate = builder.unsqueeze(builder.channels_first(builder.cast(beta, FLOAT32)), 3)
    output, *states = attending.attend_linearly(queries, keys, values, state, factors, rate, history=output_count > 2)
    output = attending.merge_heads(output * (scale or attending.default_scale(keys.shape[3], FLOAT32)))
    return [builder.narrowed(output, query.dtype), *(builder.narrowed(x, (past_state or query).dtype) for x in states)]

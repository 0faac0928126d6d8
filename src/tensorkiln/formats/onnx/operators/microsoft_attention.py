"""The attention operators that ONNX Runtime's optimisers write into models."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites import attention as attending
from tensorkiln.composites import indexing
from tensorkiln.composites.attention import Attended
from tensorkiln.composites.cached_attention import counted_from
from tensorkiln.errors import ModelError
from tensorkiln.formats.importer import Attributes
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import INT64


@dataclass(frozen=True, kw_only=True)
class Options(Attributes):
    num_heads: int
    scale: float = 0.0
    mask_filter_value: float = -10000.0
    unidirectional: Literal[0, 1] = 0


def _visible_keys(mask: Value, batch: Size, queries: Size, keys: Size) -> Value:
    """A mask has a flag for each key, or each query and key; or it has each row's end, and then perhaps its start.

    One with four axes has a flag for each pair of positions that a sequence can ever have.
    """
    if mask.rank == 4:
        room = symbols.minimum(*mask.shape[2:])
        fits = symbols.less_equal(queries, keys) * symbols.less_equal(keys, room)
        builder.require(fits, "a mask of {} positions for {} queries and {} keys", room, queries, keys)
        return builder.take_ranges(mask, {2: (keys - queries, 1, queries), 3: (0, 1, keys)}) > 0
    if mask.rank in (2, 3):
        return builder.unsqueeze(mask > 0, range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise ModelError(f"a mask with {mask.rank} axes")
    columns, count = builder.cast(attending.key_positions(keys), mask.dtype), mask.shape[0]
    decide = builder.active().decide

    def bounds(start: Size) -> Value:
        return builder.along(builder.narrow(mask, 0, start, batch), 0, 4)

    if not decide(symbols.equal(count, batch), likely=True):
        if decide(symbols.equal(count, 2 * batch), likely=True):
            return (bounds(batch) <= columns) & (columns < bounds(0))
        builder.require(symbols.equal(count, 3 * batch + 2), "a mask of length {} for a batch of {}", count, batch)
    return columns < bounds(0)


def _attend(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    bias: Value | None,
    options: Options,
    past_count: Size,
) -> Attended:
    """A key that the mask hides is only made unlikely, so a query that sees none attends to all."""
    dtype, query_count, key_count = queries.dtype, queries.shape[2], keys.shape[2]
    penalty = None
    if mask is not None:
        visible = _visible_keys(mask, queries.shape[0], query_count, key_count)
        penalty = attending.masked(visible, None, dtype, options.mask_filter_value)
    if options.unidirectional:
        rows = attending.query_positions(query_count)
        last = rows + past_count
        if key_count != past_count + query_count:  # ONNX Runtime hides nothing from the last query
            last = builder.where(rows < query_count - 1, last, key_count)
        visible = attending.key_positions(key_count) <= last
        penalty = attending.masked(visible, penalty, dtype, float(np.finfo(dtype).min))
    if bias is not None:
        penalty = builder.widened(bias) if penalty is None else penalty + builder.widened(bias)
    return attending.attend(queries, keys, values, options.scale or None, penalty)


def _extended(past: Value, new: Value, used: Value | None) -> tuple[Value, Value]:
    """The keys or values to attend to, and the next state. A past of which `used` tells the length keeps its size."""
    past = builder.widened(past)
    if used is None:
        return (whole := builder.concat([past, new], 2)), whole
    attending.require_rank(4, past)
    first, room = builder.size(used), past.shape[2]
    fits = symbols.less_equal(0, first) * symbols.less_equal(total := first + new.shape[2], room)
    builder.require(fits, "{} positions after {} do not fit a cache of {}", new.shape[2], first, room)
    whole = attending.cached(past, new, counted_from(first, new.shape[2]), room)
    return builder.narrow(whole, 2, 0, total), whole


def _rotated(x: Value, first: Size, turned: int) -> Value:
    """As GPT-NeoX does."""
    pairs = (turned or builder.fixed(x.shape[3])[0]) // 2
    builder.require(
        symbols.less_equal(2 * pairs, x.shape[3]), "{} elements of {} cannot be rotated", turned, x.shape[3]
    )
    rates = builder.elementwise("power", 10000.0, builder.cast(builder.iota(pairs), x.dtype) / -pairs)
    angles = builder.cast(attending.query_positions(x.shape[2]) + first, x.dtype) * rates
    return attending.rotate(
        x, builder.elementwise("cos", angles), builder.elementwise("sin", angles), interleaved=False
    )


@imports("Attention", domain=MICROSOFT)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    options: Options,
    qkv_hidden_sizes: tuple[int, ...] = (),
    do_rotary: Literal[0, 1] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0, 1] = 0,
    output_count: int,
) -> list[Value]:
    projected = builder.matmul(builder.widened(x), builder.widened(weights))
    if bias is not None:
        projected = projected + builder.widened(bias)
    parts = builder.split(projected, -1, qkv_hidden_sizes or (projected.shape[-1] // 3,) * 3)
    queries, keys, values = (attending.split_heads(part, options.num_heads) for part in parts)
    offset: Size = 0
    used = past_sequence_length if past_present_share_buffer else None
    if past is not None:
        attending.require_rank(5, past)
        if past_present_share_buffer and used is None:
            raise ModelError("a past that shares its buffer needs past_sequence_length")
        offset = builder.size(used) if used else past.shape[3]
    if do_rotary:
        queries, keys = (_rotated(part, offset, rotary_embedding_dim) for part in (queries, keys))
    states = [keys, values]
    if past is not None:
        past_keys, past_values = (builder.squeeze(part, 0) for part in builder.split(past, 0, (1, 1)))
        (keys, states[0]), (values, states[1]) = _extended(past_keys, keys, used), _extended(past_values, values, used)
    steps = _attend(queries, keys, values, mask, attention_bias, options, offset)
    present = [builder.stack(states, 0)] if output_count > 1 and keys.shape[3] == values.shape[3] else []
    return [builder.narrowed(result, x.dtype) for result in (attending.merge_heads(steps.output), *present)]


def _unpacked(query: Value, key: Value | None, value: Value | None, heads: int) -> list[Value]:
    """Queries, keys and values by head. Five axes are [batch, positions, heads, which of them, depth]."""
    parts = []
    for x in map(builder.widened, filter(None, (query, key, value))):
        if x.rank == 5:
            [count] = builder.fixed(x.shape[3])
            parts += [builder.transpose(builder.pick(x, 3, position), (0, 2, 1, 3)) for position in range(count)]
        else:
            parts.append(x if x.rank == 4 else attending.split_heads(x, heads))
    if len(parts) != 3:
        raise ModelError(f"the inputs hold {len(parts)} tensors, not queries, keys and values")
    return parts


def _from_beams(x: Value, beams: Value, past_count: Size) -> Value:
    """`beams` is [batch, beams, positions]: the beam of the same sentence whose cache has each past position."""
    attending.require_rank(3, beams)
    width, room = beams.shape[1:]
    builder.require(symbols.less_equal(past_count, room), "{} positions have a beam, not {}", room, past_count)
    rows, heads, positions = indexing.coordinates(x.shape[:3], 3)
    named = builder.narrow(builder.reshape(builder.cast(beams, INT64), (x.shape[0], 1, room)), 2, 0, past_count)
    indexing.require_all((named >= 0) & (named < width), "a beam is not one of {}", width)
    named = builder.pad(named, (0, 0, 0), (0, 0, x.shape[2] - past_count))
    return builder.gather(
        x, [builder.where(positions < past_count, rows - rows % width + named, rows), heads, positions]
    )


@imports("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    options: Options,
) -> list[Value]:
    if (past_key is None) != (past_value is None):
        raise ModelError("past keys and past values come together")
    parts = _unpacked(query, key, value, options.num_heads)
    if bias is not None:
        shares = builder.split(builder.widened(bias), 0, [options.num_heads * part.shape[3] for part in parts])
        for position in range(1 if key and key.rank == 4 else 3):  # keys and values given by head are biased already
            parts[position] += builder.reshape(shares[position], (options.num_heads, 1, parts[position].shape[3]))
    queries, keys, values = parts
    offset: Size = 0
    states = [keys, values]
    if past_key and past_value:
        keys, states[0] = _extended(past_key, keys, past_sequence_length)
        values, states[1] = _extended(past_value, values, past_sequence_length)
        offset = builder.size(past_sequence_length) if past_sequence_length else past_key.shape[2]
        if cache_indirection:
            keys, values = (_from_beams(part, cache_indirection, offset) for part in (keys, values))
    steps = _attend(queries, keys, values, mask, attention_bias, options, offset)
    results = attending.merge_heads(steps.output), *states, steps.biased
    return [builder.narrowed(result, query.dtype) for result in results]


@imports("DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def decoder_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    beam_width: Value | None = None,
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    options: Options,
    past_present_share_buffer: Literal[0, 1] = 0,
    output_qk: Literal[0, 1] = 0,
) -> list[Value]:
    """The shape of `cache_indirection` tells the beams' number too."""
    if key is None and value is None:
        query, key, value = builder.split(query, -1, [query.shape[-1] // 3] * 3)
    past = past_key, past_value, past_sequence_length if past_present_share_buffer else None, cache_indirection
    return multi_head_attention(query, key, value, bias, mask, attention_bias, *past, options=options)

"""What language models have beside layers: rotation, caches, and the routing of rows to experts."""

from tensorkiln import builder
from tensorkiln.composites import attention, cached_attention, paged, selection
from tensorkiln.composites.weights.ggml import whole_blocks
from tensorkiln.formats.native.operators.quantized import Ggml
from tensorkiln.formats.native.table import entry
from tensorkiln.ir.graph import Value
from tensorkiln.ops.packed import GgmlMatMul, GroupedMatMul, NarrowMatMul


@entry()
def rotate(x: Value, cosines: Value, sines: Value) -> Value:
    """Rotary embedding, which pairs the halves of as much of the last axis as is twice the tables'."""
    return attention.rotate(x, cosines, sines, interleaved=False)


@entry(role="extends cache")
def decoder_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value,
    past_value: Value,
    last_positions: Value,
    total_length: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    *,
    heads: int,
    key_heads: int,
    window: int | None = None,
    scale: float | None = None,
) -> list[Value]:
    """As `cached_attention.attend`."""
    cache = cached_attention.Cache(past_key, past_value, last_positions, builder.size(total_length))
    rotation = cached_attention.Rotation(cosines, sines) if cosines and sines else None
    return cached_attention.attend(
        query, key, value, cache, heads, key_heads, rotation=rotation, window=window, scale=scale
    )


@entry()
def decoder_history(x: Value, past: Value, *, distance: int) -> list[Value]:
    """What stood 1 to `distance` positions before each of [batch, tokens, width], and the past that follows.

    A past has the last `distance` positions, and is zeros at first.
    """
    whole, count = builder.concat([past, x], 1), x.shape[1]
    builder.active().equal(past.shape[1], distance, "the positions of the past and those that are recalled")
    earlier = [builder.narrow(whole, 1, distance - back, count) for back in range(1, distance + 1)]
    return [*earlier, builder.narrow(whole, 1, count, distance)]


@entry()
def paged_attention(
    query: Value,
    key: Value,
    value: Value,
    pool: Value,
    *paging: Value,
    key_heads: int,
    window: int | None = None,
    scale: float | None = None,
) -> list[Value]:
    """As `paged.attend`."""
    return paged.attend([query, key, value], pool, paged.Paging(*paging), key_heads, window, scale)


@entry()
def fill_pages(pool: Value, key: Value, value: Value) -> Value:
    """As `paged.fill`."""
    return paged.fill(pool, key, value)


@entry()
def paged_cross_attention(query: Value, pool: Value, length: Value) -> Value:
    """As `paged.attend_across`."""
    return paged.attend_across(query, pool, length)


@entry()
def paged_history(x: Value, pool: Value, *paging: Value, distance: int) -> list[Value]:
    """As `paged.recall`."""
    return paged.recall(x, pool, paged.Paging(*paging), distance)


@entry()
def top_k(x: Value, *, k: int) -> list[Value]:
    """The largest along the last axis in falling order, and their positions."""
    return list(selection.top_k(x, k))


@entry()
def sort_into_groups(groups: Value, *, group_count: int) -> list[Value]:
    return selection.sort_into_groups(groups, group_count)


@entry()
def grouped_linear(x: Value, weights: Value, bounds: Value, *, format: Ggml | None = None) -> Value:
    """As `GroupedMatMul`. The weights are floats unless they have a format."""
    if format:
        return builder.apply(GroupedMatMul(GgmlMatMul(format)), whole_blocks(x, format), weights, bounds)
    return builder.apply(GroupedMatMul(NarrowMatMul()), x, weights, bounds)

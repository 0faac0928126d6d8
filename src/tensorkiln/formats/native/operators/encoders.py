"""What encoders of text and sound have beside layers."""

from typing import Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites import fourier, indexing
from tensorkiln.formats.native.table import entry
from tensorkiln.ir.graph import Value
from tensorkiln.ops.ragged import RaggedAttention


@entry()
def ragged_attention(
    query: Value,
    key: Value,
    value: Value,
    bounds: Value,
    bias: Value | None = None,
    *,
    heads: int,
    key_heads: int,
    scale: float | None = None,
    before: int | None = None,
    after: int | None = None,
) -> Value:
    """As `RaggedAttention`. The projections are [1, tokens, heads * depth], and the bias has a row for each head."""
    tokens, [depth] = query.shape[1], builder.fixed([query.shape[-1] // heads])
    groups = key_heads, heads // key_heads
    mixed = builder.apply(
        RaggedAttention(depth**-0.5 if scale is None else scale, before, after),
        builder.reshape(query, (tokens, *groups, depth)),
        *(builder.reshape(x, (tokens, key_heads, depth)) for x in (key, value)),
        bounds,
        *([builder.reshape(bias, (*groups, -1))] if bias else []),
    )
    return builder.reshape(mixed, query.shape)


@entry()
def reduce_segments(x: Value, segments: Value, count: Value, *, combiner: Literal["add", "maximum"]) -> Value:
    """Combines, in order, the rows of floats that have the same number among so many segments."""
    start = builder.full((builder.size(count), *x.shape[1:]), 0 if combiner == "add" else -np.inf, x.dtype)
    return indexing.scatter(start, [segments], x, combiner)


@entry()
def stft(signal: Value, window: Value, *, step: int) -> Value:
    """[..., frames, bins, real and imaginary part] of the frames that fit in the last axis, up to half the rate."""
    frames = fourier.frames(builder.unsqueeze(signal, -1), window.shape[0], step)
    return fourier.dft(frames * builder.unsqueeze(window, -1), window.shape[0], onesided=True)

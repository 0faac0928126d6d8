"""Moving blocks of an image into its batch, and back."""

from __future__ import annotations

import math

from tensorkiln import builder
from tensorkiln.composites.slicing import extents
from tensorkiln.errors import ModelError
from tensorkiln.ir.graph import Value


def _block(x: Value, block_shape: Value) -> tuple[int, ...]:
    block = builder.fixed(block_shape)
    if len(block) >= x.rank or min(block, default=0) < 1:
        raise ModelError(f"{x.type} has no blocks of the shape {block}")
    return block


def _padded(x: Value, widths: Value, rank: int, sign: int) -> Value:
    """Pads or crops the `rank` axes after the first."""
    signed, rest = [width * sign for width in extents(widths, 2 * rank)], (0,) * (x.rank - rank - 1)
    return builder.pad(x, (0, *signed[::2], *rest), (0, *signed[1::2], *rest))


def _offsets_first(rank: int, rest: int) -> list[int]:
    """The order that takes [batch, block, offset, block, offset, ..., *rest] to [*offsets, batch, *blocks, *rest]."""
    end = 2 * rank + 1
    return [*range(2, end, 2), 0, *range(1, end, 2), *range(end, end + rest)]


def space_to_batch(x: Value, block_shape: Value, paddings: Value) -> Value:
    block = _block(x, block_shape)
    padded, rest = _padded(x, paddings, len(block), 1), x.shape[len(block) + 1 :]
    counts = [size // side for size, side in zip(padded.shape[1:], block, strict=False)]
    split = builder.reshape(padded, (x.shape[0], *(n for pair in zip(counts, block, strict=True) for n in pair), *rest))
    moved = builder.transpose(split, _offsets_first(len(block), len(rest)))
    return builder.reshape(moved, (x.shape[0] * math.prod(block), *counts, *rest))


def batch_to_space(x: Value, block_shape: Value, crops: Value) -> Value:
    block = _block(x, block_shape)
    batch, rest = x.shape[0] // math.prod(block), x.shape[len(block) + 1 :]
    order = _offsets_first(len(block), len(rest))
    moved = builder.transpose(builder.reshape(x, (*block, batch, *x.shape[1:])), list(map(order.index, sorted(order))))
    spatial = [size * side for size, side in zip(x.shape[1:], block, strict=False)]
    return _padded(builder.reshape(moved, (batch, *spatial, *rest)), crops, len(block), -1)

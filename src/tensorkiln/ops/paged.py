"""Attention over a paged KV cache, for the tokens of several sequences at once.

A pool is [pages, heads, 2, PAGE * depth]: a head's keys as [depth, PAGE], and then its values as [PAGE, depth].
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tensorkiln.errors import InputError, ModelError
from tensorkiln.ir.operator import Operator, Requirements
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT16, FLOAT32, INT64, Array, TensorType
from tensorkiln.ops.indexing import INDEX_OUT_OF_RANGE
from tensorkiln.ops.matmul import Attention

PAGE = 64
"""The positions in a page."""


def _check_operands(pool: TensorType, x: TensorType, numbers: Sequence[TensorType], require: Requirements) -> None:
    """`x` is [tokens, heads, ..., depth], and there is one of each of the numbers for a token."""
    if pool.rank != 4 or pool.dtype not in (FLOAT32, FLOAT16) or x.dtype != FLOAT32:
        raise ModelError(f"{pool} is no pool of pages for {x}")
    if not all(isinstance(size, int) and size > 0 for size in x.shape[1:]) or any(n.dtype != INT64 for n in numbers):
        raise ModelError(f"the heads of {x} are not fixed, or its positions are not int64")
    require.same_shape(pool.shape[1:], (x.shape[1], 2, PAGE * x.shape[-1]), "a page and its heads")
    for each in numbers:
        require.same_shape(each.shape, x.shape[:1], "the tokens and their positions")


def _within(indices: Array, extent: int) -> Array:
    if (outside := indices[(indices < 0) | (indices >= extent)]).size:
        raise InputError(INDEX_OUT_OF_RANGE.format(outside[0], extent))
    return indices


def _halves(pool: Array) -> tuple[Array, Array]:
    """Views of the keys and of the values, both as [pages, PAGE, heads, depth]."""
    pages, heads, _, size = pool.shape
    keys = pool.reshape(pages, heads, 2, size // PAGE, PAGE)[:, :, 0].transpose(0, 3, 1, 2)
    return keys, pool.reshape(pages, heads, 2, PAGE, size // PAGE)[:, :, 1].transpose(0, 2, 1, 3)


@dataclass(frozen=True)
class WritePages(Operator):
    """Takes a pool, keys and values as [tokens, heads, depth], and each token's slot: `PAGE * page + place`.

    What exceeds the pool's type is stored as its largest number.
    """

    widens_floats: ClassVar[bool] = False

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        pool, keys, values, slots = inputs
        require.equal(keys.rank, 3, "the axes of the keys and of a page")
        require.same_dtype(keys, values)
        require.same_shape(keys.shape, values.shape, "keys and values")
        _check_operands(pool, keys, [slots], require)
        return [pool]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        pool, largest = inputs[0].copy(), float(np.finfo(inputs[0].dtype).max)
        for half, new in zip(_halves(pool), inputs[1:3], strict=True):
            half[np.divmod(_within(inputs[3], len(pool) * PAGE), PAGE)] = new.clip(-largest, largest)
        return [pool]


@dataclass(frozen=True)
class PagedAttention(Operator):
    """Takes queries as [tokens, heads, queries of a head, depth], a pool, and a table of each sequence's pages.

    Then come three numbers for each token: its row of the table, and the start and end of the positions that it sees.
    A token's result has the same bits whichever other tokens are computed with it.
    """

    scale: float
    widens_floats: ClassVar[bool] = False

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        queries, pool, table, *numbers = inputs
        if (queries.rank, table.rank, table.dtype, len(numbers)) != (4, 2, INT64, 3):
            raise ModelError(f"{queries} and {table} are not grouped queries and a table of pages")
        _check_operands(pool, queries, numbers, require)
        return [queries]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        queries, pool, table, sequences, starts, ends = inputs
        result, halves = np.zeros_like(queries), _halves(pool)
        for token, sequence in enumerate(_within(sequences, len(table))):
            pages, places = np.divmod(np.arange(max(starts[token], 0), min(ends[token], table.shape[1] * PAGE)), PAGE)
            keys, values = (half[_within(table[sequence, pages], len(pool)), places].astype(FLOAT32) for half in halves)
            if len(places):
                operands = [queries[token], keys.transpose(1, 2, 0), values.transpose(1, 0, 2)]
                [result[token]] = Attention(self.scale).evaluate(operands)
        return [result]

    def multiply_adds(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Size:
        """At most."""
        return 2 * outputs[0].count * inputs[2].shape[1] * PAGE

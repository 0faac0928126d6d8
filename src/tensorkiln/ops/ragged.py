"""Attention within texts that lie end to end in one row of tokens, with no padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tensorkiln.errors import InputError, ModelError
from tensorkiln.ir.operator import Operator, Requirements
from tensorkiln.ir.symbols import Size, minimum
from tensorkiln.ir.types import FLOAT32, INT64, Array, TensorType
from tensorkiln.ops.matmul import Attention

BAD_BOUNDS = "a text cannot lie between the tokens {} and {}"
_TYPICAL_KEYS = 128


@dataclass(frozen=True)
class RaggedAttention(Operator):
    """Takes queries as [tokens, heads, queries of a head, depth], and keys and values as [tokens, heads, depth].

    Then come the bounds of the texts, which rise from 0 to the number of tokens, and perhaps a bias as [heads, queries
    of a head, 2 * longest - 1]: by a query's position less the key's, with 0 in the middle. No text may then be longer.
    A text's result has the same bits whichever others are computed with it.
    """

    scale: float
    before: int | None = None
    after: int | None = None
    """A query sees so many keys before its own, and so many after it, or else all."""
    widens_floats: ClassVar[bool] = False

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[TensorType]:
        queries, keys, values, bounds, *biases = inputs
        is_fixed = all(isinstance(size, int) and size > 0 for size in queries.shape[1:])
        if (queries.rank, queries.dtype, bounds.rank, bounds.dtype) != (4, FLOAT32, 1, INT64) or not is_fixed:
            raise ModelError(f"{queries} and {bounds} are not grouped queries and the bounds of their texts")
        if any(reach is not None and not 0 <= reach < 2**30 for reach in (self.before, self.after)):
            raise ModelError(f"a query cannot see {self.before} keys before its own and {self.after} after it")
        require.same_dtype(queries, keys, values, *biases)
        require.that(minimum(bounds.shape[0] - 1, 1), "{} bounds hold no text", bounds.shape[0])
        for each in (keys, values):
            require.same_shape(each.shape, (*queries.shape[:2], queries.shape[3]), "the queries and their keys")
        for bias in biases:
            if biases[1:] or bias.shape[:-1] != queries.shape[1:3] or bias.shape[-1] % 2 != 1:
                raise ModelError(f"{bias} is no bias by distance for {queries}")
        return [queries]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        queries, keys, values, bounds, *biases = inputs
        result, longest = np.empty_like(queries), biases[0].shape[-1] // 2 + 1 if biases else len(queries)
        for text, (start, end) in enumerate(itertools.pairwise(bounds.tolist())):
            is_covered = (text > 0 or start == 0) and (text < len(bounds) - 2 or end == len(queries))
            if not (is_covered and 0 <= start <= end <= min(start + longest, len(queries))):
                raise InputError(BAD_BOUNDS.format(start, end))
            if start == end:
                continue
            distances = np.subtract.outer(*[np.arange(end - start)] * 2)
            before, after = (end if reach is None else reach for reach in (self.before, self.after))
            operands = [
                queries[start:end].transpose(1, 2, 0, 3),
                keys[start:end, :, None].transpose(1, 2, 3, 0),
                values[start:end, :, None].transpose(1, 2, 0, 3),
                *(bias[..., distances + longest - 1] for bias in biases),
                (distances > before) | (-distances > after),
            ]
            result[start:end] = Attention(self.scale).evaluate(operands)[0].transpose(2, 0, 1, 3)
        return [result]

    def multiply_adds(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Size:
        """An estimate, since the texts' lengths are data."""
        return 2 * outputs[0].count * minimum(outputs[0].shape[0], _TYPICAL_KEYS)

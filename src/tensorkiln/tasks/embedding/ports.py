"""An encoder's inputs and its output, whose names saved files keep."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from tensorkiln.ir.types import INT64, Array

TOKENS, TYPES = "input_ids", "token_type_ids"
"""All texts' end to end, or for an ONNX export a row for each text of one length."""
TEXTS = "text_numbers"
"""Each token's text."""
BOUNDS = "bounds"
"""Where each text begins, and where the last ends."""
UNPOOLED = "unpooled"
"""For each text, how many of its first tokens the pooling leaves out."""
RESULT = "result"


def feeds(texts: Sequence[tuple[list[int], list[int], int]], *, is_packed: bool) -> dict[str, Array]:
    """A text is its tokens, their types, and how many are unpooled."""
    (tokens, types, unpooled), rows = zip(*texts, strict=True), 1 if is_packed else len(texts)
    lengths = list(map(len, tokens))
    return {
        TOKENS: _joined(tokens).reshape(rows, -1),
        TYPES: _joined(types).reshape(rows, -1),
        TEXTS: np.arange(len(texts), dtype=INT64).repeat(lengths),
        BOUNDS: np.cumsum([0, *lengths], dtype=INT64),
        UNPOOLED: np.array(unpooled, INT64),
    }


def _joined(lists: Iterable[list[int]]) -> Array:
    return np.fromiter(itertools.chain.from_iterable(lists), INT64)

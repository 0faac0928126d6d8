"""Tensors of strings."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.compose.basics import apply
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import DType
from tensorkiln.ops.strings import CastStrings, FindStrings


def cast_strings(x: Value, dtype: DType) -> Value:
    """A cast from strings or to them."""
    return x if x.dtype == dtype else apply(CastStrings(dtype), x)


def find_strings(x: Value, vocabulary: Sequence[str]) -> Value:
    """Each string's last position in the vocabulary, or -1, as int64."""
    return apply(FindStrings(tuple(vocabulary)), x)

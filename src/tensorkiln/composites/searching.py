"""Binary search."""

from __future__ import annotations

import numpy as np

from tensorkiln import builder
from tensorkiln.errors import ModelError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, FLOAT64, INT32, INT64


def count_not_above(ordered: Value, x: Value) -> Value:
    """For each element of `x`, the int64 number of elements of an ascending vector that do not exceed it."""
    [count] = builder.fixed(ordered.shape)
    found = builder.full(x.shape, 0, INT64)
    for bit in reversed(range(count.bit_length())):
        candidate = builder.minimum(found + (1 << bit), count)
        found = builder.where(x < builder.gather(ordered, candidate - 1), found, candidate)
    return found


def bucketize(x: Value, *, boundaries: tuple[float, ...] = ()) -> Value:
    if list(boundaries) != sorted(boundaries):
        raise ModelError("its boundaries are not in order")
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    return builder.cast(count_not_above(builder.tensor(np.array(boundaries, dtype)), builder.cast(x, dtype)), INT32)

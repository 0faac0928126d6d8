"""The bits of a tensor as those of another type."""

from __future__ import annotations

import numpy as np

from tensorkiln import builder
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import DType, is_float, is_integer


def reinterpret(x: Value, target: DType) -> Value:
    """The narrower type has a further last axis, on which the lowest bytes come first."""
    source = x.dtype
    if not all(is_float(dtype) or is_integer(dtype) for dtype in (source, target)):
        raise UnsupportedError(f"the bits of {source} as {target}")
    if source.itemsize == target.itemsize:
        return builder.bitcast(x, target)
    narrow, wide = (np.dtype(f"uint{8 * width}") for width in sorted((source.itemsize, target.itemsize)))
    shifts = np.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize, dtype=wide)
    if source.itemsize > target.itemsize:
        return builder.bitcast(builder.cast(builder.unsqueeze(builder.bitcast(x, wide), -1) >> shifts, narrow), target)
    builder.active().equal(x.shape[-1], len(shifts), "the size of the last axis and the ratio of the widths")
    parts = builder.cast(builder.bitcast(x, narrow), wide) << shifts
    return builder.bitcast(builder.reduce("add", parts, [-1], keep=False), target)

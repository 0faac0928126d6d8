"""The Open Compute Project's MX formats, in which 32 numbers share a power of two."""

import ml_dtypes
import numpy as np

from tensorkiln import builder
from tensorkiln.composites import narrow_floats
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT32
from tensorkiln.ops.movement import replace_axis

_BLOCK = 32
_EXPONENT_BITS = 0x7F800000
_SMALLEST_SCALE = 2.0**-126


def microscaled(x: Value, axis: int, *, as_integers: bool) -> Value:
    """The float32 numbers that are left of `x` as MXINT8 or MXFP4. Halves round to even, and extremes clip."""
    axis, none = builder.axis_of(x, axis), (0,) * x.rank
    count = symbols.ceiling_quotient(extent := x.shape[axis], _BLOCK)
    whole = builder.pad(builder.cast(x, FLOAT32), none, replace_axis(none, axis, count * _BLOCK - extent))
    blocks = builder.reshape(whole, replace_axis(x.shape, axis, count, _BLOCK))
    peak = builder.reduce("maximum", builder.absolute(blocks), [axis + 1])
    power = builder.bitcast(builder.bitcast(peak, INT32) & _EXPONENT_BITS, FLOAT32)
    scale = builder.maximum(power * (1 / 64 if as_integers else 1 / 4), _SMALLEST_SCALE)
    if as_integers:
        levels = builder.clip(builder.elementwise("round", blocks / scale), -127, 127)
    else:
        levels = narrow_floats.decoded(narrow_floats.converted(blocks / scale, np.dtype(ml_dtypes.float4_e2m1fn)))
    return builder.narrow(builder.reshape(levels * scale, whole.shape), axis, 0, extent)

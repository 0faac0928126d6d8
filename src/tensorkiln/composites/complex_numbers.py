"""Complex tensors, which kernels know only as the bits of a pair of floats."""

from __future__ import annotations

import numpy as np

from tensorkiln import builder
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, FLOAT64, UINT32, UINT64, DType
from tensorkiln.ops.elementwise import Bitcast

COMPLEX64: DType = np.dtype(np.complex64)


def from_parts(real: Value, imaginary: Value) -> Value:
    """Of float32 parts."""
    low, high = (builder.cast(builder.bitcast(part, UINT32), UINT64) for part in (real, imaginary))
    return builder.bitcast(low | high << 32, COMPLEX64)


def parts(z: Value) -> tuple[Value, Value]:
    if z.dtype != COMPLEX64:
        raise UnsupportedError(f"the parts of {z.dtype}")
    bits = _bits(z, {})
    return builder.bitcast(builder.cast(bits, UINT32), FLOAT32), builder.bitcast(
        builder.cast(bits >> 32, UINT32), FLOAT32
    )


def _bits(z: Value, known: dict[Value, Value]) -> Value:
    """Repeats on the bits whatever rearranged the numbers, so that no complex tensor need exist at run time."""
    if z not in known:
        node = z.producer
        if node and isinstance(node.operator, Bitcast):
            known[z] = builder.bitcast(node.inputs[0], UINT64)
        elif node and node.operator.moves_data and not node.operator.binds:
            known[z] = builder.apply(
                node.operator, *(_bits(x, known) if x.dtype == z.dtype else x for x in node.inputs)
            )
        else:
            known[z] = builder.bitcast(z, UINT64)
    return known[z]


def magnitude(z: Value) -> Value:
    """In float64, where the squares neither overflow nor vanish."""
    a, b = (builder.cast(part, FLOAT64) for part in parts(z))
    return builder.cast(builder.sqrt(a * a + b * b), FLOAT32)

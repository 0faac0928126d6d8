"""Circle's constants in GGML's block formats. They are held as rows of bytes."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.ir.types import UINT8, Array
from tensorkiln.ops.ggml import LAYOUTS

GGML_TYPES = {f"GGML_{name.upper()}": name for name in ("q4_0", "q4_1", "q8_0", "q8_1")}


def block_rows(data: memoryview, type_name: str, shape: tuple[int, ...]) -> Array:
    layout = LAYOUTS[GGML_TYPES[type_name]]
    if not shape or shape[-1] % layout.elements:
        raise ModelError(f"the shape {shape} does not end in whole blocks of {layout.elements}")
    stored = (*shape[:-1], shape[-1] // layout.elements * layout.size)
    if len(data) != math.prod(stored):
        raise ModelError(f"it has {len(data)} bytes, where its shape needs {math.prod(stored)}")
    return np.frombuffer(data, UINT8).reshape(stored)

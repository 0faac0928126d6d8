"""Kernel generators. Importing a module registers its generators with the lowering."""

from tensorkiln.backends.cpu.kernels import (
    attention,
    gather,
    movement,
    packed_product,
    padding,
    pointwise,
    product,
    reduce,
    rows,
    scans,
    scatter,
    selection,
    window,
)
from tensorkiln.backends.cpu.kernels.movement import copy

__all__ = [
    "attention",
    "copy",
    "gather",
    "movement",
    "packed_product",
    "padding",
    "pointwise",
    "product",
    "reduce",
    "rows",
    "scans",
    "scatter",
    "selection",
    "window",
]

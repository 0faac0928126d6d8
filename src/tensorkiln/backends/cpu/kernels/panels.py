"""Lays out the right operand of a product as the register tile reads it: in panels of a tile's width."""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.kernels.movement import write_padded
from tensorkiln.backends.cpu.lowering import Lowering
from tensorkiln.backends.views import View
from tensorkiln.ir import symbols
from tensorkiln.ir.types import Array


def pack_panels(lowering: Lowering, matrices: Array | View, width: int, *, reused: bool = True) -> View:
    """[..., depth, columns] as [..., panels, depth, width], with zeros past the last column.

    A constant is packed now. An operand that the run computes is copied only if its panels are `reused`.
    """
    if isinstance(matrices, View):
        return _pack_at_run_time(lowering, matrices, width, reused)
    *batch, depth, columns = matrices.shape
    view, packed = lowering.constants.blank((*batch, -(-columns // width), depth, width), matrices.dtype)
    for panel, start in enumerate(range(0, columns, width)):
        packed[..., panel, :, : min(width, columns - start)] = matrices[..., start : start + width]
    return view


def _pack_at_run_time(lowering: Lowering, matrices: View, width: int, reused: bool) -> View:
    *batch, depth, columns = matrices.shape
    panels = symbols.ceiling_quotient(columns, width)
    if columns % width != 0:
        padded = lowering.temporary(matrices.dtype, (*batch, depth, panels * width))
        zero = lowering.constants.add(np.zeros((), matrices.dtype))
        write_padded(lowering, lowering.rows(matrices), zero, (0,) * matrices.rank, padded)
        matrices = padded
    rank = len(batch)
    view = matrices.split(-1, panels, width).transposed([*range(rank), rank + 1, rank, rank + 2])
    return lowering.dense(view) if reused else lowering.rows(view)

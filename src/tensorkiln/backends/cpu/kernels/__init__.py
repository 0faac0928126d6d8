"""Kernel generators. Importing a module registers its generators with the lowering."""

from tensorkiln.backends.cpu.kernels import (
    gather,
    gradients,
    movement,
    padding,
    pointwise,
    reduce,
    resize,
    rows,
    scans,
    scatter,
    selection,
    window,
)
from tensorkiln.backends.cpu.kernels.attention import flash, paged, ragged
from tensorkiln.backends.cpu.kernels.gemm import product as gemm_product
from tensorkiln.backends.cpu.kernels.lowbit import floats, integers

"""Kernel generators. Importing a module registers its generators with the lowering."""

from tensorkiln.backends.gpu.kernels import gather, pointwise, product, rows, window
from tensorkiln.backends.gpu.kernels.pointwise import copy

__all__ = ["copy", "gather", "pointwise", "product", "rows", "window"]

"""Means, and the positions of extremes."""

from tensorkiln import compose
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir.graph import Value


@imports("MEAN")
def mean(x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return compose.mean(x, compose.fixed(axes), keep=keep_dims)

"""Means, and the positions of extremes."""

from typing import Literal

from tensorkiln import compose
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import DTYPES
from tensorkiln.ir.graph import Value
from tensorkiln.ops.reduction import ArgExtreme

IndexType = Literal["INT32", "INT64"]


@imports("MEAN")
def mean(x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return compose.mean(x, compose.fixed(axes), keep=keep_dims)


def _position_of(extreme: Literal["minimum", "maximum"], x: Value, axis: Value, output_type: IndexType) -> Value:
    [along] = compose.axes_of(x, axis)
    return compose.cast(compose.squeeze(compose.apply(ArgExtreme(extreme, along), x), along), DTYPES[output_type])


@imports("ARG_MAX")
def position_of_maximum(x: Value, axis: Value, *, output_type: IndexType) -> Value:
    return _position_of("maximum", x, axis, output_type)


@imports("ARG_MIN")
def position_of_minimum(x: Value, axis: Value, *, output_type: IndexType) -> Value:
    return _position_of("minimum", x, axis, output_type)

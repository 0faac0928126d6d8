"""Gathering, scattering and selecting."""

from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import indexing, selection
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.mnn.operators.functions import truth
from tensorkiln.formats.mnn.table import Layout, imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT32
from tensorkiln.ops.reduction import ArgExtreme
from tensorkiln.ops.roles import Weighted

Scattering = Literal["number -1", "ADD", "MUL", "MINIMUM", "MAXIMUM"]
_COMBINE: dict[str, indexing.Combine] = {
    "number -1": "replace",
    "ADD": "add",
    "MUL": "multiply",
    "MINIMUM": "minimum",
    "MAXIMUM": "maximum",
}


@imports("Gather GatherV2", role=Weighted("stored", 0, -1, weights_at=0))
def gather(x: Value, indices: Value, position: Value | None = None, *, axis: int = 0) -> Value:
    return builder.gather(x, indices, *builder.fixed(position or axis))


@imports("GatherND")
def gather_tuples(x: Value, tuples: Value) -> Value:
    return indexing.gather_tuples(x, tuples)


@imports("GatherElements")
def gather_elements(x: Value, indices: Value, axis: Value | None = None) -> Value:
    return builder.gather(x, indexing.element_positions(x, indices, *builder.axes_of(x, axis or 0)))


@imports("ScatterNd")
def scatter_tuples(
    tuples: Value, updates: Value, shape: Value, x: Value | None = None, *, function: Scattering = "number -1"
) -> Value:
    """Into zeros, the updates are summed."""
    if x is None:
        return indexing.scatter_tuples(builder.full(builder.sizes(shape), 0, updates.dtype), tuples, updates, "add")
    return indexing.scatter_tuples(x, tuples, updates, _COMBINE[function])


@imports("ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: Value | None = None, *, function: Scattering = "number -1"
) -> Value:
    positions = indexing.element_positions(x, indices, *builder.axes_of(x, axis or 0))
    return indexing.scatter(x, positions, updates, _COMBINE[function])


@imports("OneHot")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    return indexing.one_hot(
        builder.cast(indices, INT32), builder.size(depth), axis, *(builder.reshape(x, ()) for x in (on, off))
    )


@imports("Where", ignores=("type", "engine"))
def true_coordinates(x: Value) -> Value:
    """[count, rank]."""
    return builder.cast(builder.transpose(selection.nonzero_coordinates(truth(x)), (1, 0)), INT32)


@imports("TopKV2")
def top_k(x: Value, count: Value, axis: Value | None = None, *, largest: bool = True) -> list[Value]:
    values, positions = selection.top_k(x, builder.size(count), *builder.axes_of(x, axis or -1), largest=largest)
    return [values, builder.cast(positions, INT32)]


def _position_of(extreme: Literal["minimum", "maximum"], x: Value, axis: int) -> Value:
    return builder.cast(
        builder.squeeze(builder.apply(ArgExtreme(extreme, builder.axis_of(x, axis), False), x), axis), INT32
    )


@imports("ArgMax")
def arg_max(x: Value, *, axis: int, top_k: Literal[0, 1], layout: Layout) -> Value:
    """Caffe's, in NC4HW4, keeps the axis and gives floats."""
    if layout != "NC4HW4":
        return _position_of("maximum", x, axis)
    if not axis:
        raise UnsupportedError("Caffe's form without an axis")
    return builder.cast(builder.unsqueeze(_position_of("maximum", x, axis), axis), FLOAT32)


@imports("ArgMin")
def arg_min(x: Value, *, axis: int, top_k: Literal[0, 1], layout: Literal["NCHW", "NHWC"]) -> Value:
    return _position_of("minimum", x, axis)

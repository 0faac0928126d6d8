"""Reductions along axes and over segments, running totals, and the positions of extremes."""

from collections.abc import Callable
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import reductions, segments
from tensorkiln.formats.tensorflow.dtypes import dtype_of
from tensorkiln.formats.tensorflow.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ops.reduction import ArgExtreme, Combiner


def _reduction(combiner: Combiner) -> Callable[..., Value]:
    def importer(x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
        return builder.reduce(combiner, x, builder.fixed(axes), keep=keep_dims)

    return importer


def _by_segment(combiner: Combiner) -> Callable[..., Value]:
    return lambda x, numbers, count: segments.by_segment(combiner, x, numbers, builder.size(count))


def _running(combiner: Combiner) -> Callable[..., Value]:
    def importer(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
        [along] = builder.axes_of(x, axis)
        return reductions.cumulative(combiner, x, along, exclusive=exclusive, reverse=reverse)

    return importer


def _position_of(extreme: Literal["minimum", "maximum"]) -> Callable[..., Value]:
    def importer(x: Value, axis: Value, *, output_type: str = "int64") -> Value:
        [along] = builder.axes_of(x, axis)
        return builder.cast(builder.squeeze(builder.apply(ArgExtreme(extreme, along), x), along), dtype_of(output_type))

    return importer


_COMBINERS: dict[str, Combiner] = {"Sum": "add", "Prod": "multiply", "Max": "maximum", "Min": "minimum"}
for _name, _combiner in _COMBINERS.items():
    imports(_name)(_reduction(_combiner))
    imports(f"UnsortedSegment{_name}")(_by_segment(_combiner))
imports("Any")(_reduction("maximum"))
imports("All")(_reduction("minimum"))
imports("Cumsum")(_running("add"))
imports("Cumprod")(_running("multiply"))
imports("ArgMax")(_position_of("maximum"))
imports("ArgMin")(_position_of("minimum"))
imports("SegmentSum")(segments.sorted_segment_sum)


@imports("Mean")
def mean(x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return builder.mean(x, builder.fixed(axes), keep=keep_dims)


@imports("L2Loss")
def half_sum_of_squares(x: Value) -> Value:
    return builder.reshape(reductions.sum_of_squares(x, range(x.rank)), ()) / 2

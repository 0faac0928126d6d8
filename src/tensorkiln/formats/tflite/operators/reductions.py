"""Reductions along axes and over segments, and running sums."""

from collections.abc import Callable

from tensorkiln import builder
from tensorkiln.composites.reductions import cumulative
from tensorkiln.composites.segments import by_segment, sorted_segment_sum
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ops.reduction import Combiner


def _reduction(combiner: Combiner) -> Callable[..., Value]:
    def importer(x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
        return builder.reduce(combiner, x, builder.fixed(axes) if x.rank else (), keep=keep_dims)

    return importer


imports("SUM")(_reduction("add"))
imports("REDUCE_PROD")(_reduction("multiply"))
imports("REDUCE_MAX", "REDUCE_ANY")(_reduction("maximum"))
imports("REDUCE_MIN", "REDUCE_ALL")(_reduction("minimum"))


@imports("CUMSUM")
def running_sum(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    [along] = builder.axes_of(x, axis)
    return cumulative("add", x, along, exclusive=exclusive, reverse=reverse)


imports("SEGMENT_SUM")(sorted_segment_sum)


def _unsorted(combiner: Combiner) -> Callable[..., Value]:
    return lambda x, segments, count: by_segment(combiner, x, segments, builder.size(count))


imports("UNSORTED_SEGMENT_SUM")(_unsorted("add"))
imports("UNSORTED_SEGMENT_PROD")(_unsorted("multiply"))
imports("UNSORTED_SEGMENT_MAX")(_unsorted("maximum"))
imports("UNSORTED_SEGMENT_MIN")(_unsorted("minimum"))

"""Softmax and normalisation along the last axes: a few passes over a row while it is in cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.reduce import reduce_row
from tensorkiln.backends.cpu.llvm.code import Index, Pointer
from tensorkiln.backends.cpu.llvm.vectors import Mask, Vectors
from tensorkiln.backends.cpu.lowering import Lowering, Site, lowers
from tensorkiln.codegen.plan.views import View, merge_axes
from tensorkiln.codegen.scalar import row_formulas
from tensorkiln.codegen.scalar.formulas import FORMULAS
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ops.movement import Concat, Reshape
from tensorkiln.ops.reduction import Combiner, Normalize, Softmax

Reader = Callable[[Vectors, Index, Mask], Number]


@dataclass(frozen=True)
class _Row:
    kernel: Kernel
    vectors: Vectors
    source: Pointer
    length: Index
    position: tuple[Index, ...]
    epilogue: Epilogue
    scratch: Pointer | None = None
    """Room for the row, in a whole number of vectors."""

    def count(self) -> Number:
        return self.vectors.from_index(self.length, self.source.dtype)

    def remembered(self, compute: Reader) -> tuple[Reader, Reader]:
        scratch = self.scratch
        assert scratch

        def first(vectors: Vectors, position: Index, mask: Mask) -> Number:
            vectors.store(scratch + position, result := compute(vectors, position, mask))
            return result

        return first, lambda vectors, position, mask: vectors.load(scratch + position, mask)

    def read(self, vectors: Vectors, position: Index, mask: Mask) -> Number:
        return vectors.load(self.source + position, mask)

    def total(self, combiner: Combiner, read: Reader) -> Number:
        lanes = reduce_row(self.vectors, combiner, self.source.dtype, self.length, read)
        return self.vectors.fold(lanes, FORMULAS[combiner])

    def write(self, result: Reader) -> None:
        """The row may be several axes to the epilogue's operands."""
        *outer, width = self.kernel.indices(self.epilogue.output.shape[len(self.position) :])
        for indices in self.kernel.code.loops(outer):
            start: Index = 0
            for index, extent in zip(indices, (*outer[1:], width), strict=False):
                start = (start + index) * extent
            for column, mask in self.vectors.strips(width):
                self.epilogue.finish(
                    self.kernel, (*self.position, *indices, column), result(self.vectors, start + column, mask), mask
                )


def _rows(lowering: Lowering, kernel: Kernel, site: Site, first_axis: int, cost: int) -> Iterator[_Row]:
    x, epilogue = lowering.view(site.inputs[0]), Epilogue.of(lowering, site)
    length = symbols.product(x.shape[first_axis:])
    x = lowering.rows(lowering.reshaped(x, (*x.shape[:first_axis], length)))
    views = merge_axes(epilogue.views, first_axis)
    if not views[0].has_dense_rows:
        views = [view.split(-1, view.shape[-1], 1) for view in views]
    x, *views = merge_axes([x, *views], 0, first_axis)
    vectors = kernel.vectors_for(x.dtype, length)
    cycles = symbols.product(x.shape[:-1]) * (length * (cost + epilogue.cost) // (2 * vectors.lanes) + 60)
    for position in kernel.tasks(x.shape[:-1], cycles):
        yield _Row(
            kernel, vectors, kernel.tensor(x).at(*position), kernel.index(length), position, epilogue.over(views)
        )


def _in_place(lowering: Lowering, site: Site) -> View | None:
    """A row is written where it has just been read, which halves the traffic of a tensor beyond the caches."""
    is_wanted = isinstance(site.node.operator, Softmax) and _holds_nothing_shared(site.inputs[0])
    return lowering.result(site.output, dense=True) if is_wanted else None


def _holds_nothing_shared(x: Value) -> bool:
    """What is reshaped or joined into it may lie in its memory, and be needed later."""
    values = [x]
    while values and len((value := values[-1]).users) == 1:
        values.pop()
        if value.producer and isinstance(value.producer.operator, Reshape | Concat):
            values += set(value.producer.inputs)
    return not values


@lowers(Softmax, epilogue=True, place_input=_in_place)
def softmax(lowering: Lowering, site: Site) -> None:
    x, axis = site.inputs[0], site.operator.axis
    with lowering.kernel("softmax") as kernel:
        powers = lowering.scratch(kernel, x.dtype, x.shape[axis])
        for row in _rows(lowering, kernel, site, axis, 24):
            row_formulas.softmax(replace(row, scratch=powers), logarithm=site.operator.logarithm)


@lowers(Normalize, epilogue=True)
def normalize(lowering: Lowering, site: Site) -> None:
    with lowering.kernel("normalize") as kernel:
        for row in _rows(lowering, kernel, site, site.operator.axes[0], 8):
            row_formulas.normalize(row, site.operator)

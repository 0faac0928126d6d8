"""Softmax and normalisation along the last axes: a few passes over a row while it is in cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorkiln.backends.cpu.code import Index, Pointer
from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.reduce import reduce_row
from tensorkiln.backends.cpu.lowering import Job, Lowering, lowers
from tensorkiln.backends.cpu.vectors import Mask, Vectors
from tensorkiln.backends.formulas import FORMULAS
from tensorkiln.backends.numbers import Number
from tensorkiln.backends.views import merge_axes
from tensorkiln.ir import symbols
from tensorkiln.ops.reduction import Combiner, Normalize, Softmax

Reader = Callable[[Index, Mask], Number]


@dataclass(frozen=True)
class _Row:
    kernel: Kernel
    vectors: Vectors
    source: Pointer
    length: Index
    position: tuple[Index, ...]
    epilogue: Epilogue

    def read(self, position: Index, mask: Mask) -> Number:
        return self.vectors.load(self.source + position, mask)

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
                    self.kernel, (*self.position, *indices, column), result(start + column, mask), mask
                )


def _rows(lowering: Lowering, kernel: Kernel, job: Job, first_axis: int, cost: int) -> Iterator[_Row]:
    x, epilogue = lowering.view(job.inputs[0]), Epilogue.of(lowering, job)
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


@lowers(Softmax, epilogue=True)
def softmax(lowering: Lowering, job: Job) -> None:
    x, axis = job.inputs[0], job.operator.axis
    with lowering.kernel("softmax") as kernel:
        powers = lowering.scratch(kernel, x.dtype, x.shape[axis])
        for row in _rows(lowering, kernel, job, axis, 24):
            _softmax(row, powers, logarithm=job.operator.logarithm)


def _softmax(row: _Row, powers: Pointer, *, logarithm: bool) -> None:
    largest = row.total("maximum", row.read)

    def power(position: Index, mask: Mask) -> Number:
        result = FORMULAS["exp"](row.read(position, mask) - largest)
        row.vectors.store(powers + position, result)  # scratch is a whole number of vectors
        return result

    def below_peak(position: Index, mask: Mask) -> Number:
        """An infinite peak stays in, and makes the whole row NaN."""
        return (row.read(position, mask) - largest).equals(0).select(0, power(position, mask))

    if logarithm:  # the sum leaves out one peak's 1, beside which the small terms would be lost
        peaks = row.total("add", lambda position, mask: row.read(position, mask).equals(largest).to(largest.dtype))
        shift = FORMULAS["log1p"](row.total("add", below_peak) + (peaks - 1))
        row.write(lambda position, mask: row.read(position, mask) - largest - shift)
    else:
        factor = 1 / row.total("add", power)
        row.write(lambda position, mask: row.vectors.load(powers + position, mask) * factor)


@lowers(Normalize, epilogue=True)
def normalize(lowering: Lowering, job: Job) -> None:
    with lowering.kernel("normalize") as kernel:
        for row in _rows(lowering, kernel, job, job.operator.axes[0], 8):
            _normalize(row, job.operator)


def _normalize(row: _Row, operator: Normalize) -> None:
    count = row.vectors.from_index(row.length, row.source.dtype)
    mean = row.total("add", row.read) / count if operator.centred else None

    def deviation(position: Index, mask: Mask) -> Number:
        return row.read(position, mask) if mean is None else row.read(position, mask) - mean

    def square(position: Index, mask: Mask) -> Number:
        each = deviation(position, mask)
        return each * each

    factor = 1 / FORMULAS["sqrt"](row.total("add", square) / count + operator.epsilon)
    row.write(lambda position, mask: deviation(position, mask) * factor)

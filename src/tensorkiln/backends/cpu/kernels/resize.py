"""Interpolation from tables.

Along a picture's lines, the elements of a vector would each have to be gathered. So a band of lines is transposed, a
vector then holding one pixel of each, and is transposed back once it is resized.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.kernels.gather import load_at, position_cursor
from tensorkiln.backends.cpu.kernels.movement import transpose_square
from tensorkiln.backends.cpu.kernels.traversal import Cursor, traverse
from tensorkiln.backends.cpu.llvm.code import Index, Pointer, smaller
from tensorkiln.backends.cpu.llvm.vectors import Mask, Variable, Vectors
from tensorkiln.backends.cpu.lowering import Lowering, Site, lowers
from tensorkiln.codegen.plan.views import View
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.ir import symbols
from tensorkiln.ir.operator import integers
from tensorkiln.ir.types import FLOAT32, INT32, INT64
from tensorkiln.ops.indexing import Resize
from tensorkiln.ops.movement import replace_axis
from tensorkiln.passes.streaming import resizes_lines

_VECTORS_IN_A_BAND, _VECTORS_ALONG_A_LINE = 2, 4
_MOST_UNROLLED_TAPS = 4


def _is_by_lines(site: Site) -> bool:
    axis, *earlier = site.operator.axes
    return earlier in ([], [axis - 1]) and resizes_lines(site.output, axis)


@lowers(Resize, when=_is_by_lines)
def resize_lines(lowering: Lowering, site: Site) -> None:
    data, *tables = map(lowering.view, site.inputs)
    axis, shape = site.operator.axes[0], site.output.shape
    [channels] = integers([symbols.product(shape[axis + 1 :])])
    source = lowering.rows(lowering.reshaped(data, (*data.shape[:axis], data.shape[axis] * channels)))
    if channels > 1:  # each gets a plane, which is how the kernels after this read them best
        order = (*range(axis - 1), *range(axis + 1, len(shape)), axis - 1, axis)
        lowering.views[site.output] = lowering.temporary(FLOAT32, shape, order)
    output = lowering.result(site.output, dense=True).reshaped((*shape[: axis + 1], channels))
    assert output
    with lowering.kernel("resize lines") as kernel:
        _Bands(lowering, kernel, source, tables, output, channels).write()


@lowers(Resize)
def resize(lowering: Lowering, site: Site) -> None:
    data, *tables = map(lowering.view, site.inputs)
    output, axes = lowering.result(site.output), site.operator.axes
    strides = data.strides
    views = []
    for axis, positions, weights in zip(axes, tables[::2], tables[1::2], strict=True):
        strides = replace_axis(strides, axis, 0)
        views += [
            table.restrided(table.shape[:1], table.strides[:1]).placed(axis, output.rank)
            for table in (positions, weights)
        ]
    with lowering.kernel("resize") as kernel:
        kernel.touched.append(data)

        def interpolate(cursor: Cursor, at: Cursor, level: int, offset: Number) -> Number:
            if level == len(axes):
                return load_at(cursor, 1, offset).to(output.dtype)
            taps, stride = kernel.index(tables[2 * level].shape[1]), kernel.index(data.strides[axes[level]])
            total = Variable(cursor.vectors.constant(0, output.dtype))
            unrolled = isinstance(taps, int) and taps <= _MOST_UNROLLED_TAPS
            for tap in range(taps) if isinstance(taps, int) and unrolled else kernel.code.loop(0, taps):
                shifts = [tap * kernel.index(table.strides[1]) for table in tables[2 * level : 2 * level + 2]]
                position = at.load(2 + 2 * level, shifts[0]).to(INT64)
                inner = interpolate(cursor, at, level + 1, position * at.vectors.from_index(stride) + offset)
                total.set(
                    inner * cursor.load(3 + 2 * level, shifts[1]) + total.get()
                )  # unfused: the same bits everywhere
            return total.get()

        for cursor in traverse(kernel, [output, data.restrided(output.shape, strides), *views], 4 << len(axes)):
            at = position_cursor(cursor, range(2, 2 + len(views), 2))
            cursor.store(0, interpolate(cursor, at, 0, at.vectors.constant(0, INT64)))


@dataclass
class _Bands:
    lowering: Lowering
    kernel: Kernel
    source: View
    """[..., lines, pixels * channels]."""
    tables: Sequence[View]
    """Positions and weights along the lines, and then perhaps those across them, which come first."""
    output: View
    channels: int

    def __post_init__(self) -> None:
        self.code, self.vectors = self.kernel.code, self.kernel.vectors_for(FLOAT32)
        self.lanes, self.band = self.vectors.lanes, self.vectors.lanes * _VECTORS_IN_A_BAND
        pitch = symbols.ceiling_quotient(self.source.shape[-1], self.lanes) * self.lanes
        self.pitch, self.lines = (
            self.kernel.index(pitch),
            self.lowering.scratch(self.kernel, FLOAT32, pitch * self.lanes),
        )
        self.columns = self.lowering.scratch(self.kernel, FLOAT32, pitch * self.band)

    def write(self) -> None:
        *outer, height, width, _ = self.output.shape
        cycles = symbols.product(outer) * height * (self.source.shape[-1] + width * self.channels)
        for *leading, band in self.kernel.tasks((*outer, symbols.ceiling_quotient(height, self.band)), cycles):
            first, last = band * self.band, self.kernel.index(height) - 1
            for group in self.code.loop(0, self.band, self.lanes):
                for line in self.code.loop(0, self.lanes):
                    self._read_line(leading, smaller(first + group + line, last), self.lines + line * self.pitch)
                for start in self.code.loop(0, self.pitch, self.lanes):
                    read, written = self.lines + start, self.columns + start * self.band + group
                    transpose_square(self.vectors, read, self.pitch, written, self.band, self.lanes, self.lanes)
            for start in self.code.loop(0, self.kernel.index(width), self.lanes):
                self._resize_block(leading, first, start)

    def _taps(self, vectors: Vectors, table: int, place: Index) -> Iterator[tuple[Index, Number]]:
        positions, weights = map(self.kernel.tensor, self.tables[2 * table : 2 * table + 2])
        scalars = vectors.with_lanes(1)
        for tap in self.code.loop(0, positions.shape[1]):
            position = scalars.to_index(scalars.load(positions.at(place, tap)))
            yield position, vectors.load(weights.at(place, tap), stride=0)

    def _strips(self) -> Iterator[tuple[Vectors, Index, Mask]]:
        wide, length = (
            self.vectors.with_lanes(self.lanes * _VECTORS_ALONG_A_LINE),
            self.kernel.index(self.source.shape[-1]),
        )
        whole = length - length % wide.lanes
        yield from ((wide, start, None) for start in self.code.loop(0, whole, wide.lanes))
        yield from ((self.vectors, *strip) for strip in self.vectors.strips(length, whole))

    def _step_after(self, line: Index) -> Index:
        """From a line's first tap to the next line's."""
        positions, scalars = self.kernel.tensor(self.tables[2]), self.vectors.with_lanes(1)
        following = smaller(line + 1, positions.shape[0] - 1)
        own, other = (scalars.to_index(scalars.load(positions.at(each, 0))) for each in (line, following))
        return other - own

    def _read_line(self, leading: Sequence[Index], line: Index, stored: Pointer) -> None:
        """Shrinking skips lines, which the hardware's prefetcher cannot follow."""
        source, ahead = self.kernel.tensor(self.source), self._step_after(line) if self.tables[2:] else 0
        for vectors, start, mask in self._strips():

            def read(line: Index, vectors: Vectors = vectors, start: Index = start, mask: Mask = mask) -> Number:
                loaded = vectors.load(source.at(*leading, line) + start, mask)
                return loaded if loaded.dtype == FLOAT32 else loaded.to(INT32).to(FLOAT32)

            total = Variable(vectors.constant(0, FLOAT32) if self.tables[2:] else read(line))
            for position, weight in self._taps(vectors, 1, line) if self.tables[2:] else ():
                total.set(read(position) * weight + total.get())  # unfused: the same bits everywhere
                (source.at(*leading, position + ahead) + start).prefetch(2)
            vectors.store(stored + start, total.get())

    def _resize_block(self, leading: Sequence[Index], first: Index, start: Index) -> None:
        output, wide, lanes = self.kernel.tensor(self.output), self.vectors.with_lanes(self.band), self.lanes
        stage, (height, width) = self.code.stack(FLOAT32, self.channels * lanes * self.band), output.shape[-3:-1]
        for pixel in self.code.loop(0, count := smaller(width - start, lanes)):
            totals = [Variable(wide.constant(0, FLOAT32)) for _ in range(self.channels)]
            for position, weight in self._taps(wide, 0, start + pixel):
                for place, total in enumerate(totals):
                    total.set(
                        wide.load(self.columns + (position * self.channels + place) * self.band) * weight + total.get()
                    )
            for place, total in enumerate(totals):
                wide.store(stage + (place * lanes + pixel) * self.band, total.get())
        for channel in self.code.loop(0, self.channels):
            for group in self.code.loop(0, smaller(height - first, self.band), lanes):
                read, written = (
                    stage + channel * lanes * self.band + group,
                    output.at(*leading, first + group, start, channel),
                )
                left = height - first - group
                for is_whole in self.code.cases((count >= lanes) & (left >= lanes)):
                    extents = (lanes, lanes) if is_whole else (count, left)
                    transpose_square(self.vectors, read, self.band, written, output.strides[-3], *extents)

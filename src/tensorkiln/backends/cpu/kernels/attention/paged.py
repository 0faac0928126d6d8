"""Attention over a paged KV cache: one kernel for a prompt and for a decoding step, so that both give the same bits.

Queries are the rows of the register tile. Positions are taken in stretches that start at multiples of one length, each
with a softmax of its own, and the stretches are merged in order. Where tokens are few, each stretch is a task (flash
decoding), and the second kernel does that merging. What no query of a tile sees is never read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.kernels.gemm.tile import Operands, covering_tiles, multiply_tile, tallest
from tensorkiln.backends.cpu.llvm.code import (
    Counter,
    Index,
    Pointer,
    choose,
    equal,
    larger,
    negated,
    smaller,
    within,
)
from tensorkiln.backends.cpu.llvm.vectors import Variable, Vectors
from tensorkiln.backends.cpu.lowering import Lowering, Site, lowers
from tensorkiln.codegen.plan import ALIGNMENT
from tensorkiln.codegen.plan.failures import Failure
from tensorkiln.codegen.plan.views import View
from tensorkiln.codegen.scalar import transcendental
from tensorkiln.codegen.scalar.conversions import cast
from tensorkiln.codegen.scalar.formulas import FORMULAS
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.ir import symbols
from tensorkiln.ir.operator import integers
from tensorkiln.ir.types import FLOAT32, INT32, INT64
from tensorkiln.ops.indexing import INDEX_OUT_OF_RANGE
from tensorkiln.ops.paged import PAGE, PagedAttention, WritePages

_STRETCH = 4 * PAGE
_TILE_ROWS, _TASK_ROWS, _WIDEST_TILE = 6, 96, 8
_MOST_SPLIT_TOKENS = 16
_LOWEST = np.finfo(FLOAT32).min  # a finite start keeps a stretch that is wholly masked from giving NaN


def _checked(kernel: Kernel, index: Index, extent: Index, failure: Failure) -> Index:
    for _ in kernel.code.when(negated(within(index, extent))):
        kernel.fail(failure, index, extent)
    return index


def _along_depth(kernel: Kernel, depth: int) -> Vectors:
    return kernel.vectors(math.gcd(depth, kernel.target.lanes(FLOAT32)))


@lowers(WritePages)
def write_pages(lowering: Lowering, site: Site) -> None:
    keys, values, slots = map(lowering.rows, site.inputs[1:])
    lowering.copy(lowering.view(site.inputs[0]), pool := lowering.result(site.output, dense=True))
    (heads, depth), largest = integers(keys.shape[1:]), float(np.finfo(pool.dtype).max)
    failure = lowering.failure(INDEX_OUT_OF_RANGE)
    with lowering.kernel("write pages") as kernel:
        code, vectors, scalars = kernel.code, _along_depth(kernel, depth), kernel.vectors(1)
        key, pages = code.stack(pool.dtype, depth), kernel.tensor(pool)
        for (head,) in kernel.tasks((heads,), keys.count * 4):
            for token in code.loop(0, kernel.index(keys.shape[0])):
                slot = _checked(kernel, kernel.tensor(slots).at(token).load_integer(), pages.shape[0] * PAGE, failure)
                page, place = pages.at(slot // PAGE, head), slot % PAGE
                for source, row in ((keys, key), (values, page + (PAGE + place) * depth)):
                    for column in code.loop(0, depth, vectors.lanes):
                        number = vectors.load(kernel.tensor(source).at(token, head, column))
                        vectors.store(row + column, cast(number.at_least(-largest).at_most(largest), pool.dtype))
                for column in code.loop(0, depth):
                    scalars.store(page + column * PAGE + place, scalars.load(key + column))


@lowers(PagedAttention)
def paged_attention(lowering: Lowering, site: Site) -> None:
    queries, pool, table = lowering.rows(site.inputs[0]), *map(lowering.dense, site.inputs[1:3])
    numbers, output = list(map(lowering.view, site.inputs[3:])), lowering.result(site.output)
    tokens, (heads, group, depth) = queries.shape[0], integers(queries.shape[1:])
    stretches = symbols.ceiling_quotient(table.shape[1] * PAGE, _STRETCH)
    splits = symbols.maximum(stretches * symbols.less_equal(tokens, _MOST_SPLIT_TOKENS), 1)
    lanes, work = lowering.target.lanes(FLOAT32), site.multiply_adds
    partial = lowering.temporary(FLOAT32, (heads, splits, tokens * group, depth + 2 * lanes))
    failure = lowering.failure(INDEX_OUT_OF_RANGE)
    with lowering.kernel("paged attention", work) as kernel:
        _Attention(lowering, kernel, queries, pool, table, numbers, partial, failure).write(site.operator.scale, work)
    with lowering.kernel("join attention") as kernel:
        for token, head, query in kernel.tasks((tokens, heads, group), partial.count // 4):
            rows = kernel.tensor(partial)
            first = rows.at(head, 0, token * group + query)
            _join(kernel, first, rows.shape[1], rows.strides[1], kernel.tensor(output).at(token, head, query), depth)


@dataclass(frozen=True)
class _Softmax:
    """One query's sums in memory: of the weighted values, of the weights in each lane, and then the largest score."""

    kernel: Kernel
    sums: Pointer
    depth: int

    @property
    def weights(self) -> Pointer:
        return self.sums + self.depth

    @property
    def peak(self) -> Pointer:
        return self.weights + self.kernel.target.lanes(FLOAT32)

    def clear(self) -> None:
        vectors, columns = self.kernel.vectors_for(FLOAT32), _along_depth(self.kernel, self.depth)
        for column in self.kernel.code.loop(0, self.depth, columns.lanes):
            columns.store(self.sums + column, columns.constant(0, FLOAT32))
        vectors.store(self.weights, vectors.constant(0, FLOAT32))
        vectors.store(self.peak, vectors.constant(_LOWEST, FLOAT32))

    def merge(self, peak: Number, weights: Number) -> tuple[Number, Number]:
        """Takes in a stretch's largest score and weights. Returns the factors for `merge_values`."""
        vectors = self.kernel.vectors_for(FLOAT32)
        vectors.store(self.peak, largest := (earlier := vectors.load(self.peak)).at_least(peak))
        factors = transcendental.decay(earlier - largest), transcendental.decay(peak - largest)
        self._add(self.weights, weights, factors)
        return factors

    def merge_values(self, column: Index, values: Number, factors: Sequence[Number]) -> None:
        self._add(self.sums + column, values, list(map(values.machine.spread, factors)))

    @staticmethod
    def _add(address: Pointer, number: Number, factors: Sequence[Number]) -> None:
        vectors = number.machine
        assert isinstance(vectors, Vectors)
        vectors.store(address, vectors.load(address).multiply_add(factors[0], number * factors[1]))


def _join(kernel: Kernel, first: Pointer, splits: Index, stride: Index, output: Pointer, depth: int) -> None:
    code, vectors, columns = kernel.code, kernel.vectors_for(FLOAT32), _along_depth(kernel, depth)
    whole = _Softmax(kernel, first, depth)
    for split in code.loop(1, splits):
        part = _Softmax(kernel, first + split * stride, depth)
        factors = whole.merge(vectors.load(part.peak), vectors.load(part.weights))
        for column in code.loop(0, depth, columns.lanes):
            whole.merge_values(column, columns.load(part.sums + column), factors)
    total = vectors.fold(vectors.load(whole.weights), FORMULAS["add"])
    factor = columns.spread(total.equals(0).select(0, 1 / total))
    for column in code.loop(0, depth, columns.lanes):
        columns.store(output + column, columns.load(whole.sums + column) * factor)


@dataclass
class _Attention:
    lowering: Lowering
    kernel: Kernel
    queries: View
    pool: View
    table: View
    numbers: Sequence[View]
    partial: View
    failure: Failure

    def __post_init__(self) -> None:
        self.code, self.vectors = self.kernel.code, self.kernel.vectors_for(FLOAT32)
        self.group, self.depth = integers(self.queries.shape[2:])
        self.columns = _along_depth(self.kernel, self.depth)
        self.task_tokens = max(_TASK_ROWS // self.group, 1)
        rows = self.task_tokens * self.group
        self.scaled = self.lowering.scratch(self.kernel, FLOAT32, rows * self.depth)
        self.scores = self.lowering.scratch(self.kernel, FLOAT32, _TILE_ROWS * _STRETCH)
        self.starts, self.ends = (self.lowering.scratch(self.kernel, INT64, rows) for _ in range(2))

    def write(self, scale: float, work: symbols.Size) -> None:
        kernel, code, (heads, splits, *_) = self.kernel, self.code, self.partial.shape
        tokens, partial, table = self.queries.shape[0], kernel.tensor(self.partial), kernel.tensor(self.table)
        grid = (heads, symbols.ceiling_quotient(tokens, self.task_tokens), splits)
        for head, block, split in kernel.tasks(grid, work // 8):
            is_split, length = kernel.index(splits) > 1, table.shape[1] * PAGE
            lowest, highest = split * _STRETCH, choose(is_split, smaller((split + 1) * _STRETCH, length), length)
            first = block * self.task_tokens
            for sequence, token, count in self._runs(first, smaller(first + self.task_tokens, kernel.index(tokens))):
                self.pages = table.at(_checked(kernel, sequence, table.shape[0], self.failure))
                self.head, sums = head, partial.at(head, split, token * self.group)
                start, end = self._prepare(token, count, sums, (lowest, highest), scale)
                for stretch in code.loop(start - start % _STRETCH, end, _STRETCH):
                    for row, height in covering_tiles(code, count * self.group, _TILE_ROWS):
                        self._attend([row + offset for offset in range(height)], stretch, sums)

    def _runs(self, first: Index, last: Index) -> Iterator[tuple[Index, Index, Index]]:
        """(sequence, first token, count) of the neighbouring tokens that belong to one sequence."""
        code, sequences, cursor = self.code, self.kernel.tensor(self.numbers[0]), Counter(self.code, first)
        for finished in code.repeat():
            code.jump(finished, (token := cursor.get()) >= last)
            sequence = sequences.at(token).load_integer()
            for ended in code.repeat():
                cursor.set(cursor.get() + 1)
                code.jump(ended, cursor.get() >= last)
                code.jump(ended, negated(equal(sequences.at(cursor.get()).load_integer(), sequence)))
            yield sequence, token, cursor.get() - token

    def _softmax(self, sums: Pointer, row: Index) -> _Softmax:
        return _Softmax(self.kernel, sums + row * self.kernel.index(self.partial.shape[-1]), self.depth)

    def _prepare(
        self, first: Index, count: Index, sums: Pointer, bounds: tuple[Index, Index], scale: float
    ) -> tuple[Index, Index]:
        """Gives each query of a run its row of the scratch memory. Returns the positions that any of them sees."""
        code, columns, tensor = self.code, self.columns, self.kernel.tensor
        lowest, highest = Counter(code, bounds[1]), Counter(code, 0)
        for token, query in code.loops([count, self.group]):
            row, source = token * self.group + query, tensor(self.queries).at(first + token, self.head, query)
            given = (tensor(view).at(first + token).load_integer() for view in self.numbers[1:])
            start, end = (smaller(larger(position, bounds[0]), bounds[1]) for position in given)
            (self.starts + row).store(start)
            (self.ends + row).store(end)
            lowest.set(smaller(lowest.get(), start))
            highest.set(larger(highest.get(), end))
            for column in code.loop(0, self.depth, columns.lanes):
                columns.store(self.scaled + row * self.depth + column, columns.load(source + column) * scale)
            self._softmax(sums, row).clear()
        return lowest.get(), highest.get()

    def _attend(self, rows: Sequence[Index], stretch: Index, sums: Pointer) -> None:
        """One tile of queries and one stretch. Positions count from the stretch's first."""
        starts, ends = ([(array + row).load_integer() - stretch for row in rows] for array in (self.starts, self.ends))
        start, end = larger(functools.reduce(smaller, starts), 0), smaller(functools.reduce(larger, ends), _STRETCH)
        for _ in self.code.when(start < end):
            self._score(rows, stretch, start, end)
            softmaxes = [self._softmax(sums, row) for row in rows]
            statistics = self._weigh(list(zip(starts, ends, strict=True)), start, end)
            factors = [softmax.merge(*pair) for softmax, pair in zip(softmaxes, statistics, strict=True)]
            for column, tile in self._mix(len(rows), stretch, start, end):
                for softmax, pair, line in zip(softmaxes, factors, tile, strict=True):
                    for place, number in enumerate(line):
                        softmax.merge_values(column + place * self.columns.lanes, number, pair)

    def _width(self, height: int, total: int) -> int:
        """In vectors, of a tile that divides so many."""
        widths = range(1, _WIDEST_TILE + 1)
        return max(n for n in widths if total % n == 0 and (n == 1 or tallest(self.kernel.target, n) >= height))

    def _keys(self, position: Index, *, is_read: bool = True) -> Pointer:
        """Of the page that holds it. One that is only prefetched may be anywhere."""
        pool, last = self.kernel.tensor(self.pool), self.kernel.index(self.table.shape[1]) - 1
        page = (self.pages + smaller(position // PAGE, last)).load_integer()
        return pool.at(_checked(self.kernel, page, pool.shape[0], self.failure) if is_read else page, self.head)

    def _prefetcher(self, upcoming: Pointer, pitch: int, width: int) -> Callable[[Index], None]:
        """Pages lie anywhere, so each tile fetches the same part of the next that it reads of its own."""

        def each_step(step: Index) -> None:
            for line in range(0, width, ALIGNMENT // self.pool.dtype.itemsize):
                (upcoming + step * pitch + line).prefetch(2)

        return each_step

    def _score(self, rows: Sequence[Index], stretch: Index, start: Index, end: Index) -> None:
        vectors, half = self.vectors, PAGE * self.depth
        count = self._width(len(rows), PAGE // vectors.lanes)
        width, zeros = count * vectors.lanes, [[vectors.constant(0, FLOAT32)] * count] * len(rows)
        for first in self.code.loop(start - start % width, end, width):
            place, following = first % PAGE, first - first % PAGE + PAGE
            is_last = following >= end
            upcoming = self._keys(stretch + choose(is_last, start, following), is_read=False) + choose(is_last, half, 0)
            left, keys = self.scaled + rows[0] * self.depth, self._keys(stretch + first) + place
            operands = Operands(left, self.depth, [self.depth], [1], keys, PAGE, unpack=_widened)
            tile = multiply_tile(vectors, operands, zeros, self._prefetcher(upcoming + place, PAGE, width))
            for offset, line in enumerate(tile):
                for number, each in enumerate(line):
                    vectors.store(self.scores + first + (offset * _STRETCH + number * vectors.lanes), each)

    def _weigh(self, seen: Sequence[tuple[Index, Index]], start: Index, end: Index) -> list[tuple[Number, Number]]:
        """Turns the scores into their powers. Returns each row's largest score, and its sums of the powers."""
        vectors, first = self.vectors, start - start % self.vectors.lanes
        bounds = [[vectors.from_index(smaller(larger(at, 0), _STRETCH), INT32) for at in pair] for pair in seen]
        largest, totals = ([Variable(vectors.constant(x, FLOAT32)) for _ in seen] for x in (_LOWEST, 0))
        for position in self.code.loop(first, end, vectors.lanes):
            positions = vectors.lane_numbers() + vectors.from_index(position, INT32)
            for row, (lowest, highest) in enumerate(bounds):
                address = self.scores + position + row * _STRETCH
                score = ((lowest <= positions) & (positions < highest)).select(vectors.load(address), -np.inf)
                largest[row].set(largest[row].get().at_least(score))
                vectors.store(address, score)
        peaks = [vectors.fold(each.get(), Number.at_least) for each in largest]
        for position in self.code.loop(first, end, vectors.lanes):
            for row, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                address = self.scores + position + row * _STRETCH
                vectors.store(address, power := transcendental.decay(vectors.load(address) - peak))
                total.set(total.get() + power)
        return [(peak, total.get()) for peak, total in zip(peaks, totals, strict=True)]

    def _mix(self, height: int, stretch: Index, start: Index, end: Index) -> Iterator[tuple[Index, list[list[Number]]]]:
        """(first column, tile) of the weighted sums of the values."""
        columns, depth, half = self.columns, self.depth, PAGE * self.depth
        count = self._width(height, depth // columns.lanes)
        for column in self.code.loop(0, depth, count * columns.lanes):
            sums = [[Variable(columns.constant(0, FLOAT32)) for _ in range(count)] for _ in range(height)]
            for page in self.code.loop(start - start % PAGE, end, PAGE):
                first, last = larger(page, start), smaller(page + PAGE, end)
                upcoming = self._keys(stretch + page + PAGE, is_read=False) + choose(last < end, half, 0)
                values = self._keys(stretch + page) + half + (first - page) * depth + column
                operands = Operands(self.scores + first, _STRETCH, [last - first], [1], values, depth, unpack=_widened)
                prefetch = self._prefetcher(upcoming + column, depth, count * columns.lanes)
                tile = multiply_tile(columns, operands, [[each.get() for each in line] for line in sums], prefetch)
                for line, numbers in zip(sums, tile, strict=True):
                    for each, number in zip(line, numbers, strict=True):
                        each.set(number)
            yield column, [[each.get() for each in line] for line in sums]


def _widened(loaded: Number, place: int) -> Iterator[Number]:
    yield cast(loaded, FLOAT32)

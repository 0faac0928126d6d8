"""Attention in blocks, with a running softmax, so that the scores never leave the level-1 cache.

Everything is computed transposed, with one query in each lane. The keys and the values are then the tile's
left operand, which is read as it lies, and the softmax needs no work across lanes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.kernels.attention.decoding import MOST_QUERIES, AttentionViews, write_few_queries
from tensorkiln.backends.cpu.kernels.gemm.runs import Runs, multiply_in_runs
from tensorkiln.backends.cpu.kernels.gemm.tile import Operands, covering_tiles, multiply_tile, tallest
from tensorkiln.backends.cpu.kernels.movement import transpose_square
from tensorkiln.backends.cpu.llvm.code import Condition, Index, Pointer, choose, equal, smaller
from tensorkiln.backends.cpu.llvm.vectors import Variable
from tensorkiln.backends.cpu.lowering import Lowering, Site, lowers
from tensorkiln.codegen.plan.views import View
from tensorkiln.codegen.scalar import transcendental
from tensorkiln.codegen.scalar.formulas import adjusted_score, attention_average
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.codegen.scalar.summation import LONGEST_RUN
from tensorkiln.ir import symbols
from tensorkiln.ir.operator import integers
from tensorkiln.ir.types import FLOAT32, INT32
from tensorkiln.ops.matmul import Attention

_KEY_BLOCK, _TALLEST_TILE = 96, 8
_KEY_RUN = LONGEST_RUN * _KEY_BLOCK


@lowers(Attention)
def attention(lowering: Lowering, site: Site) -> None:
    *batch, length, _ = shape = site.output.shape
    queries, keys, values, *adjustments = map(lowering.view, site.inputs)
    queries, rank = lowering.rows(queries), len(shape)
    positions = keys.shape[-1]
    queries, keys, values = (view.broadcast((*batch, *view.shape[-2:])) for view in (queries, keys, values))
    # The heads' results are stored side by side, which is how the next layer usually wants them.
    order = [0, rank - 2, *range(1, rank - 2), rank - 1] if rank > 3 else None
    output = lowering.views[site.output] = lowering.temporary(FLOAT32, shape, order)
    if output.count == 0:
        return
    multiply_adds = site.multiply_adds
    views = AttentionViews(
        queries, keys, values, [x.broadcast((*batch, length, positions)) for x in adjustments], output
    )
    suits_few = views.lie_along_depth(lowering.target.lanes(FLOAT32))
    for is_few in lowering.cases(symbols.less_equal(length, MOST_QUERIES) if suits_few else 0):
        if is_few:
            write_few_queries(lowering, site.operator, views)
            continue
        terms = [view.transposed([*range(rank - 2), rank - 1, rank - 2]) for view in adjustments]
        terms = [(view if view.strides[-1] == 0 else lowering.rows(view)) for view in terms]
        terms = [view.broadcast((*batch, positions, length)) for view in terms]
        with lowering.kernel("attention", multiply_adds) as kernel:
            FlashAttention(lowering, kernel, site.operator, queries, keys, values, terms, output).write(multiply_adds)


@dataclass(frozen=True)
class _Running:
    """The running softmax of some vectors of queries. Weights are relative to the largest score so far."""

    sums: Pointer
    totals: list[Variable]
    largest: list[Variable]


@dataclass
class FlashAttention:
    """The keys are [..., depth, positions], and the terms [..., positions, queries]."""

    lowering: Lowering
    kernel: Kernel
    operator: Attention
    queries: View
    keys: View
    values: View
    terms: Sequence[View]
    output: View

    def __post_init__(self) -> None:
        self.code, self.vectors = self.kernel.code, self.kernel.vectors_for(FLOAT32)
        self.lanes, self.sees_all = self.vectors.lanes, not self.operator.causal
        self.depth, self.value_depth = integers([self.queries.shape[-1], self.values.shape[-1]])
        self.widest = 3 if self.kernel.target.registers > 16 else 2
        self.width = self.widest * self.lanes
        self.packed, self.scores, self.sums = (
            self.lowering.scratch(self.kernel, FLOAT32, (rows + self.lanes) * self.width)
            for rows in (self.depth, _KEY_BLOCK, self.value_depth)
        )

    def write(self, multiply_adds: symbols.Size) -> None:
        *batch, length, _ = self.output.shape
        grid = (*batch, symbols.ceiling_quotient(length, self.width))
        padded = symbols.product(batch) * self.keys.shape[-1] * (self.depth + self.value_depth)
        for *head, block in self.kernel.tasks(grid, multiply_adds // self.lanes // 2 + padded // 2):
            first = block * self.width
            self.attend_block(head, first, smaller(self.kernel.index(length) - first, self.width))

    def attend_block(self, head: Sequence[Index], first: Index, count: Index) -> None:
        """For at most `width` queries."""
        queries, output = self.kernel.tensor(self.queries), self.kernel.tensor(self.output)
        for start, column, rows, columns in self._squares(count, self.depth):
            source, place = queries.at(*head, first + start, column), self.packed + column * self.width + start
            self._clear_tail(place, rows, columns)
            transpose_square(self.vectors, source, queries.strides[-2], place, self.width, rows, columns)
        for is_wide in self.code.cases(count > self.width - self.lanes):
            for start in [0] if is_wide else self.code.loop(0, count, self.lanes):
                self._attend(head, first, start, count - start, self.widest if is_wide else 1)
        for start, column, rows, columns in self._squares(count, self.value_depth):
            source, place = self.sums + column * self.width + start, output.at(*head, first + start, column)
            transpose_square(self.vectors, source, self.width, place, output.strides[-2], columns, rows)

    def seen_keys(self, first: Index, count: int) -> tuple[Index, Index]:
        """The start and the end of those that any of so many queries sees."""
        positions = self.kernel.index(self.keys.shape[-1])
        return 0, smaller(positions, self._past + first + count) if self.operator.causal else positions

    def hidden(self, key: Index, query: Index, place: int) -> Number | None:
        """For the numbered vector of the queries from `query` on."""
        if not self.operator.causal:
            return None
        earlier = self.vectors.from_index(key - query - self._past, INT32)
        return self.vectors.lane_numbers() + place * self.lanes < earlier

    def _squares(self, count: Index, depth: int) -> Iterator[tuple[Index, Index, Index, Index]]:
        for start in self.code.loop(0, count, self.lanes):
            for column in self.code.loop(0, depth, self.lanes):
                yield start, column, count - start, self.lanes if depth % self.lanes == 0 else depth - column

    def _clear_tail(self, place: Pointer, rows: Index, columns: Index) -> None:
        """Lanes without a query compute on zeros, not on whatever the scratch memory held."""
        for _ in self.code.when(rows < self.lanes):
            for column in self.code.loop(0, smaller(columns, self.lanes)):
                self.vectors.store(place + column * self.width, self.vectors.constant(0, FLOAT32))

    def _tiles(self, rows: Index, vectors: int) -> Iterator[tuple[Index, int]]:
        return covering_tiles(self.code, rows, min(tallest(self.kernel.target, vectors), _TALLEST_TILE))

    def _places(self, base: Pointer, row: Index, vectors: int) -> list[Pointer]:
        return [base + row * self.width + place * self.lanes for place in range(vectors)]

    def _attend(self, head: Sequence[Index], first: Index, start: Index, count: Index, width: int) -> None:
        """For `width` vectors of queries from lane `start` of the block that begins at query `first`."""
        vectors, code, (lowest, end) = self.vectors, self.code, self.seen_keys(first + start, width * self.lanes)
        positions = end - lowest
        is_long = symbols.upper_bound(self.keys.shape[-1]) > _KEY_RUN and positions > _KEY_RUN
        running = self._cleared(self.sums + start, width)
        for _ in code.when(is_long):
            held = self.lowering.scratch(self.kernel, FLOAT32, (self.value_depth + 2) * self.width)
            self._hold(held, self._cleared(held, width))
        is_whole = self.keys.shape[-1] % _KEY_BLOCK == 0 and self.sees_all
        for block in code.loop(0, positions, _KEY_BLOCK):
            size = _KEY_BLOCK if is_whole else smaller(positions - block, _KEY_BLOCK)
            self._add_block(running, (*head, lowest + block, first + start), size, start, count)
            for _ in code.when(is_long):
                is_last = block + _KEY_BLOCK >= positions
                for _ in code.when(equal((block + _KEY_BLOCK) % _KEY_RUN, 0) | is_last):
                    self._end_run(running, held, is_last)
        for _ in code.when(positions > 0):
            factors = [1 / total.get() for total in running.totals]
            for row in code.loop(0, self.value_depth):
                for address, factor in zip(self._places(running.sums, row, width), factors, strict=True):
                    vectors.store(address, attention_average(self.operator, vectors.load(address), factor))

    def _cleared(self, sums: Pointer, width: int) -> _Running:
        zero = self.vectors.constant(0, FLOAT32)
        for row in self.code.loop(0, self.value_depth):
            for address in self._places(sums, row, width):
                self.vectors.store(address, zero)
        lowest = zero.like(np.finfo(FLOAT32).min)  # a finite start keeps a block that is wholly masked from giving NaN
        return _Running(sums, *([Variable(start) for _ in range(width)] for start in (zero, lowest)))

    def _hold(self, held: Pointer, running: _Running) -> None:
        """The totals and the largest scores are two more rows after the sums."""
        for row, variables in enumerate((running.totals, running.largest), start=self.value_depth):
            for address, variable in zip(self._places(held, row, len(variables)), variables, strict=True):
                self.vectors.store(address, variable.get())

    def _end_run(self, running: _Running, held: Pointer, is_last: Condition) -> None:
        """Moves what has been summed to the earlier runs' sums, so that no chain grows long; at the end, back."""
        vectors, width = self.vectors, len(running.totals)
        stays = vectors.from_index(choose(is_last, 1, 0)) > 0
        totals, peaks = (list(map(vectors.load, self._places(held, self.value_depth + row, width))) for row in (0, 1))
        shrink = [transcendental.decay(old - new.get()) for old, new in zip(peaks, running.largest, strict=True)]
        for row in self.code.loop(0, self.value_depth):
            places = (self._places(sums, row, width) for sums in (held, running.sums))
            for kept, own, factor in zip(*places, shrink, strict=True):
                vectors.store(kept, joined := vectors.load(kept).multiply_add(factor, vectors.load(own)))
                vectors.store(own, stays.select(joined, 0))
        for total, earlier, factor in zip(running.totals, totals, shrink, strict=True):
            total.set(earlier.multiply_add(factor, total.get()))
        self._hold(held, running)
        for total in running.totals:
            total.set(stays.select(total.get(), 0))

    def _add_block(self, running: _Running, corner: Sequence[Index], size: Index, start: Index, count: Index) -> None:
        """`corner` ends in the block's first key and the first query."""
        vectors, (*head, block, query), largest = self.vectors, corner, running.largest
        keys, values = self.kernel.tensor(self.keys), self.kernel.tensor(self.values)
        scores, zero, width = self.scores + start, vectors.constant(0, FLOAT32), len(largest)
        before = [each.get() for each in largest]
        for row, height in self._tiles(size, width):
            left = keys.at(*head, 0, block + row)
            operands = Operands(
                left, keys.strides[-1], [self.depth], [keys.strides[-2]], self.packed + start, self.width
            )
            tile = multiply_in_runs(vectors, operands, [[zero] * width] * height, Runs.of([self.depth], FLOAT32))
            for offset, products in enumerate(tile):
                for place, address in enumerate(self._places(scores, row + offset, width)):
                    score = self._score(products[place], (*head, block + row + offset, query), place, count)
                    largest[place].set(largest[place].get().at_least(score))
                    vectors.store(address, score)
        shrink = [transcendental.decay(old - new.get()) for old, new in zip(before, largest, strict=True)]
        chains = [Variable(zero) for _ in range(width)]
        for row in self.code.loop(0, size):
            for place, address in enumerate(self._places(scores, row, width)):
                power = transcendental.decay(vectors.load(address) - largest[place].get())
                chains[place].set(chains[place].get() + power)
                vectors.store(address, power)
        for total, factor, chain in zip(running.totals, shrink, chains, strict=True):
            total.set(total.get().multiply_add(factor, chain.get()))
        for row, height in self._tiles(self.value_depth, width):
            operands = Operands(
                values.at(*head, block, row), values.strides[-1], [size], [values.strides[-2]], scores, self.width
            )
            for offset, numbers in enumerate(multiply_tile(vectors, operands, [[zero] * width] * height)):
                places = self._places(running.sums, row + offset, width)
                for address, factor, number in zip(places, shrink, numbers, strict=True):
                    vectors.store(address, vectors.load(address).multiply_add(factor, number))

    def _score(self, product: Number, position: Sequence[Index], place: int, count: Index) -> Number:
        """`position` ends in the key and the first query."""
        vectors, numbers = self.vectors, []
        for term in map(self.kernel.tensor, self.terms):
            pointer = term.at(*position) + place * self.lanes * term.strides[-1]
            mask = None if term.strides[-1] == 0 else vectors.first(count - place * self.lanes)
            numbers.append(vectors.load(pointer, mask, term.strides[-1]))
        score = adjusted_score(self.operator, product, numbers)
        hidden = self.hidden(position[-2], position[-1], place)
        return score if hidden is None else hidden.select(-np.inf, score)

    @property
    def _past(self) -> Index:
        return self.kernel.index(self.keys.shape[-1] - self.output.shape[-2])

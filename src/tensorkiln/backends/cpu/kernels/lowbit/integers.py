"""Products of rows that are rounded to bytes with blocks of integer codes.

Few rows unpack the codes in registers, at the speed of memory. Many unpack a panel once. A row gets the same bits
either way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cpu.isa.dots import pair_dot, sum_pairs
from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.kernels.lowbit.records import Records, pack_records
from tensorkiln.backends.cpu.kernels.lowbit.rounding import Rounding, round_blocks
from tensorkiln.backends.cpu.kernels.lowbit.tasks import (
    PREFETCHED_BYTES,
    TILES_IN_A_TASK,
    Product,
    Task,
    product_of,
    rounds_input,
    stored_weights,
)
from tensorkiln.backends.cpu.llvm.code import Index, Pointer, equal, smaller
from tensorkiln.backends.cpu.llvm.vectors import Variable, Vectors
from tensorkiln.backends.cpu.lowering import Lowering, Site, lowers
from tensorkiln.codegen.plan import ALIGNMENT
from tensorkiln.codegen.plan.views import View
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.codegen.scalar.summation import Cell
from tensorkiln.ir.operator import integers
from tensorkiln.ir.types import FLOAT32, INT32
from tensorkiln.ops.packed import GroupedMatMul, PackedMatMul

_VECTORS, _FEW_ROWS = 2, 4


def _accepts(site: Site) -> bool:
    return bool(stored_weights(site)) and rounds_input(site)


@lowers(PackedMatMul, GroupedMatMul, when=_accepts, epilogue=True)
def integer_product(lowering: Lowering, site: Site) -> None:
    product, width = Product.of(lowering, site), _VECTORS * lowering.target.lanes(FLOAT32)
    records = pack_records(lowering, product_of(site), stored_weights(site), width)
    groups = records.groups if "group_offsets" in records.parts else 0
    has_total = "offsets" in records.parts and not groups
    rounding = Rounding(records.coding.block, records.run, records.dot, records.coding.zero, has_total, groups)
    rounded = lowering.once((product.left, rounding), lambda: round_blocks(lowering, product.left, rounding))
    with lowering.kernel("integer matmul", product.multiply_adds) as kernel:
        _IntegerProduct(lowering, kernel, product, records, rounding, rounded).write()


@dataclass(frozen=True)
class _Stored:
    """A variable that is changed too seldom to deserve a register."""

    vectors: Vectors
    address: Pointer

    def get(self) -> Number:
        return self.vectors.load(self.address)

    def set(self, number: Number) -> None:
        self.vectors.store(self.address, number)


@dataclass
class _IntegerProduct:
    lowering: Lowering
    kernel: Kernel
    product: Product
    records: Records
    rounding: Rounding
    rounded: View

    def __post_init__(self) -> None:
        records, self.code, self.vectors = self.records, self.kernel.code, self.kernel.vectors_for(FLOAT32)
        self.width, self.dot, self.has_room = records.width, records.dot, self.kernel.target.registers >= 32
        self.columns, [self.blocks] = range(0, self.width, self.vectors.lanes), integers(self.rounded.shape[1:2])
        self.units, self.unit_words = records.coding.block // records.unit, records.unit // self.dot.group
        self.height = 4 if self.kernel.target.multiplies_by_lane else 6 if self.has_room else 5
        self.totals, self.inner = (
            self.lowering.scratch(self.kernel, FLOAT32, self.height * self.width) for _ in range(2)
        )
        self.is_halved = self.dot.instruction == "pmaddubsw"

    def write(self) -> None:
        code, product = self.code, self.product
        cycles = product.multiply_adds // (self.vectors.lanes * self.dot.group)
        for task in product.tasks(self.kernel, self.records.view, self.width, self.height * TILES_IN_A_TASK, cycles):
            for is_one in code.cases(equal(task.count, 1)):
                for is_few in [True] if is_one else code.cases(task.count <= 2 * _FEW_ROWS):
                    self._cover(task, 1 if is_one else _FEW_ROWS if is_few else self.height, is_few=is_few)

    def _cover(self, task: Task, height: int, *, is_few: bool) -> None:
        unpacked = self._unpack(task.panel) if self.records.needs_unpacking and not is_few else None
        size, share = self.blocks * self.records.size, self.blocks * self.units * ALIGNMENT
        for offset in [0] if height == 1 else self.code.loop(0, task.count, height):
            # Each tile of many fetches a share of the next panel.
            upcoming = None if is_few else task.panel + size + smaller(offset // height * share, max(size - share, 0))
            self._tile(task.panel, unpacked, task.first + offset, height, upcoming)
            rows = 1 if height == 1 else smaller(task.count - offset, height)
            self.product.finish(self.kernel, (task.first + offset, task.column), self.totals, rows, self.width)

    def _stream(self, record: Pointer, unit: Index) -> None:
        share = -(-self.records.size // self.units)
        for line in range(0, share, ALIGNMENT):
            (record + unit * share + (PREFETCHED_BYTES + line)).prefetch(1)

    def _unpack(self, panel: Pointer) -> Pointer:
        """The words that the dot takes, as [blocks, units, words, width]."""
        records, pitch = self.records, self.unit_words * self.width
        unpacked = self.lowering.scratch(self.kernel, INT32, self.blocks * self.units * pitch)
        for block, unit in self.code.loops([self.blocks, self.units]):
            self._stream(record := panel + block * records.size, unit)
            place = unpacked + (block * self.units + unit) * pitch
            for column in self.columns:
                for step, word in enumerate(records.words(self.vectors, records.codes(record, unit) + column)):
                    self.vectors.store(place + (step * self.width + column), word)
        return unpacked

    def _cells(self, memory: Pointer, height: int, *, in_registers: bool) -> list[list[Cell]]:
        """Of zeros."""
        zero, cells = self.vectors.constant(0, memory.dtype), list[list[Cell]]()
        for row in range(height):
            places = (memory + (row * self.width + column) for column in self.columns)
            cells.append([Variable(zero) if in_registers else _Stored(self.vectors, place) for place in places])
            for cell in cells[-1]:
                cell.set(zero)
        return cells

    def _spread(self, address: Pointer) -> Number:
        return self.vectors.load(address, stride=0)

    def _tile(
        self, panel: Pointer, unpacked: Pointer | None, row: Index, height: int, upcoming: Pointer | None
    ) -> None:
        """Leaves its sums in `totals`."""
        records, rounding, vectors, fits = self.records, self.rounding, self.vectors, self.has_room or height == 1
        is_one_run = records.run == records.coding.block
        totals = self._cells(self.totals, height, in_registers=fits and is_one_run)
        for block in self.code.loop(0, self.blocks):
            record, first = panel + block * records.size, self.kernel.tensor(self.rounded).at(row, block)
            lefts = [first + offset * self.blocks * rounding.size for offset in range(height)]
            memory = self.inner.to(INT32 if self.is_halved else FLOAT32)
            inner = [] if is_one_run else self._cells(memory, height, in_registers=fits)
            for unit in self.code.loop(0, self.units):
                number = block * self.units + unit
                if upcoming:
                    (upcoming + number * ALIGNMENT).prefetch(2)
                else:
                    self._stream(record, unit)
                source = unpacked + number * (self.unit_words * self.width) if unpacked else records.codes(record, unit)
                for run, sums in self._run_sums(lefts, unit, source, is_unpacked=bool(unpacked)):
                    if not is_one_run:
                        self._add_run(inner, sums, record, run)
            if not is_one_run:
                sums = [[cell.get() for cell in line] for line in inner]
            scales = [records.floats(vectors, record, "scales", column) for column in self.columns]
            for left, line, numbers in zip(lefts, totals, sums, strict=True):
                step = self._spread(rounding.step(left))
                for total, each, scale in zip(line, numbers, scales, strict=True):
                    whole = sum_pairs(each, each.like(0x10001)) if is_one_run and self.is_halved else each
                    total.set(whole.to(FLOAT32).multiply_add(scale * step, total.get()))
            if "offsets" in records.parts:
                self._add_offsets(totals, lefts, record)
        for offset, line in enumerate(totals if fits and is_one_run else ()):
            for column, total in zip(self.columns, line, strict=True):
                vectors.store(self.totals + (offset * self.width + column), total.get())

    def _run_sums(
        self, lefts: Sequence[Pointer], unit: Index, source: Pointer, *, is_unpacked: bool
    ) -> Iterator[tuple[Index, list[list[Number]]]]:
        """(number in the block, sums of the codes times the levels) for each run of a unit."""
        records, rounding, vectors, dot = self.records, self.rounding, self.vectors, self.dot
        runs, steps = records.unit // records.run, range(self.unit_words)
        words = [
            (vectors.load(first + step * self.width) for first in [source + column] for step in steps)
            if is_unpacked
            else records.words(vectors, source + column)
            for column in self.columns
        ]
        held = vectors.lanes if vectors.target.multiplies_by_lane and dot.instruction else 1
        codes = [rounding.codes(left) + unit * self.unit_words for left in lefts]
        for run in range(runs):
            number = unit * runs + run
            starts = [
                self._spread(rounding.starts(left) + number) if rounding.zero else vectors.constant(0, INT32)
                for left in lefts
            ]
            sums, loaded = [[start] * len(self.columns) for start in starts], list(starts)
            for step in steps[run * len(steps) // runs : (run + 1) * len(steps) // runs]:
                rights = list(map(next, words))
                for row, line in enumerate(sums):
                    if step % held == 0:
                        loaded[row] = vectors.load(codes[row] + step, stride=int(held > 1))
                    for place, right in enumerate(rights):
                        if self.is_halved:
                            line[place] = dot.accumulate_halves(line[place], loaded[row], right)
                        else:
                            lane = step % held if held > 1 else None
                            line[place] = dot.accumulate(line[place], loaded[row], right, lane)
            yield number, sums

    def _add_run(self, inner: list[list[Cell]], sums: list[list[Number]], record: Pointer, run: Index) -> None:
        records, vectors = self.records, self.vectors
        scales = [vectors.constant(1, INT32)] * len(self.columns)
        if records.groups:
            group = run // (records.coding.block // records.groups // records.run)
            scales = [records.group_scales(vectors, record, group, column) for column in self.columns]
        scales = [(x & 0xFFFF) | (x << 16) if self.is_halved else x.to(FLOAT32) for x in scales]
        for line, numbers in zip(inner, sums, strict=True):
            for cell, number, scale in zip(line, numbers, scales, strict=True):
                if self.is_halved:
                    cell.set(cell.get() + sum_pairs(number, scale))
                else:
                    cell.set(number.to(FLOAT32).multiply_add(scale, cell.get()))

    def _add_offsets(self, totals: list[list[Cell]], lefts: Sequence[Pointer], record: Pointer) -> None:
        records, rounding, vectors = self.records, self.rounding, self.vectors
        dot, pairs = pair_dot(self.kernel.target), range(rounding.groups // 2)
        for place, column in enumerate(self.columns):
            offsets = records.floats(vectors, record, "offsets", column)
            groups = [records.group_offsets(vectors, record, pair, column) for pair in pairs]
            for left, line in zip(lefts, totals, strict=True):
                whole = vectors.constant(0, INT32)
                for pair, each in enumerate(groups):
                    whole = dot.accumulate(whole, each, self._spread(rounding.sums(left) + pair))
                if groups:
                    factor = whole.to(FLOAT32) * self._spread(rounding.step(left))
                else:
                    factor = self._spread(rounding.sums(left).to(FLOAT32))
                line[place].set(offsets.multiply_add(factor, line[place].get()))

"""Products in float32 with weights that stay narrow: one row at the speed of memory, many at that of arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.kernels.gemm.runs import Runs, multiply_in_runs
from tensorkiln.backends.cpu.kernels.gemm.tile import Operands, covering_tiles, tallest
from tensorkiln.backends.cpu.kernels.lowbit.tasks import (
    PREFETCHED_BYTES,
    TILES_IN_A_TASK,
    Product,
    product_of,
    rounds_input,
    stored_weights,
)
from tensorkiln.backends.cpu.kernels.lowbit.weights import PackedWeights, pack_weights
from tensorkiln.backends.cpu.llvm.code import Index, Pointer
from tensorkiln.backends.cpu.llvm.vectors import Variable
from tensorkiln.backends.cpu.lowering import Lowering, Site, lowers
from tensorkiln.codegen.plan import ALIGNMENT
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.codegen.scalar.summation import LONGEST_PRODUCT_RUN, LONGEST_RUN, Total
from tensorkiln.ir import symbols
from tensorkiln.ir.layout import estimate
from tensorkiln.ir.types import FLOAT32
from tensorkiln.ops.packed import GroupedMatMul, PackedMatMul

_MOST_DECODED_IN_REGISTERS = 4  # rows; more are worth a panel of floats in memory
_BLOCKS_AS_ONE = LONGEST_PRODUCT_RUN // LONGEST_RUN  # the chain of the blocks may be as long as that of a tile


def _accepts(site: Site) -> bool:
    return bool(stored_weights(site)) and not rounds_input(site)


@lowers(PackedMatMul, GroupedMatMul, when=_accepts, epilogue=True)
def float_product(lowering: Lowering, site: Site) -> None:
    target, product = lowering.target, Product.of(lowering, site)
    rows = product.left.shape[0]
    has_room = target.registers >= 32 or rows in (1, 2, 3)  # for a third chain of sums, which hides their latency
    weights = pack_weights(lowering, product_of(site), stored_weights(site), (2 + has_room) * target.lanes(FLOAT32))
    matrices = weights.view.shape[0]
    for is_few in lowering.cases(symbols.less_equal(rows, _MOST_DECODED_IN_REGISTERS * matrices)):
        with lowering.kernel("packed matvec" if is_few else "packed matmul", product.multiply_adds) as kernel:
            _FloatProduct(lowering, kernel, product, weights).write(decodes=not is_few)


@dataclass
class _FloatProduct:
    lowering: Lowering
    kernel: Kernel
    product: Product
    weights: PackedWeights

    def __post_init__(self) -> None:
        self.code, self.vectors = self.kernel.code, self.kernel.vectors_for(FLOAT32)
        self.width, self.left = self.weights.width, self.kernel.tensor(self.product.left)
        self.columns = range(0, self.width, self.vectors.lanes)
        self.depth = self.weights.blocks * self.weights.steps * self.weights.per_step
        self.zero = self.vectors.constant(0, FLOAT32)

    def write(self, *, decodes: bool) -> None:
        kernel, product = self.kernel, self.product
        height = tallest(kernel.target, len(self.columns)) if decodes else _MOST_DECODED_IN_REGISTERS
        stage, cycles = self.code.stack(FLOAT32, height * self.width), product.multiply_adds // self.vectors.lanes // 2
        for task in product.tasks(kernel, self.weights.view, self.width, height * TILES_IN_A_TASK, cycles):
            decoded = self._decode(task.panel) if decodes else None
            for offset, rows in covering_tiles(self.code, task.count, height):
                row = task.first + offset
                sums = self._decoded_tile(decoded, row, rows) if decoded else self._tile(task.panel, row, rows)
                for place, each in enumerate(each for line in sums for each in line):
                    self.vectors.store(stage + place * self.vectors.lanes, each)
                product.finish(kernel, (row, task.column), stage, rows, self.width)

    def _prefetcher(self, panel: Pointer, block: Index) -> Callable[[Index], None]:
        weights = self.weights
        advance = -(-estimate(weights.view.shape[-1]) // (weights.blocks * weights.steps))
        start = panel + (weights.words.offset + PREFETCHED_BYTES) + block * (weights.steps * advance)

        def each_step(step: Index) -> None:
            for line in range(0, advance, ALIGNMENT):
                (start + step * advance + line).prefetch(1)

        return each_step

    def _tile(self, panel: Pointer, row: Index, rows: int) -> list[list[Number]]:
        weights, vectors = self.weights, self.vectors
        totals = [
            [Total(Variable, self.zero, weights.blocks // _BLOCKS_AS_ONE) for _ in self.columns] for _ in range(rows)
        ]
        for block in self.code.loop(0, weights.blocks):
            sums = self._block_sums(panel, row, rows, block)
            if not weights.scales:
                return sums
            scales = weights.factors(vectors, panel, weights.scales, block)
            for line, numbers in zip(totals, sums, strict=True):
                for total, number, scale in zip(line, numbers, scales, strict=True):
                    total.add(number, scale)
        return [[total.get() for total in line] for line in totals]

    def _block_sums(self, panel: Pointer, row: Index, rows: int, block: Index) -> list[list[Number]]:
        """Of the left's elements times the codes less their zeros."""
        weights = self.weights
        zeros = weights.factors(self.vectors, panel, weights.zeros, block)

        def unpack(loaded: Number, place: int) -> Iterator[Number]:
            return weights.levels(self.vectors, loaded, zeros, place)

        operands = Operands(
            self.left.at(row, block * (weights.steps * weights.per_step)),
            self.left.strides[0],
            [weights.steps],
            [weights.per_step],
            weights.at(panel, weights.words, block * weights.steps),
            self.width,
            unpack=unpack,
            parts=weights.per_step,
        )
        zero_sums, runs = [[self.zero] * len(self.columns)] * rows, Runs.of([weights.steps], FLOAT32)
        return multiply_in_runs(self.vectors, operands, zero_sums, runs, self._prefetcher(panel, block))

    def _decode(self, panel: Pointer) -> Pointer:
        """The panel as floats, [depth, width]."""
        weights, vectors = self.weights, self.vectors
        decoded = self.lowering.scratch(self.kernel, FLOAT32, self.depth * self.width)
        for block in self.code.loop(0, weights.blocks):
            scales, zeros = (weights.factors(vectors, panel, plane, block) for plane in (weights.scales, weights.zeros))
            prefetch = self._prefetcher(panel, block)
            for step in self.code.loop(0, weights.steps):
                prefetch(step)
                position = block * weights.steps + step
                for place, column in enumerate(self.columns):
                    loaded = vectors.load(weights.at(panel, weights.words, position) + column)
                    for part, level in enumerate(weights.levels(vectors, loaded, zeros, place)):
                        address = decoded + (position * weights.per_step + part) * self.width + column
                        vectors.store(address, level * scales[place] if scales else level)
        return decoded

    def _decoded_tile(self, decoded: Pointer, row: Index, rows: int) -> list[list[Number]]:
        operands = Operands(self.left.at(row), self.left.strides[0], [self.depth], [1], decoded, self.width)
        zeros = [[self.zero] * len(self.columns)] * rows
        return multiply_in_runs(self.vectors, operands, zeros, Runs.of([self.depth], FLOAT32))

"""Rounds rows to bytes in blocks, as the left operand of a product with block-quantised weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.backends.cpu.isa.dots import Dot
from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.llvm.code import Pointer
from tensorkiln.backends.cpu.llvm.vectors import Variable, Vectors
from tensorkiln.backends.cpu.lowering import Lowering
from tensorkiln.codegen.plan.views import View
from tensorkiln.codegen.scalar.formulas import FORMULAS, compute
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.ir.operator import integers
from tensorkiln.ir.types import FLOAT32, INT8, INT16, INT32, UINT8
from tensorkiln.ops.elementwise import Quantize
from tensorkiln.ops.packed import LARGEST_ROUNDED, SMALLEST_BLOCK

SPARE_ROWS = 8
"""A tile may read so many past the last, and drops their sums."""
_WORD = 4


@dataclass(frozen=True)
class Rounding:
    """A rounded block has its step, its codes, and the sums that spare the product the weights' zeros and offsets."""

    block: int
    run: int
    dot: Dot
    zero: int
    """Unless it is 0, each run has the word from which its products are summed: its own sum times minus this."""
    has_total: bool
    """The block has its sum, as a float."""
    groups: int
    """The block has the sums of so many groups, as int16."""

    def step(self, block: Pointer) -> Pointer:
        return block.to(FLOAT32)

    def codes(self, block: Pointer) -> Pointer:
        """As words."""
        return block.to(INT32) + 1

    def starts(self, block: Pointer) -> Pointer:
        return self.codes(block) + self.block // self.dot.group

    def sums(self, block: Pointer) -> Pointer:
        return self.starts(block) + (self.block // self.run if self.zero else 0)

    @property
    def size(self) -> int:
        starts = self.block // self.run if self.zero else 0
        return _WORD * (1 + self.block // self.dot.group + starts + self.has_total + self.groups // 2)


def round_blocks(lowering: Lowering, x: View, rounding: Rounding) -> View:
    """Returns [rows and spare ones, blocks, bytes]."""
    rows, [depth] = x.shape[0], integers(x.shape[1:])
    rounded = lowering.temporary(UINT8, (rows + SPARE_ROWS, depth // rounding.block, rounding.size))
    with lowering.kernel("round blocks") as kernel:
        for (row,) in kernel.tasks((rows,), rows * depth):
            for block in kernel.code.loop(0, depth // rounding.block):
                source = kernel.tensor(x).at(row, block * rounding.block)
                _round_block(kernel, source, kernel.tensor(rounded).at(row, block), rounding)
    return rounded


def _round_block(kernel: Kernel, source: Pointer, block: Pointer, rounding: Rounding) -> None:
    code, vectors, scalars, dot = kernel.code, kernel.vectors(SMALLEST_BLOCK), kernel.vectors(1), rounding.dot
    group = max(rounding.block // (rounding.groups or rounding.block), rounding.run)
    offsets = range(0, group, vectors.lanes)
    largest, total = Variable(vectors.constant(0, FLOAT32)), Variable(vectors.constant(0, INT32))
    for first in code.loop(0, rounding.block, group):
        magnitudes = (abs(vectors.load(source + first + offset)) for offset in offsets)
        largest.set(functools.reduce(FORMULAS["maximum"], magnitudes, largest.get()))
    step = vectors.fold(largest.get(), FORMULAS["maximum"]) / LARGEST_ROUNDED
    scalars.store(rounding.step(block), scalars.spread(step))
    order = [lane ^ 3 if dot.group == 2 and lane % 4 in (1, 2) else lane for lane in range(vectors.lanes)]
    for first in code.loop(0, rounding.block, group):
        numbers = [vectors.load(source + first + offset) for offset in offsets]
        codes = [compute(Quantize(), [number, step, vectors.constant(0, INT8)]) for number in numbers]
        for offset, each in zip(offsets, codes, strict=True):
            address = rounding.codes(block).to(dot.left) + first + offset
            vectors.store(address, vectors.shuffle(each, each, order).to(dot.left))
        wide, count = [each.to(INT32) for each in codes], rounding.run // vectors.lanes
        for number in range(group // rounding.run if rounding.zero else 0):
            start = _start(vectors, wide[number * count : (number + 1) * count], rounding)
            scalars.store(rounding.starts(block) + first // rounding.run + number, start)
        summed = functools.reduce(FORMULAS["add"], wide)
        total.set(total.get() + summed)
        if rounding.groups:
            whole = scalars.spread(vectors.fold(summed, FORMULAS["add"])).to(INT16)
            scalars.store(rounding.sums(block).to(INT16) + first // group, whole)
    if rounding.has_total:
        whole = scalars.spread(vectors.fold(total.get(), FORMULAS["add"])).to(FLOAT32)
        scalars.store(rounding.sums(block).to(FLOAT32), whole * scalars.spread(step))


def _start(vectors: Vectors, codes: Sequence[Number], rounding: Rounding) -> Number:
    """`pmaddubsw` has two sums in a word, of each step's first pair and of its second. They may wrap on the way."""
    sums, scalars = functools.reduce(FORMULAS["add"], codes), vectors.with_lanes(1)
    if rounding.dot.instruction != "pmaddubsw":
        return scalars.spread(vectors.fold(sums, FORMULAS["add"])) * -rounding.zero
    for distance in (8, 4, 1):
        sums = sums + vectors.shuffle(sums, sums, [lane ^ distance for lane in range(vectors.lanes)])
    return scalars.bitcast((vectors.with_lanes(2).shuffle(sums, sums, (0, 2)) * -rounding.zero).to(INT16), INT32)

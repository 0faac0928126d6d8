"""Lays out blocks of integer codes for products with rows that are rounded to bytes, and reads them in a kernel.

A panel has a record for each block along the depth, so one row's product reads memory in order. A record has, for all
the panel's columns, the scales, the offsets, those of the groups, and then the codes in units of up to 32. A unit is
one or two planes of words: the low bits of its codes, and the high ones. Each byte of a word holds the same lane of
several steps, where a step is the four neighbours that one dot instruction takes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.isa.dots import Dot, block_dot
from tensorkiln.backends.cpu.kernels.lowbit.weights import common_zero, narrowest
from tensorkiln.backends.cpu.llvm.code import Index, Pointer
from tensorkiln.backends.cpu.llvm.vectors import Vectors
from tensorkiln.backends.cpu.lowering import Lowering
from tensorkiln.codegen.plan.views import View
from tensorkiln.codegen.scalar.conversions import cast
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from tensorkiln.ops.ggml import LAYOUTS, Blocks, Field, bits
from tensorkiln.ops.packed import LARGEST_ROUNDED, BlockMatMul, GgmlMatMul, PackedMatMul

STEP = 4
_LONGEST_UNIT = 32
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_BYTES = 0x01010101
_CHUNK_ELEMENTS = 1 << 19  # they stay in the level-2 cache


@dataclass(frozen=True)
class Coding:
    """A level is `code - zero`, or `levels[code] - zero`."""

    bits: int
    block: int
    zero: int
    levels: tuple[int, ...] | None = None
    scales_offsets: bool = False
    """An offset counts in its block's scale."""


@dataclass(frozen=True)
class Records:
    view: View
    """[matrices, panels, bytes]."""
    width: int
    coding: Coding
    dot: Dot
    groups: int
    """In a block; 0 if it has no scales of groups."""
    parts: dict[str, tuple[int, DType]]
    """Where each begins in a record, by its name in `Blocks`."""
    size: int

    @property
    def unit(self) -> int:
        return math.gcd(self.coding.block, _LONGEST_UNIT)

    @property
    def unit_bytes(self) -> int:
        return self.unit * self.coding.bits // 8 * self.width

    @property
    def run(self) -> int:
        """How many products are summed as integers. `pmaddubsw` sums half of them in each 16 bits."""
        run, reach = math.gcd(self.unit, self.coding.block // (self.groups or 1)), _reach(self.coding)
        overflows = self.dot.instruction == "pmaddubsw" and run // 2 * reach * LARGEST_ROUNDED >= 2**15
        return run // 2 if overflows else run

    @property
    def needs_unpacking(self) -> bool:
        return self.coding.bits < 8 or self.dot.group < STEP

    def _part(self, record: Pointer, name: str) -> Pointer:
        offset, dtype = self.parts[name]
        return (record + offset).to(dtype)

    def floats(self, vectors: Vectors, record: Pointer, name: str, column: int) -> Number:
        """The scales or the offsets."""
        number = cast(vectors.load(self._part(record, name) + column), FLOAT32)
        is_relative = name == "offsets" and self.coding.scales_offsets
        return number * self.floats(vectors, record, "scales", column) if is_relative else number

    def group_scales(self, vectors: Vectors, record: Pointer, group: Index, column: int) -> Number:
        return vectors.load(self._part(record, "group_scales") + group * self.width + column).to(INT32)

    def group_offsets(self, vectors: Vectors, record: Pointer, pair: Index, column: int) -> Number:
        """Of two groups, as the halves of a word."""
        address = self._part(record, "group_offsets") + pair * (2 * self.width) + 2 * column
        return vectors.bitcast(vectors.with_lanes(2 * vectors.lanes).load(address).to(INT16), INT32)

    def codes(self, record: Pointer, unit: Index) -> Pointer:
        return (self._part(record, "codes") + unit * self.unit_bytes).to(INT32)

    def words(self, vectors: Vectors, codes: Pointer) -> Iterator[Number]:
        """What the dot takes, in order, of a unit's codes for one vector of columns."""
        planes, steps = _PLANES[self.coding.bits], self.unit // STEP
        for step in range(steps):
            word, first, lowest = None, 0, 0
            for width in planes:
                field = vectors.load(codes + (first + step * width // 8) * self.width)
                if shift := step * width % 8 - lowest:
                    field = field >> shift if shift > 0 else field << -shift
                field = field if width == 8 else field & ((2**width - 1) << lowest) * _BYTES
                word, first, lowest = word | field if word else field, first + steps * width // 8, lowest + width
            assert word
            if self.coding.levels:
                word = vectors.look_up_nibbles(self.coding.levels, word)
            yield from [word] if self.dot.group == STEP else [word & 0x00FF00FF, (word >> 8) & 0x00FF00FF]


def _reach(coding: Coding) -> int:
    return max(abs(code - coding.zero) for code in coding.levels or (0, 2**coding.bits - 1))


Reader = Callable[[int, Array], Blocks]
"""Gives the blocks of some rows of a matrix. The rows are [panels, width], and the blocks [panels, blocks, width]."""


def _by_panel(rows: Array) -> Array:
    """From [panels, width, blocks, ...]."""
    return rows.swapaxes(1, 2).reshape(-1, *rows.shape[3:])


def _ggml_source(product: GgmlMatMul, payload: Array) -> tuple[Coding, int, Reader]:
    layout = LAYOUTS[product.format]
    zero = -min(layout.levels) if layout.levels else layout.codes.zero
    levels = layout.levels and tuple(level + zero for level in layout.levels)
    coding = Coding(layout.codes.width, layout.elements, zero, levels)

    def read(matrix: int, rows: Array) -> Blocks:
        return layout.read(_by_panel(payload[matrix, rows].reshape(*rows.shape, -1, layout.size)))

    return coding, payload.shape[-1] // layout.size, read


def _block_source(product: BlockMatMul, codes: Array, scales: Array, zeros: Array) -> tuple[Coding, int, Reader]:
    block, middle, zero = codes.shape[-1] * 8 // product.bits, 2 ** (product.bits - 1), common_zero(zeros)
    is_common = zero is not None and 0 <= zero < 2 * middle
    coding = Coding(product.bits, block, zero or 0 if is_common else middle, scales_offsets=True)
    factors = [narrowest(scales), *([] if is_common else [narrowest(middle - np.broadcast_to(zeros, scales.shape))])]
    field = Field((bits(0, block, product.bits),))

    def read(matrix: int, rows: Array) -> Blocks:
        levels = field.read(np.ascontiguousarray(_by_panel(codes[matrix, rows]).T))
        return Blocks(levels, *(_by_panel(each[matrix, rows]) for each in factors))

    return coding, codes.shape[2], read


def pack_records(lowering: Lowering, product: PackedMatMul, stored: Sequence[Array], width: int) -> Records:
    if isinstance(product, GgmlMatMul):
        coding, blocks, read = _ggml_source(product, *stored)
    else:
        assert isinstance(product, BlockMatMul)
        coding, blocks, read = _block_source(product, *stored)
    bits_of_levels = max(coding.levels).bit_length() if coding.levels else coding.bits
    dot, flip = block_dot(lowering.target, bits_of_levels), 0
    if dot.right == INT8 and bits_of_levels == 8:
        levels, flip = coding.levels and tuple(level - 128 for level in coding.levels), 128 * (coding.bits == 8)
        coding = Coding(coding.bits, coding.block, coding.zero - 128, levels, coding.scales_offsets)
    (matrices, columns), parts, size = stored[0].shape[:2], {}, 0
    sample = _arrange(read(0, np.zeros((1, width), int)), coding, width, flip)
    for name, array in sample.items():
        parts[name], size = (size, array.dtype), size + array[0].nbytes
    view, panels = lowering.constants.blank((matrices, -(-columns // width), blocks * size), UINT8)
    rows = np.arange(panels.shape[1] * width).clip(max=columns - 1).reshape(-1, width)
    count = max(_CHUNK_ELEMENTS // (width * blocks * coding.block), 1)
    for matrix in range(matrices):
        for first in range(0, len(rows), count):
            records = panels[matrix, first : first + count].reshape(-1, size)
            for name, array in _arrange(read(matrix, rows[first : first + count]), coding, width, flip).items():
                content = np.ascontiguousarray(array).reshape(len(records), -1).view(UINT8)
                records[:, parts[name][0] : parts[name][0] + content.shape[1]] = content
    groups = sample["group_scales"].shape[1] if "group_scales" in sample else 0
    return Records(view, width, coding, dot, groups, parts, size)


def _arrange(blocks: Blocks, coding: Coding, width: int, flip: int) -> dict[str, Array]:
    """The parts of the records, each with a first axis that counts them."""
    parts: dict[str, Array] = {"scales": blocks.scales.reshape(-1, width)}
    if blocks.offsets is not None:
        parts["offsets"] = blocks.offsets.reshape(-1, width)
    records = len(parts["scales"])
    if blocks.group_scales is not None:
        parts["group_scales"] = blocks.group_scales.reshape(-1, records, width).swapaxes(0, 1)
    if blocks.group_offsets is not None:
        parts["group_offsets"] = blocks.group_offsets.reshape(-1, 2, records, width).transpose(2, 0, 3, 1)
    steps = math.gcd(coding.block, _LONGEST_UNIT) // STEP
    codes, planes = (blocks.codes ^ flip).reshape(-1, steps, STEP, records * width), []
    for bits_of_plane in _PLANES[coding.bits]:
        shared = 8 // bits_of_plane
        fields = [(codes[:, at::shared] & 2**bits_of_plane - 1) * 2 ** (at * bits_of_plane) for at in range(shared)]
        planes.append(sum(fields[1:], fields[0]))
        codes = codes >> bits_of_plane
    lanes = np.concatenate(planes, 1).reshape(-1, STEP, records, width)
    words = np.stack([lanes[:, lane] for lane in range(STEP)], -1)
    return parts | {"codes": words.transpose(1, 0, 2, 3)}

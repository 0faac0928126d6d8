"""Instructions that multiply the narrow elements within each word and add them to a 32-bit lane."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.isa.target import Target
from tensorkiln.backends.cpu.llvm.vectors import Vectors
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.ir.narrow_types import BFLOAT16
from tensorkiln.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, Array, DType

FEWEST_LANES = 4
_PAIR_PRODUCTS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_BYTE_PRODUCTS = {4: "x86.ssse3.pmadd.ub.sw.128", 8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class Dot:
    """All are exact for integers: `pmaddubsw` saturates at 16 bits, so it gets only pairs that cannot reach that."""

    left: DType
    right: DType
    instruction: str | None
    """None where the products and the addition are two instructions."""

    @property
    def pairs_rows(self) -> bool:
        """Whether it multiplies the words of two rows by those of two columns, and so gives four sums, row by row."""
        return self.instruction in ("smmla", "bfmmla")

    @property
    def word(self) -> DType:
        return INT64 if self.pairs_rows else INT32

    @property
    def group(self) -> int:
        return self.word.itemsize // self.left.itemsize

    @property
    def spare_registers(self) -> int:
        """Beside the sums and a row of the right operand."""
        return {None: 2, "pmaddubsw": 3, "smlal": 3}.get(self.instruction, 1)

    @property
    def cycles(self) -> float:
        """For one vector, where a multiply-add of floats takes a half."""
        return {None: 0.7, "pmaddubsw": 1.05, "smlal": 1.0}.get(self.instruction, 0.5)

    def accumulate(self, total: Number, left: Number, right: Number, lane: int | None = None) -> Number:
        """The operands are words of `group` elements. On Arm, one `lane` of the left may meet all of the right."""
        vectors = total.machine
        assert isinstance(vectors, Vectors)
        if self.left == BFLOAT16:
            type = f"<{2 * vectors.lanes} x bfloat>"
            texts = [f"{type} " + vectors.code.value(f"bitcast {vectors.typed(x)} to {type}") for x in (left, right)]
            if self.pairs_rows:
                return vectors.intrinsic("aarch64.neon.bfmmla", FLOAT32, total, *texts)
            return vectors.intrinsic(f"x86.avx512bf16.{self.instruction}.{32 * vectors.lanes}", FLOAT32, total, *texts)
        if self.instruction == "smmla":
            matrices = (vectors.with_lanes(16).bitcast(x, INT8) for x in (left, right))
            return vectors.intrinsic("aarch64.neon.smmla.v4i32.v16i8", INT32, total, *matrices)
        if self.instruction == "sdot":
            left = left if lane is None else vectors.shuffle(left, left, [lane] * vectors.lanes)
            quads = (vectors.with_lanes(16).bitcast(x, INT8) for x in (right, left))
            return vectors.intrinsic("aarch64.neon.sdot.v4i32.v16i8", INT32, total, *quads)
        if self.instruction == "smlal":
            elements, columns = (vectors.with_lanes(8).bitcast(x, INT16) for x in (left, right))
            for step in range(2):
                element = vectors.shuffle(elements, elements, [2 * (lane or 0) + step] * vectors.lanes)
                factors = (vectors.part(columns, step), element)
                total = total + vectors.intrinsic("aarch64.neon.smull.v4i32", INT32, *factors)
            return total
        if self.instruction == "pmaddubsw":
            return total + sum_pairs(vectors.bitcast(self._byte_products(left, right), INT32), total.like(0x10001))
        if self.instruction:
            name = f"x86.avx512.{self.instruction}.{32 * vectors.lanes}"
            return vectors.intrinsic(name, INT32, total, *self._unsigned_first(left, right))
        return total + sum_pairs(left, right)

    def accumulate_halves(self, total: Number, left: Number, right: Number) -> Number:
        """For `pmaddubsw`: each half of a word sums its own two products, and wraps."""
        products = self._byte_products(left, right)
        return total.machine.bitcast(products.machine.bitcast(total, INT16) + products, INT32)

    def _unsigned_first(self, left: Number, right: Number) -> tuple[Number, Number]:
        return (right, left) if self.right == UINT8 else (left, right)

    def _byte_products(self, left: Number, right: Number) -> Number:
        vectors = left.machine
        assert isinstance(vectors, Vectors)
        operands = (vectors.with_lanes(4 * vectors.lanes).bitcast(x, INT8) for x in self._unsigned_first(left, right))
        return vectors.with_lanes(2 * vectors.lanes).intrinsic(_BYTE_PRODUCTS[vectors.lanes], INT16, *operands)

    def words(self, matrices: Array, run: int) -> Array:
        """[..., depth, columns] with `group` steps of the depth to a word, each `run` padded with zeros."""
        *batch, depth, columns = matrices.shape
        runs = matrices.astype(self.right, copy=False).reshape(*batch, depth // run, run, columns)
        if run % self.group:
            runs = np.pad(runs, [(0, 0)] * (runs.ndim - 2) + [(0, -run % self.group), (0, 0)])
        groups = runs.reshape(*batch, runs.shape[-3] * runs.shape[-2] // self.group, self.group, columns)
        if self.instruction == "smlal":  # a vector holds one step of its four columns, and then the next step
            groups = np.pad(groups, [(0, 0)] * (groups.ndim - 1) + [(0, -columns % FEWEST_LANES)])
            by_vector = groups.reshape(*groups.shape[:-1], -1, FEWEST_LANES).swapaxes(-2, -3)
            return np.ascontiguousarray(by_vector).view(INT32).reshape(*groups.shape[:-2], -1)
        return np.ascontiguousarray(groups.swapaxes(-1, -2)).view(self.word)[..., 0]


def sum_pairs(left: Number, right: Number) -> Number:
    """Of the products of the words' signed halves."""
    vectors = left.machine
    assert isinstance(vectors, Vectors)
    halves = vectors.with_lanes(2 * vectors.lanes)
    pairs = [halves.bitcast(x, INT16) for x in (left, right)]
    if vectors.target.architecture == "x86_64":
        return vectors.intrinsic(_PAIR_PRODUCTS[vectors.lanes], INT32, *pairs)
    products = pairs[0].to(INT32) * pairs[1].to(INT32)
    even, odd = (vectors.shuffle(products, products, range(first, halves.lanes, 2)) for first in (0, 1))
    return even + odd


BYTE_PAIRS = Dot(UINT8, INT8, "pmaddubsw")


def bfloat16_dot(target: Target) -> Dot:
    return Dot(BFLOAT16, BFLOAT16, "bfmmla" if target.architecture == "aarch64" else "dpbf16ps")


def integer_dot(target: Target, left: DType, right: DType) -> Dot | None:
    """For operands that fit 16 bits. Arm has no instruction that sums pairs, so there the left must be bytes."""
    if target.has_signed_dot and left == right == INT8:
        return Dot(INT8, INT8, "smmla" if "i8mm" in target.features else "sdot")
    if target.architecture == "aarch64":
        return Dot(INT16, INT16, "smlal") if left.itemsize == 1 else None
    return Dot(UINT8, INT8, "vpdpbusd") if target.has_vnni and (left, right) == (UINT8, INT8) else pair_dot(target)


def pair_dot(target: Target) -> Dot:
    return Dot(INT16, INT16, "vpdpwssd" if target.has_vnni else None)


def block_dot(target: Target, bits: int) -> Dot:
    """For signed bytes times unsigned codes of so many bits. `sdot` needs the codes to fit signed bytes."""
    if target.has_signed_dot:
        return Dot(INT8, INT8, "sdot")
    if target.has_vnni:
        return Dot(INT8, UINT8, "vpdpbusd")
    return Dot(INT8, UINT8, "pmaddubsw") if bits < 8 and "avx2" in target.features else pair_dot(target)

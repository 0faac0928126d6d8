"""Vectors in LLVM IR: the CPU's `Machine`, with loads, stores and shuffles."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from tensorkiln.backends.cpu.isa.target import Target
from tensorkiln.backends.cpu.llvm.code import Code, Flag, Index, Integer, Pointer, storage_type
from tensorkiln.codegen.scalar.conversions import is_native
from tensorkiln.codegen.scalar.numbers import Machine, Number, Primitive
from tensorkiln.ir.types import BOOL, FLOAT32, FLOAT64, INT16, INT32, INT64, UINT8, Array, DType

Mask = Number | None
"""Which lanes take part; None for all."""

_INSTRUCTIONS: dict[Primitive, tuple[str, str, str]] = {  # for floats, signed and unsigned integers
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "remainder": ("", "srem", "urem"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
}
_WIDEST_SHUFFLED_STRIDE = 4
_SHORTEST_WAITING_FORMULA = 16  # instructions
_SIDE_BY_SIDE = 4


@functools.cache
def _is_real(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT64)


@functools.cache
def _vector_type(lanes: int, dtype: DType) -> str:
    return f"<{lanes} x {'i1' if dtype == BOOL else storage_type(dtype)}>"


@functools.cache
def _lane_list(lanes: tuple[int, ...]) -> str:
    return f"<{', '.join(f'i32 {lane}' for lane in lanes)}>" if any(lanes) else "zeroinitializer"


def side_by_side(cost: int) -> int:
    """How many vectors should go through a formula at once. One alone would wait on each instruction's latency."""
    return _SIDE_BY_SIDE if cost >= _SHORTEST_WAITING_FORMULA else 1


class Variable:
    """A vector that can change, as one that a loop accumulates into. It lives in a register."""

    def __init__(self, initial: Number) -> None:
        assert isinstance(initial.machine, Vectors)
        self._vectors, self._dtype = initial.machine, initial.dtype
        self._place = self._vectors.code.allocate(self._vectors.type(initial.dtype))
        self.set(initial)

    def get(self) -> Number:
        return self._vectors.emit(f"load {self._vectors.type(self._dtype)}, ptr {self._place}, align 8", self._dtype)

    def set(self, number: Number) -> None:
        self._vectors.code.emit(f"store {self._vectors.typed(number)}, ptr {self._place}, align 8")


class Vectors(Machine):
    """Numbers of `lanes` elements each. One lane serves for scalars."""

    def __init__(self, code: Code, target: Target, lanes: int) -> None:
        self.code, self.target, self.lanes = code, target, lanes

    def with_lanes(self, lanes: int) -> Vectors:
        return Vectors(self.code, self.target, lanes)

    def type(self, dtype: DType) -> str:
        return _vector_type(self.lanes, dtype)

    def typed(self, number: Number) -> str:
        assert isinstance(number.machine, Vectors)
        return f"{number.machine.type(number.dtype)} {number.text}"

    def emit(self, instruction: str, dtype: DType) -> Number:
        return Number(self, self.code.value(instruction), dtype)

    def _suffix(self, dtype: DType) -> str:
        return f"v{self.lanes}{'f' if _is_real(dtype) else 'i'}{8 * dtype.itemsize}"

    def intrinsic(self, name: str, dtype: DType, *arguments: Number | str) -> Number:
        texts = [item if isinstance(item, str) else self.typed(item) for item in arguments]
        return Number(self, self.code.call(self.type(dtype), f"llvm.{name}", *texts), dtype)

    def _overloaded(self, name: str, *operands: Number) -> Number:
        return self.intrinsic(f"{name}.{self._suffix(operands[0].dtype)}", operands[0].dtype, *operands)

    # Arithmetic

    @staticmethod
    def _element(value: Any, dtype: DType) -> str:
        if dtype == BOOL:
            return f"i1 {'true' if value else 'false'}"
        if _is_real(dtype):
            with np.errstate(over="ignore"):
                return f"{storage_type(dtype)} 0x{struct.pack('>d', float(dtype.type(value))).hex()}"
        whole = int(value) if is_native(dtype) else int.from_bytes(np.array(value, dtype).tobytes(), "little")
        half = 1 << 8 * dtype.itemsize - 1
        return f"{storage_type(dtype)} {(whole + half) % (2 * half) - half}"

    def constant(self, value: Any, dtype: DType) -> Number:
        return Number(self, f"splat ({self._element(value, dtype)})", dtype, value)

    def constants(self, values: Sequence[Any], dtype: DType) -> Number:
        """One for each lane."""
        return Number(self, f"<{', '.join(self._element(value, dtype) for value in values)}>", dtype)

    def primitive(self, name: Primitive, *operands: Number) -> Number:
        x, dtype = operands[0], operands[0].dtype
        if name == "negate":
            return self.emit(f"fneg {self.typed(x)}", dtype) if _is_real(dtype) else 0 - x
        if name == "multiply_add":
            return self._overloaded("fmuladd", *operands) if _is_real(dtype) else x * operands[1] + operands[2]
        if name in ("absolute", "sqrt"):
            return self._overloaded("fabs" if name == "absolute" else "sqrt", x)
        instruction = _INSTRUCTIONS[name][0 if _is_real(dtype) else 1 if dtype.kind == "i" else 2]
        result = self.emit(
            f"{instruction} {self.typed(x)}, {operands[1].text}", BOOL if "cmp" in instruction else dtype
        )
        # LLVM 22 takes 0 / 0 for 0, and so drops a later zeroing of the lanes that a masked load left empty.
        return self._overloaded("arithmetic.fence", result) if instruction == "fdiv" else result

    def select(self, condition: Number, if_true: Number, if_false: Number) -> Number:
        return self.emit(f"select {', '.join(map(self.typed, (condition, if_true, if_false)))}", if_true.dtype)

    def convert(self, x: Number, dtype: DType) -> Number:
        wider = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
        if _is_real(x.dtype):
            instruction = (
                ("fpext" if wider else "fptrunc") if _is_real(dtype) else f"fpto{'s' if dtype.kind == 'i' else 'u'}i"
            )
        elif _is_real(dtype):
            instruction = "sitofp" if x.dtype.kind == "i" else "uitofp"
        elif wider:
            instruction = "sext" if x.dtype.kind == "i" else "zext"
        else:
            instruction = "trunc" if dtype.itemsize < x.dtype.itemsize else "bitcast"
        return self.emit(f"{instruction} {self.typed(x)} to {self.type(dtype)}", dtype)

    def bitcast(self, x: Number, dtype: DType) -> Number:
        """`x` may have other lanes than this machine, if it has as many bytes in all."""
        return self.emit(f"bitcast {self.typed(x)} to {self.type(dtype)}", dtype)

    def library(self, name: str, *operands: Number) -> Number:
        """Lane by lane, in float64."""
        places = [self.code.stack(FLOAT64, self.lanes) for _ in operands]
        for place, operand in zip(places, operands, strict=True):
            self.store(place, operand.to(FLOAT64))
        for lane in self.code.loop(0, self.lanes):
            arguments = [f"double {self.code.value(f'load double, ptr {(place + lane).text}')}" for place in places]
            result = self.code.call("double", name, *arguments)
            self.code.emit(f"store double {result}, ptr {(places[0] + lane).text}")
        return self.load(places[0]).to(operands[0].dtype)

    def look_up(self, table: Array, index: Number) -> Number:
        if "avx512vbmi" in self.target.features and table.nbytes == len(table) == 256:
            wide = self.with_lanes(64)
            indices = wide.shuffle(index, index, [lane % self.lanes for lane in range(64)])
            a, b, c, d = (wide.constants(part, table.dtype) for part in table.reshape(4, 64).tolist())
            low, high = (
                wide.intrinsic("x86.avx512.vpermi2var.qi.512", table.dtype, x, indices, y) for x, y in ((a, b), (c, d))
            )
            chosen = (indices < 128).select(low, high)
            return self.shuffle(chosen, chosen, range(self.lanes))
        return self.gather(self.code.table(table.astype(INT32)), index.to(INT32)).to(table.dtype)

    def look_up_nibbles(self, table: Sequence[int], words: Number) -> Number:
        """Replaces each byte, which is below 16, by one of a table."""
        octets = self.with_lanes(4 * self.lanes)
        indices, tables = octets.bitcast(words, UINT8), octets.constants([*table] * (octets.lanes // 16), UINT8)
        if self.target.architecture == "aarch64":
            found = octets.intrinsic("aarch64.neon.tbl1.v16i8", UINT8, tables, indices)
        elif "avx2" in self.target.features:
            name = "x86.avx2.pshuf.b" if self.lanes == 8 else "x86.avx512.pshuf.b.512"
            found = octets.intrinsic(name, UINT8, tables, indices)
        else:
            found = functools.reduce(
                operator.or_, (indices.equals(at).select(indices.like(entry), 0) for at, entry in enumerate(table))
            )
        return self.bitcast(found, words.dtype)

    def look_up_floats(self, table: Sequence[float], codes: Number) -> Number:
        """Replaces each int32, which is below 16, by one of a table."""
        if "avx2" not in self.target.features or self.lanes not in (8, 16):
            return self.look_up(np.array(table, FLOAT32).view(INT32), codes).bits_as(FLOAT32)
        if self.lanes == 16:
            return self.intrinsic("x86.avx512.permvar.sf.512", FLOAT32, self.constants(table, FLOAT32), codes)
        halves = (self.constants(table[start : start + 8], FLOAT32) for start in (0, 8))
        low, high = (self.intrinsic("x86.avx2.permps", FLOAT32, half, codes) for half in halves)
        return (codes << 28 < 0).select(high, low)

    def from_float16(self, bits: Number) -> Number | None:
        if self.target.architecture == "x86_64" and "f16c" not in self.target.features:
            return None
        halves = self.code.value(f"bitcast {self.typed(bits)} to <{self.lanes} x half>")
        return self.emit(f"fpext <{self.lanes} x half> {halves} to {self.type(FLOAT32)}", FLOAT32)

    @property
    def packs_bytes(self) -> bool:
        """AVX-512 and Arm narrow in one instruction."""
        return "avx2" in self.target.features and not self.target.has_masks and self.lanes in (8, 16, 32)

    def packed_bytes(self, steps: Number, zero_point: int) -> Number:
        """The packing instructions work within each half of a vector, so their words are put in order at the end."""
        words, halves, bytes = map(self.with_lanes, (8, 16, 32))
        whole = self.round_to_int32(steps.at_most(255))  # NaN, like a huge negative number, gives the lowest int32
        parts = [words.part(whole, place % (self.lanes // 8)) for place in range(4)]
        pairs = [
            halves.intrinsic("x86.avx2.packssdw", INT16, *parts[at : at + 2]) for at in (0, 2)[: self.lanes // 16 or 1]
        ]
        pairs = [halves._overloaded("sadd.sat", x, x.like(zero_point)) if zero_point else x for x in pairs]
        packed = words.bitcast(bytes.intrinsic("x86.avx2.packuswb", UINT8, pairs[0], pairs[-1]), INT32)
        return self.part(bytes.bitcast(words.shuffle(packed, packed, [0, 4, 1, 5, 2, 6, 3, 7]), UINT8), 0)

    def patch(self, usual: Number, is_rare: Number, rare: Callable[[], Number]) -> Number:
        result = Variable(usual)
        for _ in self.code.when(self.any(is_rare)):
            result.set(is_rare.select(rare(), usual))
        return result.get()

    def round(self, x: Number, direction: Literal["round", "floor", "ceil"]) -> Number:
        if not self.target.has_rounding:
            return super().round(x, direction)
        return self._overloaded("roundeven" if direction == "round" else direction, x)

    def _by_halves(self, function: Callable[..., Number], *operands: Number) -> Number:
        """For an instruction that LLVM knows only at the hardware's width."""
        half = self.with_lanes(self.lanes // 2)
        return half.join([function(half, *(half.part(x, place) for x in operands)) for place in range(2)])

    def round_to_int32(self, x: Number) -> Number:
        if self.target.architecture != "x86_64" or self.lanes < 4:
            return super().round_to_int32(x)
        if self.lanes > self.target.lanes(FLOAT32):
            return self._by_halves(Vectors.round_to_int32, x)
        if self.lanes == 16:
            return self.intrinsic("x86.avx512.mask.cvtps2dq.512", INT32, x, self._zeros(INT32), "i16 -1", "i32 4")
        return self.intrinsic("x86.avx.cvt.ps2dq.256" if self.lanes == 8 else "x86.sse2.cvtps2dq", INT32, x)

    def scale(self, x: Number, exponent: Number) -> Number:
        if self.lanes < 16 or "avx512f" not in self.target.features:
            return super().scale(x, exponent)
        if self.lanes > 16:
            return self._by_halves(Vectors.scale, x, exponent)
        return self.intrinsic("x86.avx512.mask.scalef.ps.512", FLOAT32, x, exponent, x, "i16 -1", "i32 4")

    # Across lanes

    def shuffle(self, first: Number, second: Number, lanes: Sequence[int]) -> Number:
        """Lanes of the two vectors, numbered through both. This machine has as many lanes as are chosen."""
        order = Number(self, _lane_list(tuple(lanes)), INT32)
        return self.emit(f"shufflevector {', '.join(map(self.typed, (first, second, order)))}", first.dtype)

    def join(self, parts: Sequence[Number]) -> Number:
        """One wide vector of a power of two of parts, which costs no instruction."""
        if len(parts) == 1:
            return parts[0]
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        wide = self.with_lanes(2 * self.lanes)
        return wide.join([wide.shuffle(*pair, range(wide.lanes)) for pair in pairs])

    def part(self, wide: Number, place: int) -> Number:
        assert isinstance(wide.machine, Vectors)
        whole = wide.machine.lanes == self.lanes
        return wide if whole else self.shuffle(wide, wide, range(place * self.lanes, (place + 1) * self.lanes))

    def spread(self, x: Number) -> Number:
        """The first lane of `x` in every lane."""
        return self.shuffle(x, x, [0] * self.lanes)

    def from_index(self, index: Index, dtype: DType = INT64) -> Number:
        if isinstance(index, int):
            return self.constant(index, dtype)
        return self.spread(self.with_lanes(1).emit(f"bitcast i64 {index} to <1 x i64>", INT64).to(dtype))

    def to_index(self, x: Number) -> Integer:
        """The first lane of integers or bools."""
        first = self.with_lanes(1).spread(x).to(INT64)
        return Integer(self.code, self.code.value(f"bitcast {self.typed(first)} to i64"))

    def lane_numbers(self, dtype: DType = INT32) -> Number:
        return self.constants(range(self.lanes), dtype)

    def any(self, x: Number) -> Flag:
        bits = self.code.value(f"bitcast {self.typed(x)} to i{self.lanes}")
        return Flag(self.code, self.code.value(f"icmp ne i{self.lanes} {bits}, 0"))

    def fold(self, x: Number, combine: Callable[[Number, Number], Number]) -> Number:
        """Combines the lanes, of which there are a power of two; every lane holds the result."""
        distance = self.lanes // 2
        while distance:
            x = combine(x, self.shuffle(x, x, [lane ^ distance for lane in range(self.lanes)]))
            distance //= 2
        return x

    def sum_each(self, rows: Sequence[Number]) -> Number:
        """Of a square of vectors: lane `i` gets the sum of vector `i`."""
        distance = self.lanes // 2
        while distance:
            halves = [self._exchange(*pair, distance) for pair in zip(rows[:distance], rows[distance:], strict=True)]
            rows, distance = [low + high for low, high in halves], distance // 2
        return rows[0]

    def _exchange(self, first: Number, second: Number, distance: int) -> tuple[Number, Number]:
        """Swaps the first's odd runs of `distance` lanes with the second's even ones."""
        low = [lane + self.lanes - distance if lane & distance else lane for lane in range(self.lanes)]
        return self.shuffle(first, second, low), self.shuffle(first, second, [lane + distance for lane in low])

    def transpose(self, rows: Sequence[Number]) -> list[Number]:
        """Of a square of vectors."""
        rows, distance = list(rows), self.lanes // 2
        while distance:
            for row in (row for row in range(self.lanes) if not row & distance):
                rows[row], rows[row + distance] = self._exchange(rows[row], rows[row + distance], distance)
            distance //= 2
        return rows

    # Memory

    def first(self, count: Index) -> Mask:
        """The first `count` lanes; it may be negative, or more than there are."""
        if isinstance(count, int):
            return None if count >= self.lanes else self.constants([lane < count for lane in range(self.lanes)], BOOL)
        return self.lane_numbers() < self.from_index(count, INT32)

    def strips(self, count: Index, start: Index = 0, *, whole: bool = False) -> Iterator[tuple[Index, Mask]]:
        """Covers the positions from `start` up to `count` by full vectors, and unless `whole`, one masked one."""
        end = count if whole else count - (count - start) % self.lanes
        for position in self.code.loop(start, end, self.lanes):
            yield position, None
        for _ in self.code.when(False if whole or self.lanes == 1 else end < count):
            yield end, self.first(count - end)

    def load(self, pointer: Pointer, mask: Mask = None, stride: Index = 1) -> Number:
        """Lanes outside the mask touch no memory, and are zero or repeat a lane inside it."""
        if pointer.dtype == BOOL:
            return ~self.load(pointer.to(UINT8), mask, stride).equals(0)
        dtype = pointer.dtype
        if self.lanes > 1 and stride == 0:
            element = self.code.value(f"load {storage_type(dtype)}, ptr {pointer.text}, align 1")
            return self.spread(
                self.emit(f"insertelement {self.type(dtype)} poison, {storage_type(dtype)} {element}, i32 0", dtype)
            )
        if self.lanes > 1 and stride != 1:
            return self._load_strided(pointer, mask, stride)
        if mask is None:
            return self.emit(f"load {self.type(dtype)}, ptr {pointer.text}, align 1", dtype)
        name = f"masked.load.{self._suffix(dtype)}.p0"
        return self.intrinsic(name, dtype, f"ptr {pointer.text}", "i32 1", mask, self._zeros(dtype))

    def _zeros(self, dtype: DType) -> Number:
        return Number(self, "zeroinitializer", dtype)

    def _load_strided(self, pointer: Pointer, mask: Mask, stride: Index) -> Number:
        if not isinstance(stride, int) or not 0 < stride <= _WIDEST_SHUFFLED_STRIDE or not self.target.has_masks:
            return self.gather(pointer, self.lane_numbers(INT64) * self.from_index(stride), mask)
        wide = self.with_lanes(self.lanes * (2 if stride == 2 else _WIDEST_SHUFFLED_STRIDE))
        taken = range(0, stride * self.lanes, stride)
        sources = [lane // stride if lane in taken else self.lanes for lane in range(wide.lanes)]
        covering = wide.load(pointer, wide.shuffle(mask or self.constant(True, BOOL), self._zeros(BOOL), sources))
        return self.shuffle(covering, covering, taken)

    def gather(self, pointer: Pointer, offsets: Number, mask: Mask = None) -> Number:
        if pointer.dtype == BOOL:
            return ~self.gather(pointer.to(UINT8), offsets, mask).equals(0)
        dtype = pointer.dtype
        addresses = self.code.value(f"getelementptr {storage_type(dtype)}, ptr {pointer.text}, {self.typed(offsets)}")
        name, lanes = f"masked.gather.{self._suffix(dtype)}.v{self.lanes}p0", mask or self.constant(True, BOOL)
        return self.intrinsic(name, dtype, f"<{self.lanes} x ptr> {addresses}", "i32 1", lanes, self._zeros(dtype))

    def store(self, pointer: Pointer, x: Number, mask: Mask = None) -> None:
        x = x.to(UINT8) if x.dtype == BOOL else x
        if mask is None:
            self.code.emit(f"store {self.typed(x)}, ptr {pointer.text}, align 1")
        elif (only_first := self.first(1)) and mask.text == only_first.text:
            # LLVM 22 turns a narrowing store of one constant lane into a store of the whole wide element.
            scalars = self.with_lanes(1)
            scalars.store(pointer, scalars.spread(x))
        else:
            name = f"llvm.masked.store.{self._suffix(x.dtype)}.p0"
            self.code.call("void", name, self.typed(x), f"ptr {pointer.text}", "i32 1", self.typed(mask))

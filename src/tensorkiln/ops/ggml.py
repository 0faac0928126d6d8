"""Where GGML's block formats keep their numbers. NumPy and the builder both read blocks by these tables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.ir.types import FLOAT16, FLOAT32, INT8, INT16, UINT8, Array

NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SHORT_LEVELS = (-32, -26, -21, -16, -12, -8, -5, -2, 1, 4, 7, 10, 14, 18, 23, 29)
"""Of `kiln4`, our own. It is `iq4_nl` with levels of six bits, whose products `pmaddubsw` can sum."""


@dataclass(frozen=True, eq=False)
class Bits:
    """For each of some numbers, the byte of the block that has `width` of its bits, and how far up they lie."""

    places: Array
    shifts: Array
    width: int


@dataclass(frozen=True, eq=False)
class Field:
    """Integers, each stored plus `zero`. The lowest bits come first."""

    parts: tuple[Bits, ...]
    zero: int = 0
    flipped: int = 0
    """The bits that are stored inverted, as the sign of a two's complement byte is."""

    @property
    def count(self) -> int:
        return len(self.parts[0].places)

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    def read(self, stored: Array) -> Array:
        """From [bytes, blocks] to [numbers, blocks], still with the zero."""
        numbers, lowest = np.array(self.flipped, UINT8), 0
        for part in self.parts:
            bits = stored[part.places]
            if part.width < 8:
                bits >>= part.shifts[:, None]
                bits &= 2**part.width - 1
                bits *= 2**lowest
            numbers, lowest = np.bitwise_xor(bits, numbers, out=bits), lowest + part.width
        return np.asarray(numbers)

    def write(self, stored: Array, numbers: Array) -> None:
        """The reverse of `read`, into bytes that are zero."""
        numbers = numbers ^ self.flipped
        for part in self.parts:
            for shift in np.unique(part.shifts):
                chosen = part.shifts == shift
                stored[part.places[chosen]] |= (numbers[chosen] & 2**part.width - 1) << shift
            numbers = numbers >> part.width


@dataclass(frozen=True)
class Blocks:
    """A weight is `scale * group_scale * level + offset * group_offset`. The last axis counts the blocks.

    The groups are equal runs of a block's codes. A factor that is absent is 1, but for the offset, which is then 0.
    """

    codes: Array
    scales: Array
    offsets: Array | None = None
    group_scales: Array | None = None
    group_offsets: Array | None = None


@dataclass(frozen=True, eq=False)
class Layout:
    size: int
    """Of a block, in bytes."""
    scale: int
    """The first byte of a float16, as `offset` is."""
    codes: Field
    offset: int | None = None
    group_scales: Field | None = None
    group_offsets: Field | None = None
    """Where there are these, the offset is stored with the other sign."""
    levels: tuple[int, ...] | None = None
    """What the codes stand for, if not for themselves."""

    @property
    def elements(self) -> int:
        return self.codes.count

    def read(self, payload: Array) -> Blocks:
        """Of whole blocks along the last axis, in the order of all the axes."""
        stored = np.ascontiguousarray(payload.reshape(-1, self.size).T)  # NumPy is slow on a short last axis

        def half(place: int) -> Array:
            return np.ascontiguousarray(stored[place : place + 2].T).view(FLOAT16)[:, 0]

        scales, offsets = self.group_scales, self.group_offsets
        return Blocks(
            self.codes.read(stored),
            half(self.scale),
            None if self.offset is None else -half(self.offset) if offsets else half(self.offset),
            (scales.read(stored).astype(INT16) - scales.zero).astype(INT8) if scales else None,
            offsets.read(stored) if offsets else None,
        )

    def decode(self, payload: Array) -> Array:
        """From rows of bytes to rows of float32."""
        blocks, groups = self.read(payload), self.group_scales.count if self.group_scales else 1

        def factors(whole: Array, each: Array | None) -> Array:
            return np.asarray(whole.astype(FLOAT32) * (1 if each is None else each[:, None]))

        levels = np.array(self.levels or np.arange(256) - self.codes.zero, FLOAT32)[blocks.codes]
        weights = levels.reshape(groups, self.elements // groups, -1) * factors(blocks.scales, blocks.group_scales)
        if blocks.offsets is not None:
            weights += factors(blocks.offsets, blocks.group_offsets)
        depth = payload.shape[-1] // self.size * self.elements
        return np.asarray(weights.reshape(self.elements, -1).T.reshape(*payload.shape[:-1], depth))


def bits(start: int, count: int, width: int, run: int = 1) -> Bits:
    """Each run of bytes gives the lowest field of all its bytes, then the next field of all, and so on."""
    numbers, fields = np.arange(count), 8 // width
    places = start + numbers // (run * fields) * run + numbers % run
    return Bits(places, (numbers // run % fields * width).astype(UINT8), width)


def _field(*parts: Bits, zero: int = 0) -> Field:
    return Field(parts, zero)


def _signed_bytes(start: int, count: int) -> Field:
    return Field((bits(start, count, 8),), 128, 128)


def _at(width: int, *runs: tuple[range, int]) -> Bits:
    """Runs of bytes, each with its shift."""
    shifts = [shift for places, shift in runs for _ in places]
    return Bits(np.concatenate([places for places, _ in runs]), np.array(shifts, UINT8), width)


def _six_bits(own: range, shift: int) -> Field:
    """Four numbers fill six bits of a byte each. Four more have their top bits above those, and a nibble elsewhere."""
    return _field(_at(4, (own, 0), (range(12, 16), shift)), _at(2, (own, 4), (own, 6)))


_Q4_K = Layout(144, 0, _field(bits(16, 256, 4, 32)), 2, _six_bits(range(4, 8), 0), _six_bits(range(8, 12), 4))

LAYOUTS: Mapping[str, Layout] = {
    "q4_0": Layout(18, 0, _field(bits(2, 32, 4, 16), zero=8)),
    "q4_1": Layout(20, 0, _field(bits(4, 32, 4, 16)), 2),
    "q5_0": Layout(22, 0, _field(bits(6, 32, 4, 16), bits(2, 32, 1), zero=16)),
    "q5_1": Layout(24, 0, _field(bits(8, 32, 4, 16), bits(4, 32, 1)), 2),
    "q8_0": Layout(34, 0, _signed_bytes(2, 32)),
    "q8_1": Layout(36, 0, _signed_bytes(4, 32)),
    "q2_k": Layout(
        84, 80, _field(bits(16, 256, 2, 32)), 82, _field(_at(4, (range(16), 0))), _field(_at(4, (range(16), 4)))
    ),
    "q3_k": Layout(
        110,
        108,
        _field(bits(32, 256, 2, 32), bits(0, 256, 1, 32), zero=4),
        group_scales=_field(bits(96, 16, 4, 8), bits(104, 16, 2, 4), zero=32),
    ),
    "q4_k": _Q4_K,
    "q5_k": replace(_Q4_K, size=176, codes=_field(bits(48, 256, 4, 32), bits(16, 256, 1, 32))),
    "q6_k": Layout(
        210, 208, _field(bits(0, 256, 4, 64), bits(128, 256, 2, 32), zero=32), group_scales=_signed_bytes(192, 16)
    ),
    "iq4_nl": Layout(18, 0, _field(bits(2, 32, 4, 16)), levels=NONLINEAR_LEVELS),
    "kiln4": Layout(18, 0, _field(bits(2, 32, 4, 16)), levels=_SHORT_LEVELS),
    "iq4_xs": Layout(
        136,
        0,
        _field(bits(8, 256, 4, 16)),
        group_scales=_field(bits(4, 8, 4), bits(2, 8, 2), zero=32),
        levels=NONLINEAR_LEVELS,
    ),
}

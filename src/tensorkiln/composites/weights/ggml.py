"""Weights in GGML's block formats, in which a run of them is stored together with its scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from tensorkiln import builder
from tensorkiln.composites.narrow_floats import decoded
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import FLOAT16, FLOAT32, INT8, INT32, UINT8, Array, DType
from tensorkiln.ops.ggml import LAYOUTS, Field, Layout
from tensorkiln.ops.packed import GgmlMatMul

# Twice the E2M1 numbers, against half the scale: the largest scale would overflow otherwise. No zero is negative.
_DOUBLED_E2M1 = np.arange(16, dtype=UINT8).view(ml_dtypes.float4_e2m1fn).astype(FLOAT32) * 2 + 0
_HALVED_POWERS = np.ldexp(1.0, np.arange(256) - 128).astype(FLOAT32)

# Every tensor below is a matrix with a row for each block.


def _rows(x: Value) -> Value:
    return builder.flatten(x, 1)


def _runs(x: Value, length: int) -> Value:
    return builder.reshape(x, (x.shape[0], symbols.quotient(x.shape[1], length), length))


def _fields(x: Value, bits: int, run: int = 1) -> Value:
    """Each run of bytes gives the lowest field of all its bytes, then the next field of all, and so on."""
    shifts = np.arange(0, 8, bits, dtype=UINT8)[:, None]
    return _rows((builder.unsqueeze(_runs(x, run), 2) >> shifts) & ((1 << bits) - 1))


def _float(x: Value, dtype: DType = FLOAT16) -> Value:
    word = np.dtype(f"uint{8 * dtype.itemsize}")
    bits = builder.reduce("add", builder.cast(x, word) << np.arange(0, 8 * dtype.itemsize, 8, dtype=word), [1])
    return builder.cast(builder.bitcast(bits, dtype), FLOAT32)


def _levels(codes: Value, zero: int = 0) -> Value:
    return builder.cast(codes, FLOAT32) - zero if zero else builder.cast(codes, FLOAT32)


def _signed(x: Value) -> Value:
    return _levels(builder.bitcast(x, INT8))


def _looked_up(table: Array, codes: Value) -> Value:
    return builder.gather(Value.of(table), builder.cast(codes, INT32))


def _grouped(levels: Value, scales: Value, minima: Value | None = None) -> Value:
    """Each scale serves an equal run of levels."""
    [length] = builder.fixed(symbols.quotient(levels.shape[1], scales.shape[1]))
    scaled = _runs(levels, length) * builder.unsqueeze(scales, 2)
    return _rows(scaled if minima is None else scaled - builder.unsqueeze(minima, 2))


def _read(stored: Value, field: Field) -> Value:
    """With its zero."""
    numbers, lowest = builder.tensor(field.flipped, UINT8), 0
    for part in field.parts:
        found = builder.gather(stored, builder.tensor(part.places, INT32), 1)
        numbers = numbers ^ (((found >> part.shifts) & (2**part.width - 1)) << lowest)
        lowest += part.width
    return numbers


def _by_layout(layout: Layout, stored: Value) -> Value:
    """As `Layout.decode`."""

    def factors(place: int, groups: Field | None) -> Value:
        whole = _float(builder.narrow(stored, 1, place, 2))
        return whole * _levels(_read(stored, groups), groups.zero) if groups else whole

    codes = _read(stored, layout.codes)
    levels = _looked_up(np.array(layout.levels, FLOAT32), codes) if layout.levels else _levels(codes, layout.codes.zero)
    offsets = None if layout.offset is None else factors(layout.offset, layout.group_offsets)
    minima = offsets if offsets is None or layout.group_offsets else -offsets
    return _grouped(levels, factors(layout.scale, layout.group_scales), minima)


def _tq1_0(first: Value, second: Value, last: Value, scale: Value) -> Value:
    """A byte is a fraction in base 3: a wrapping product moves a digit to the front."""
    moved = [
        _rows(builder.unsqueeze(run, 1) * (3 ** np.arange(digits, dtype=UINT8))[:, None])
        for run, digits in ((first, 5), (second, 5), (last, 4))
    ]
    return _levels((builder.cast(builder.concat(moved, 1), INT32) * 3) >> 8, 1) * _float(scale)


def _nvfp4(groups: Value, codes: Value) -> Value:
    """A scale is E4M3 whose sign bit is ignored. Its NaN means zero, or with that bit set, the next number."""
    magnitudes = decoded(builder.bitcast(groups & 127, np.dtype(ml_dtypes.float8_e4m3fn)))
    scales = builder.where(builder.equal(groups, 127), 0, builder.where(builder.equal(groups, 255), 480, magnitudes))
    return _grouped(_looked_up(_DOUBLED_E2M1, _fields(codes, 4, 8)), scales * 0.5)


def _offset(scale: Value, codes: Value, *, bits: int, run: int, zero: int) -> Value:
    return _levels(_fields(codes, bits, run), zero) * _float(scale)


@dataclass(frozen=True)
class BlockFormat:
    elements: int
    widths: tuple[int, ...]
    """The bytes in each of a block's parts, which `decode` takes in this order."""
    decode: Callable[..., Value]


BLOCK_FORMATS: Mapping[str, BlockFormat] = {
    **{
        name: BlockFormat(each.elements, (each.size,), partial(_by_layout, each))
        for name, each in LAYOUTS.items()
        if name != "kiln4"
    },
    "q1_0": BlockFormat(128, (2, 16), lambda scale, codes: (_levels(_fields(codes, 1)) * 2 - 1) * _float(scale)),
    "q2_0": BlockFormat(64, (2, 16), partial(_offset, bits=2, run=1, zero=1)),
    "q8_k": BlockFormat(256, (4, 256, 32), lambda scale, codes, _: _signed(codes) * _float(scale, FLOAT32)),
    "tq1_0": BlockFormat(256, (32, 16, 4, 2), _tq1_0),
    "tq2_0": BlockFormat(256, (64, 2), lambda codes, scale: _offset(scale, codes, bits=2, run=32, zero=1)),
    "mxfp4": BlockFormat(
        32,
        (1, 16),
        lambda power, codes: _looked_up(_DOUBLED_E2M1, _fields(codes, 4, 16)) * _looked_up(_HALVED_POWERS, power),
    ),
    "nvfp4": BlockFormat(64, (4, 32), _nvfp4),
}
"""GGML's own."""


def decode_blocks(payload: Value, format: BlockFormat, shape: tuple[int, ...]) -> Value:
    """The float32 tensor that a vector of bytes stores."""
    if payload.dtype != UINT8 or payload.rank != 1:
        raise ModelError(f"{payload.type} is not a vector of bytes")
    if not shape or min(shape) < 0 or shape[-1] % format.elements:
        raise ModelError(f"the shape {shape} does not end in whole blocks of {format.elements}")
    layout: Shape = (math.prod(shape) // format.elements, sum(format.widths))
    builder.active().equal(payload.shape[0], symbols.product(layout), "the numbers of bytes given and needed")
    return builder.reshape(format.decode(*builder.split(builder.reshape(payload, layout), 1, format.widths)), shape)


def decode_rows(payload: Value, format: str) -> Value:
    """From rows of whole blocks, in one of the `LAYOUTS`."""
    layout, (*rows, size) = LAYOUTS[format], payload.shape
    if payload.dtype != UINT8 or size % layout.size != 0:
        raise ModelError(f"{payload.type} is not rows of whole {format} blocks")
    if payload.constant is not None:
        return Value.of(layout.decode(payload.constant))
    weights = _by_layout(layout, builder.reshape(payload, (symbols.product(rows) * (size // layout.size), layout.size)))
    return builder.reshape(weights, (*rows, size // layout.size * layout.elements))


def whole_blocks(x: Value, format: str) -> Value:
    """The rows, with zeros to the end of their last block."""
    [depth] = builder.fixed(x.shape[-1:])
    return builder.pad(x, (0,) * x.rank, (*(0,) * (x.rank - 1), -depth % LAYOUTS[format].elements))


def ggml_linear(x: Value, payload: Value, format: str) -> Value:
    """As `GgmlMatMul`, but the rows may end within the last block."""
    return builder.apply(GgmlMatMul(format), whole_blocks(x, format), payload)

"""Decodes the weights of a convolution, which MNN's format IDST may have compressed."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.mnn.flatbuffer import Table
from tensorkiln.formats.mnn.tensors import External, numbers
from tensorkiln.ir.types import FLOAT16, FLOAT32, FLOAT64, INT8, UINT8, Array
from tensorkiln.system import limits

_DENSE, _SPARSE, _HALVES, _BYTES = 1, 2, 3, 4
_UINT16, _UINT32 = np.dtype("<u2"), np.dtype("<u4")


class Weights(NamedTuple):
    """Flat. With scales they are int8 codes in as many equal runs, and stand for `code * scale + offset`."""

    elements: Array
    scales: Array | None = None
    offsets: Array | None = None


def weights_and_bias(layer: Table, external: External) -> tuple[Weights, Array]:
    form, places = layer["compressed"], layer.get("external", ())
    if not form:
        if not len(places):
            return Weights(layer["weight"]), layer["bias"]
        weights, bias = (numbers(part, FLOAT32) for part in external.parts(places, 2))
        return Weights(weights), bias if bias.size else layer["bias"]
    if form["has_scale_int"] or form["scale_storage"] not in (0, 1):
        raise UnsupportedError("weights with has_scale_int" if form["has_scale_int"] else "its kind of scales")
    stream, bias, index = form["buffer"], layer["bias"], form["index"]
    scales = form["alpha_fp16" if form["scale_storage"] else "alpha"]
    if len(places):
        parts = external.parts(places, 4)
        found = map(numbers, parts, (UINT8, scales.dtype, FLOAT32, _UINT32))
        stream, scales, bias, index = (
            new if new.size else old for new, old in zip(found, (stream, scales, bias, index), strict=True)
        )
    if index.size:
        return Weights(_scattered(scales.astype(FLOAT32), index, np.zeros(1, FLOAT32), form["weight_size"])), bias
    if form["type"] == _HALVES:
        return Weights(numbers(stream, FLOAT16)), bias
    if not stream.size:
        return Weights(layer["weight"]), bias
    with np.errstate(all="ignore"):
        return _decoded(form, stream, scales.astype(FLOAT64)), bias


def _decoded(form: Table, stream: Array, factors: Array) -> Weights:
    is_old = form["type"] == _BYTES and not form["lowest"] and not form["factor"]
    scales, offsets, zeros = factors, None, np.zeros(1, INT8)
    if form["read_type"] or is_old:
        if factors.size % 2:
            raise ModelError(f"{factors.size} numbers are not pairs of a minimum and a scale")
        least, scales, lowest = factors[::2], factors[1::2], form["lowest"] or -128
        offsets = least - lowest * scales
        zeros = (lowest + np.nan_to_num(np.rint(-least / np.where(scales > 1e-6, scales, np.inf)))).clip(-128, 127)
    if form["type"] == _BYTES:
        codes = stream.view(INT8)
    elif form["type"] in (_DENSE, _SPARSE):
        codes = _Stream(stream).codes(form, zeros.astype(INT8))
    else:
        raise UnsupportedError(f"weights of the compressed type {form['type']}")
    if not scales.size or not codes.size or codes.size % scales.size:
        raise ModelError(f"{codes.size} weights cannot share {scales.size} scales")
    factor = 1 if is_old else form["factor"]
    return Weights(codes, (scales * factor).astype(FLOAT32), None if offsets is None else offsets * factor)


def _scattered(elements: Array, positions: Array, background: Array, count: int) -> Array:
    """Each element of the background fills an equal run."""
    limits.FOLDING_BYTES.check("a sparse tensor", count * elements.itemsize)
    if elements.size != positions.size or positions.max(initial=0) >= count or count % max(background.size, 1):
        raise ModelError(f"{elements.size} weights at {positions.size} positions do not fit a tensor of {count}")
    dense = np.repeat(background, count // max(background.size, 1))
    dense[positions] = elements
    return dense


class _Stream:
    def __init__(self, content: Array) -> None:
        self._rest = content

    def _take(self, count: int) -> Array:
        if count > self._rest.size:
            raise ModelError("its compressed weights are cut short")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def _byte(self) -> int:
        return int(self._take(1)[0])

    def _fields(self, count: int, bits: int) -> Array:
        """Unsigned, with the highest bit first."""
        if not 0 < bits <= 8:
            raise ModelError(f"its compressed weights have fields of {bits} bits")
        packed = self._take(-(-count * bits // 8))
        if bits == 8:
            return packed
        if 8 % bits == 0:
            shifts = np.arange(8 - bits, -1, -bits, dtype=UINT8)
            return np.ravel((packed[:, None] >> shifts) & 2**bits - 1)[:count]
        return np.packbits(np.unpackbits(packed, count=count * bits).reshape(count, bits), 1).ravel() >> 8 - bits

    def _looked_up(self, count: int) -> Array:
        table = np.sort(self._take(self._byte() or 256).view(INT8))
        places = self._fields(count, max((table.size - 1).bit_length(), 1))
        if places.max(initial=0) >= table.size:
            raise ModelError(f"a compressed weight lies outside its table of {table.size}")
        if (np.diff(table.astype(int)) == 1).all():
            return np.asarray(places.view(INT8) + table[0])
        return table[places]

    def codes(self, form: Table, zeros: Array) -> Array:
        """`zeros` has the code of zero for each run."""
        size_type = _UINT32 if form["shape_int32"] else _UINT16
        count = math.prod(numbers(self._take(self._byte() * size_type.itemsize), size_type).tolist())
        if form["type"] == _DENSE:
            return self._looked_up(count)
        [stored] = numbers(self._take(_UINT32.itemsize), _UINT32).tolist()
        positions = self._fields(stored, self._byte()).cumsum(dtype=int)
        return _scattered(self._looked_up(stored), positions, zeros, count)

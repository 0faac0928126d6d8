"""Discrete Fourier transforms as matrix products, and what goes with them.

A signal is [..., samples, parts]: one part if it is real, and the real and imaginary parts otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln import builder
from tensorkiln.composites.indexing import coordinates
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT64, DType

MEL_KNEE_HERTZ = 700
_LONGEST_DIRECT = 256  # up to here, one product with the whole table beats two stages and their transposes


def dft(signal: Value, length: Size, *, inverse: bool = False, onesided: bool = False) -> Value:
    """The signal is cut or padded with zeros to `length`. `onesided` keeps the bins up to half the length."""
    if signal.rank < 2 or builder.fixed(signal.shape[-1]) not in ((1,), (2,)):
        raise ModelError(f"{signal.type} is not a signal whose last axis has one part or two")
    builder.require(symbols.less(0, length), "a Fourier transform cannot have the length {}", length)
    z = builder.reshape(builder.widened(signal), (*signal.shape[:-1], *builder.fixed(signal.shape[-1])))
    spectrum = _transform(_resized(z, length), length // 2 + 1 if onesided else length, 1 if inverse else -1)
    return builder.narrowed(spectrum / length if inverse else spectrum, signal.dtype)


def inverse_real_dft(spectrum: Value, length: Size) -> Value:
    """The real signal whose one-sided transform is `spectrum`."""
    half = _resized(builder.widened(spectrum), length // 2 + 1)
    bins = builder.unsqueeze(builder.iota(length // 2 + 1), 1)
    has_mirror_image = (bins > 0) & (bins * 2 < length)
    signal = dft(builder.where(has_mirror_image, half * 2, half), length, inverse=True)
    return builder.narrowed(builder.narrow(signal, -1, 0, 1), spectrum.dtype)


def frames(signal: Value, length: Size, step: Size) -> Value:
    """[..., frames, length, parts]: every stretch that starts at a multiple of `step` and fits in the signal."""
    samples = signal.shape[-2]
    builder.require(symbols.less(0, step), "the step between frames is {}", step)
    builder.require(symbols.less_equal(length, samples), "a frame of {} does not fit in {} samples", length, samples)
    frame, sample = coordinates(((samples - length) // step + 1, length), 2)
    return builder.gather(signal, frame * step + sample, -2)


def _resized(z: Value, length: Size) -> Value:
    if z.shape[-2] == length:
        return z
    kept = symbols.minimum(z.shape[-2], length)
    padded = builder.pad(builder.narrow(z, -2, 0, kept), (0,) * z.rank, (*(0,) * (z.rank - 2), length - kept, 0))
    return builder.reshape(padded, (*z.shape[:-2], length, z.shape[-1]))


def _transform(z: Value, bins: Size, sign: int) -> Value:
    """The first `bins` sums of `z[j] * exp(sign * 2 pi i j k / length)`."""
    length = z.shape[-2]
    if builder.active().decide(symbols.less_equal(length, _LONGEST_DIRECT), likely=True):
        return _direct(z, bins, sign)
    if isinstance(length, int) and (factor := _middle_factor(length)) > 1:
        return builder.narrow(_in_two_stages(z, factor, length // factor, sign), -2, 0, bins)
    return builder.narrow(_by_convolution(z, sign), -2, 0, bins)


def _middle_factor(number: int) -> int:
    return next(factor for factor in range(math.isqrt(number), 0, -1) if number % factor == 0)


def _roots_of_unity(powers: Value, order: Size, sign: int, dtype: DType) -> Value:
    """`exp(sign * 2 pi i * powers / order)`, in a new last axis. The angles are reduced as integers."""
    steps = builder.iota(order)

    def sine(quarters: Value) -> Value:
        """Of `quarters / order` right angles, folded to within one right angle of zero, where zeros are exact."""
        folded = builder.absolute((quarters - order) % (4 * order) - 2 * order) - order
        return builder.elementwise("sin", builder.cast(folded, FLOAT64) / order * (math.pi / 2))

    circle = builder.stack([sine(steps * 4 + order), sine(steps * (4 * sign))], 1)
    return builder.gather(builder.cast(circle, dtype), powers % order)


def _times_i(z: Value) -> Value:
    real, imaginary = builder.split(z, -1, (1, 1))
    return builder.concat([-imaginary, real], -1)


def _multiply(z: Value, factor: Value) -> Value:
    """`factor` is complex."""
    if z.shape[-1] == 1:
        return z * factor
    real, imaginary = builder.split(z, -1, (1, 1))
    return real * factor + imaginary * _times_i(factor)


def _direct(z: Value, bins: Size, sign: int) -> Value:
    *outer, length, parts = z.shape
    sample, frequency = coordinates((length, bins), 2)
    roots = _roots_of_unity(sample * frequency, length, sign, z.dtype)
    table = roots if parts == 1 else builder.stack([roots, _times_i(roots)], 1)
    product = builder.matmul(builder.flatten(z, z.rank - 2), builder.reshape(table, (length * parts, bins * 2)))
    return builder.reshape(product, (*outer, bins, 2))


def _in_two_stages(z: Value, rows: Size, columns: Size, sign: int) -> Value:
    """Cooley and Tukey's step: the samples fill a matrix, whose columns and then rows are transformed."""
    *outer, length, parts = z.shape

    def down_columns(matrix: Value) -> Value:
        count = matrix.shape[-3]
        transform = _transform if isinstance(count, int) else _direct
        return transform(builder.move_axis(matrix, -3, -2), count, sign)

    column, frequency = coordinates((columns, rows), 2)
    first = down_columns(builder.reshape(z, (*outer, rows, columns, parts)))
    second = down_columns(_multiply(first, _roots_of_unity(column * frequency, length, sign, z.dtype)))
    return builder.reshape(builder.move_axis(second, -3, -2), (*outer, length, 2))


def _by_convolution(z: Value, sign: int) -> Value:
    """Bluestein's method, for a length with no known factors: a cyclic convolution whose length is a square."""
    length = z.shape[-2]
    root = builder.size(builder.sqrt(builder.tensor(2 * length, FLOAT64)))
    side = symbols.maximum(root, 0) + 1
    if isinstance(side, int):
        side += -side % 4  # so that a long side has factors itself
    period = side * side

    def chirp(positions: Value, direction: int) -> Value:
        return _roots_of_unity(positions * positions, 2 * length, direction, z.dtype)

    lags, outward = builder.iota(period), chirp(builder.iota(length), sign)
    response = _in_two_stages(chirp(builder.minimum(lags, -lags + period), -sign), side, side, -1) / period
    spectrum = _in_two_stages(_resized(_multiply(z, outward), period), side, side, -1)
    convolved = _in_two_stages(_multiply(spectrum, response), side, side, 1)
    return _multiply(builder.narrow(convolved, -2, 0, length), outward)


def short_time_dft(signal: Value, length: Size, step: Size, window: Value | None, *, onesided: bool) -> Value:
    """[..., frames, bins, 2]."""
    cut = frames(signal, length, step)
    if window is not None:
        cut = cut * builder.reshape(builder.widened(window), (length, 1))
    return dft(cut, length, onesided=onesided) + 0  # a zero that is negative would turn a phase of pi into -pi


def cosine_window(length: Size, coefficients: Sequence[float], *, periodic: bool) -> Value:
    """The sum of `coefficients[k] * cos(2 pi k n / period)`, in float64."""
    angles = builder.cast(builder.iota(length), FLOAT64) / (length if periodic else length - 1) * math.tau
    window = builder.full((length,), coefficients[0], FLOAT64)
    for harmonic, coefficient in enumerate(coefficients[1:], start=1):
        window = window + builder.elementwise("cos", angles * harmonic) * coefficient
    return window

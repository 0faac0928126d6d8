"""Fourier transforms, windows and mel filters."""

from typing import Literal

from tensorkiln import builder
from tensorkiln.builder import Sizes
from tensorkiln.composites import fourier
from tensorkiln.composites.indexing import require_all
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.dtypes import dtype_of
from tensorkiln.formats.onnx.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT64


@imports("DFT")
def dft(
    x: Value,
    dft_length: Value | None = None,
    axis: Sizes | None = None,
    *,
    inverse: Literal[0, 1] = 0,
    onesided: Literal[0, 1] = 0,
    opset: int,
) -> Value:
    [chosen] = builder.axes_of(x, (1 if opset < 20 else -2) if axis is None else axis)
    if chosen == x.rank - 1:
        raise ModelError("the last axis holds the parts of complex numbers, and cannot be transformed")
    signal, samples = builder.move_axis(x, chosen, -2), x.shape[chosen]
    if inverse and onesided:
        result = fourier.inverse_real_dft(signal, 2 * (samples - 1) if dft_length is None else builder.size(dft_length))
    else:
        length = samples if dft_length is None else builder.size(dft_length)
        result = fourier.dft(signal, length, inverse=bool(inverse), onesided=bool(onesided))
    return builder.move_axis(result, -2, chosen)


@imports("STFT")
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: Literal[0, 1] = 1,
) -> Value:
    """Exporters leave out the last axis of a real signal."""
    wide = builder.widened(builder.unsqueeze(signal, 2) if signal.rank == 2 else signal)
    builder.active().equal(wide.rank, 3, "the ranks of the input and a batch of signals")
    length = wide.shape[1] if window is None else window.tensor.count
    if frame_length is not None and window is not None:
        length = builder.active().equal(length, builder.size(frame_length), "the lengths of the window and a frame")
    elif frame_length is not None:
        length = builder.size(frame_length)
    spectra = fourier.short_time_dft(wide, length, builder.size(frame_step), window, onesided=bool(onesided))
    return builder.narrowed(spectra, signal.dtype)


def _window(size: Value, coefficients: tuple[float, ...], periodic: int, output_datatype: int) -> Value:
    window = fourier.cosine_window(builder.size(size), coefficients, periodic=bool(periodic))
    return builder.cast(window, dtype_of(output_datatype))


@imports("HannWindow")
def hann_window(size: Value, *, periodic: Literal[0, 1] = 1, output_datatype: int = 1) -> Value:
    return _window(size, (0.5, -0.5), periodic, output_datatype)


@imports("HammingWindow")
def hamming_window_before_29(size: Value, *, periodic: Literal[0, 1] = 1, output_datatype: int = 1) -> Value:
    return _window(size, (25 / 46, -21 / 46), periodic, output_datatype)


@imports("HammingWindow", since=29)
def hamming_window(
    size: Value, *, alpha: float = 0.54, beta: float = 0.46, periodic: Literal[0, 1] = 1, output_datatype: int = 1
) -> Value:
    return _window(size, (alpha, -beta), periodic, output_datatype)


@imports("BlackmanWindow")
def blackman_window(size: Value, *, periodic: Literal[0, 1] = 1, output_datatype: int = 1) -> Value:
    return _window(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@imports("MelWeightMatrix")
def mel_weight_matrix(
    band_count: Value, dft_length: Value, sample_rate: Value, lower: Value, upper: Value, *, output_datatype: int = 1
) -> Value:
    """The triangles' corners are evenly spaced in mels, stop one space short of `upper`, and fall on whole bins."""
    bands, length = builder.size(band_count), builder.size(dft_length)
    rate, lower, upper = (builder.cast(builder.reshape(x, ()), FLOAT64) for x in (sample_rate, lower, upper))

    def bin_of(hertz: Value) -> Value:
        return builder.floor(hertz * (length + 1) / rate)

    edges = bin_of(builder.stack([lower, upper], 0))
    require_all((edges >= 0) & (edges <= length // 2), "an edge of the mel bands is outside the spectrum")
    low, high = (builder.elementwise("log1p", hertz / fourier.MEL_KNEE_HERTZ) for hertz in (lower, upper))
    places = builder.cast(builder.iota(bands + 2), FLOAT64)
    spaced = builder.elementwise("expm1", places * ((high - low) / (bands + 2)) + low) * fourier.MEL_KNEE_HERTZ
    corners = bin_of(spaced)
    left, peak, right = (builder.narrow(corners, 0, start, bands) for start in range(3))
    bins = builder.unsqueeze(builder.cast(builder.iota(length // 2 + 1), FLOAT64), 1)
    rising = 1 - (peak - bins) / builder.maximum(peak - left, 1)
    falling = 1 - (bins - peak) / builder.maximum(right - peak, 1)
    return builder.cast(builder.maximum(builder.minimum(rising, falling), 0), dtype_of(output_datatype))

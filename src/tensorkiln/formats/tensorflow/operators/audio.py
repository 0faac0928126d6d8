"""The audio front end, and the transforms of `tf.signal`."""

import math
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import complex_numbers, fourier
from tensorkiln.composites.indexing import coordinates, require_all
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tensorflow.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size, Symbol
from tensorkiln.ir.types import FLOAT32, FLOAT64
from tensorkiln.ops.sounds import DecodeWav

_LEAST_ENERGY = 1e-12

imports("Real", ignores="Tout")(lambda z: complex_numbers.parts(z)[0])
imports("Imag", ignores="Tout")(lambda z: complex_numbers.parts(z)[1])
imports("ComplexAbs", ignores="Tout")(complex_numbers.magnitude)


@imports("DecodeWav", results="audio sample_rate")
def decode_wav(file: Value, *, desired_channels: int = -1, desired_samples: int = -1) -> list[Value]:
    samples, channels = (Symbol() if count == -1 else count for count in (desired_samples, desired_channels))
    return list(builder.active().apply(DecodeWav(samples, channels), file))


@imports("AudioSpectrogram")
def spectrogram(sound: Value, *, window_size: int, stride: int, magnitude_squared: bool = False) -> Value:
    """From [samples, channels] to [channels, frames, bins]. A frame is padded to a power of two."""
    if window_size < 2:
        raise ModelError(f"a window cannot have the size {window_size}")
    frames = fourier.frames(builder.unsqueeze(builder.transpose(sound, (1, 0)), -1), window_size, stride)
    window = builder.cast(fourier.cosine_window(window_size, (0.5, -0.5), periodic=True), sound.dtype)
    spectrum = fourier.dft(frames * builder.unsqueeze(window, 1), 1 << (window_size - 1).bit_length(), onesided=True)
    real, imaginary = (builder.pick(spectrum, -1, part) for part in (0, 1))
    power = real * real + imaginary * imaginary
    return power if magnitude_squared else builder.sqrt(power)


def _mel_filters(bins: Size, rate: Value, lower: float, upper: float, count: int) -> Value:
    """[bins, count]: triangles whose corners are evenly spaced in mels. Bins near the lower limit are left out."""
    width = builder.cast(builder.reshape(rate, ()), FLOAT64) * 0.5 / (bins - 1)
    first, last = builder.floor(lower / width + 1.5), builder.floor(upper / width)
    require_all((width > 0) & (last < bins), f"the sample rate is too low for filters up to {upper:g} Hz")
    position, band = (builder.cast(x, FLOAT64) for x in coordinates((bins, count), 2))
    low, high = (math.log1p(hertz / fourier.MEL_KNEE_HERTZ) for hertz in (lower, upper))
    place = (builder.elementwise("log1p", position * width / fourier.MEL_KNEE_HERTZ) - low) * (
        (count + 1) / (high - low)
    )
    triangles = builder.maximum(1 - builder.absolute(place - (band + 1)), 0)
    return builder.cast(builder.where((position >= first) & (position <= last), triangles, 0), FLOAT32)


@imports("Mfcc")
def cepstrum(
    power: Value,
    rate: Value,
    *,
    upper_frequency_limit: float = 4000.0,
    lower_frequency_limit: float = 20.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Value:
    lower, upper, bands = lower_frequency_limit, upper_frequency_limit, filterbank_channel_count
    if not (0 <= lower < upper < math.inf and 0 < dct_coefficient_count <= bands):
        raise ModelError(f"{bands} bands from {lower} to {upper} Hz do not give {dct_coefficient_count} coefficients")
    energies = builder.matmul(builder.sqrt(power), _mel_filters(power.shape[-1], rate, lower, upper, bands))
    band, order = (builder.cast(x, FLOAT64) for x in coordinates((bands, dct_coefficient_count), 2))
    cosines = builder.elementwise("cos", (band + 0.5) * order * (math.pi / bands)) * math.sqrt(2 / bands)
    return builder.matmul(builder.log(builder.maximum(energies, _LEAST_ENERGY)), builder.cast(cosines, FLOAT32))


@imports("RFFT")
def real_transform(x: Value, length: Value, *, Tcomplex: Literal["complex64"] = "complex64") -> Value:
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"a signal of {x.dtype}")
    spectrum = fourier.dft(builder.unsqueeze(x, -1), builder.size(length), onesided=True)
    return complex_numbers.from_parts(builder.pick(spectrum, -1, 0), builder.pick(spectrum, -1, 1))


@imports("IRFFT", ignores="Tcomplex")
def inverse_real_transform(z: Value, length: Value) -> Value:
    spectrum = builder.stack(complex_numbers.parts(z), -1)
    return builder.squeeze(fourier.inverse_real_dft(spectrum, builder.size(length)), -1)

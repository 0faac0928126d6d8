"""The Fourier transform of audio front ends, and the parts of complex numbers."""

from tensorkiln import compose
from tensorkiln.compose import complex_numbers, fourier
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, FLOAT64


@imports("RFFT2D")
def real_transform(x: Value, lengths: Value) -> Value:
    """The last two axes are cut or padded to `lengths`."""
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"a signal of {x.dtype}")
    if x.rank < 2 or len(sizes := compose.fixed(lengths)) != 2:
        raise ModelError(f"it takes two axes and two lengths, not {x.type} and {lengths.type}")
    spectrum = fourier.dft(compose.unsqueeze(x, -1), sizes[1], onesided=True)
    if (x.shape[-2], sizes[0]) != (1, 1):
        spectrum = compose.move_axis(fourier.dft(compose.move_axis(spectrum, -3, -2), sizes[0]), -2, -3)
    return complex_numbers.from_parts(compose.pick(spectrum, -1, 0), compose.pick(spectrum, -1, 1))


@imports("REAL")
def real(z: Value) -> Value:
    return complex_numbers.parts(z)[0]


@imports("IMAG")
def imaginary(z: Value) -> Value:
    return complex_numbers.parts(z)[1]


@imports("COMPLEX_ABS")
def magnitude(z: Value) -> Value:
    """In float64, where the squares neither overflow nor vanish."""
    a, b = (compose.cast(part, FLOAT64) for part in complex_numbers.parts(z))
    return compose.cast(compose.sqrt(a * a + b * b), FLOAT32)

"""The Fourier transform of audio front ends, and the parts of complex numbers."""

from tensorkiln import builder
from tensorkiln.composites import complex_numbers, fourier
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32


@imports("RFFT2D")
def real_transform(x: Value, lengths: Value) -> Value:
    """The last two axes are cut or padded to `lengths`."""
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"a signal of {x.dtype}")
    if x.rank < 2 or len(sizes := builder.fixed(lengths)) != 2:
        raise ModelError(f"it takes two axes and two lengths, not {x.type} and {lengths.type}")
    spectrum = fourier.dft(builder.unsqueeze(x, -1), sizes[1], onesided=True)
    if (x.shape[-2], sizes[0]) != (1, 1):
        spectrum = builder.move_axis(fourier.dft(builder.move_axis(spectrum, -3, -2), sizes[0]), -2, -3)
    return complex_numbers.from_parts(builder.pick(spectrum, -1, 0), builder.pick(spectrum, -1, 1))


@imports("REAL")
def real(z: Value) -> Value:
    return complex_numbers.parts(z)[0]


@imports("IMAG")
def imaginary(z: Value) -> Value:
    return complex_numbers.parts(z)[1]


imports("COMPLEX_ABS")(complex_numbers.magnitude)

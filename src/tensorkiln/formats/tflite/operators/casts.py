"""Changes of type, and of a number to the step or the bucket that holds it."""

from tensorkiln import builder
from tensorkiln.composites import quantization
from tensorkiln.composites.bits import reinterpret
from tensorkiln.composites.searching import bucketize
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.operators.convolutions import require_real
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, DType, kind_of


def declared_dtype(tensor: Tensor) -> DType:
    """The type of a tensor of real numbers or of flags."""
    if tensor.dtype is None or kind_of(tensor.dtype) in ("complex", "string"):
        raise UnsupportedError(f"tensors of the type {tensor.type_name}")
    return tensor.dtype


@imports("CAST", "STABLEHLO_CONVERT", raw=True, ignores=("in_data_type", "out_data_type"))
def cast(x: Value, *, input_tensors: tuple[Tensor, ...], output_tensors: tuple[Tensor, ...]) -> Value:
    """Scales play no part."""
    _, dtype = map(declared_dtype, (*input_tensors, *output_tensors))
    return builder.cast(x, dtype)


@imports("BITCAST", raw=True)
def bitcast(x: Value, *, input_tensors: tuple[Tensor, ...], output_tensors: tuple[Tensor, ...]) -> Value:
    _, target = map(declared_dtype, (*input_tensors, *output_tensors))
    return reinterpret(x, target)


@imports("FAKE_QUANT")
def fake_quantize(
    x: Value, *, min: float = 0.0, max: float = 0.0, num_bits: int = 0, narrow_range: bool = False
) -> Value:
    require_real(x)
    if not min < max:
        raise ModelError(f"{num_bits} bits cannot span the range from {min} to {max}")
    return quantization.fake_quantize(
        x, builder.tensor(min, FLOAT32), builder.tensor(max, FLOAT32), num_bits, narrow_range
    )


imports("BUCKETIZE")(bucketize)

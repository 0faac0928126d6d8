"""Changes of representation, which `calls.Call` makes for any importer."""

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tflite.calls import dequantized
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import is_float


@imports("QUANTIZE", "DEQUANTIZE")
def convert(x: Value, *, input_tensors: tuple[Tensor, ...]) -> Value:
    """Here the parameters of a wide integer are meant."""
    if is_float(x.dtype):
        return x
    if (quantization := input_tensors[0].quantization) is None:
        raise UnsupportedError(f"an operand of {x.dtype} that has no scale")
    return dequantized(x, quantization)


@imports("DENSIFY", raw=True)
def densify(x: Value) -> Value:
    """Sparse constants are made dense as they are read."""
    return x

"""Reshaping, joining, slicing and padding."""

from tensorkiln import builder
from tensorkiln.composites import slicing
from tensorkiln.composites.indexing import gather_in_batches
from tensorkiln.formats.tflite.calls import decoded
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT32


@imports("RESHAPE")
def reshape(x: Value, shape: Value | None = None, *, new_shape: tuple[int, ...] = ()) -> Value:
    """The operand counts only if it is a vector of int32. Old files write a scalar's shape as (0,)."""
    if shape and shape.rank == 1 and (shape.dtype == INT32 or not new_shape):
        return builder.reshape(x, builder.sizes(shape))
    return builder.reshape(x, () if new_shape == (0,) else new_shape)


imports("SQUEEZE")(slicing.squeeze)


@imports("TRANSPOSE")
def transpose(x: Value, permutation: Value) -> Value:
    return builder.transpose(x, builder.axes_of(x, permutation))


@imports("CONCATENATION")
def concatenation(first: Value, *rest: Value, axis: int = 0) -> Value:
    return builder.concat([builder.reshape(x, x.shape or (1,)) for x in (first, *rest)], axis)


imports("SPLIT")(slicing.split)


@imports("GATHER", packed=0)
def gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0, input_tensors: tuple[Tensor, ...]) -> Value:
    if builder.axis_of(x, axis) == x.rank - 1:
        return gather_in_batches(decoded(x, input_tensors[0]), indices, axis, batch_dims)
    return decoded(x, input_tensors[0], lambda rows: gather_in_batches(rows, indices, axis, batch_dims))


imports("PAD", "PADV2")(slicing.pad)


imports("STRIDED_SLICE")(slicing.strided_slice)

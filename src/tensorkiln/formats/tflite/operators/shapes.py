"""Reading shapes, making tensors of a shape, and cutting, repeating and mirroring them."""

from tensorkiln import builder
from tensorkiln.composites import indexing, slicing
from tensorkiln.composites.slicing import extents
from tensorkiln.formats.tflite.operators.casts import declared_dtype
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import INT32
from tensorkiln.ops.movement import replace_axis


@imports("SHAPE", raw=True, ignores=("out_type",))
def shape_of(x: Value, *, output_tensors: tuple[Tensor, ...]) -> Value:
    return builder.tensor(x.shape, declared_dtype(output_tensors[0]))


@imports("RANK", raw=True)
def rank_of(x: Value) -> Value:
    return builder.tensor(x.rank, INT32)


@imports("FILL")
def fill(shape: Value, element: Value) -> Value:
    return builder.full(extents(shape), element)


@imports("ZEROS_LIKE")
def zeros_like(x: Value) -> Value:
    return builder.full(x.shape, indexing.zero_of(x.dtype))


imports("RANGE")(indexing.arithmetic_range)


imports("BROADCAST_TO")(slicing.broadcast_to)


imports("BROADCAST_ARGS")(slicing.broadcast_shapes)


@imports("EXPAND_DIMS")
def expand_dims(x: Value, axis: Value) -> Value:
    return builder.unsqueeze(x, builder.size(axis))


imports("SLICE")(slicing.slice_of)


imports("SPLIT_V", ignores=("num_splits",))(slicing.split_unevenly)


@imports("PACK", ignores=("values_count",))
def pack(first: Value, *rest: Value, axis: int = 0) -> Value:
    return builder.stack([first, *rest], axis)


imports("UNPACK", ignores=("num",))(slicing.unpack)


@imports("TILE")
def tile(x: Value, repeats: Value) -> Value:
    return indexing.tile(x, extents(repeats))


imports("REVERSE_V2")(slicing.reverse)


@imports("REVERSE_SEQUENCE")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    return indexing.reverse_sequences(x, lengths, seq_dim, batch_dim)


imports("MIRROR_PAD")(slicing.mirror_pad)


def spread(x: Value, gaps: Shape, filler: Value) -> Value:
    """Puts `gaps[axis]` fillers between the neighbours on each axis."""
    for axis, (extent, gap) in enumerate(zip(x.shape, gaps, strict=True)):
        builder.require(symbols.less_equal(0, gap), "a gap of {} elements is negative", gap)
        if gap != 0:
            none = (0,) * (x.rank + 1)
            padded = builder.pad(builder.unsqueeze(x, axis + 1), none, replace_axis(none, axis + 1, gap), filler)
            joined = builder.reshape(padded, replace_axis(x.shape, axis, extent * (gap + 1)))
            x = builder.narrow(joined, axis, 0, symbols.maximum(joined.shape[axis] - gap, 0))
    return x


@imports("DILATE")
def dilate(x: Value, dilations: Value, filler: Value) -> Value:
    return spread(x, tuple(step - 1 for step in builder.sizes(dilations)), filler)

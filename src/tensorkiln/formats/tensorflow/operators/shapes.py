"""Reading shapes, making tensors, and rearranging them."""

from tensorkiln import builder
from tensorkiln.composites import batch_blocks, indexing, slicing
from tensorkiln.composites.slicing import extents
from tensorkiln.formats.tensorflow.dtypes import dtype_of
from tensorkiln.formats.tensorflow.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT32

imports("Squeeze")(slicing.squeeze)
imports("Slice")(slicing.slice_of)
imports("StridedSlice")(slicing.strided_slice)
imports("SplitV", count="num_split", ignores="num_split")(slicing.split_unevenly)
imports("Unpack", count="num", ignores="num")(slicing.unpack)
imports("Pad PadV2")(slicing.pad)
imports("MirrorPad")(slicing.mirror_pad)
imports("ReverseV2")(slicing.reverse)
imports("BroadcastTo")(slicing.broadcast_to)
imports("BroadcastArgs")(slicing.broadcast_shapes)
imports("Range")(indexing.arithmetic_range)
imports("SpaceToBatchND")(batch_blocks.space_to_batch)
imports("BatchToSpaceND")(batch_blocks.batch_to_space)


@imports("Identity Snapshot StopGradient PreventGradient CheckNumerics EnsureShape", ignores="message shape")
@imports("PlaceholderWithDefault", ignores="dtype shape")
def identity(x: Value) -> Value:
    return x


@imports("IdentityN", count="T")
def identities(*operands: Value) -> list[Value]:
    return list(operands)


@imports("Print", ignores="message first_n summarize")
def print_(x: Value, *shown: Value) -> Value:
    return x


@imports("Shape")
def shape_of(x: Value, *, out_type: str = "int32") -> Value:
    return builder.tensor(x.shape, dtype_of(out_type))


@imports("ShapeN", count="N")
def shapes_of(*operands: Value, out_type: str = "int32") -> list[Value]:
    return [shape_of(x, out_type=out_type) for x in operands]


@imports("Size")
def size_of(x: Value, *, out_type: str = "int32") -> Value:
    return builder.tensor(x.tensor.count, dtype_of(out_type))


@imports("Rank")
def rank_of(x: Value) -> Value:
    return builder.tensor(x.rank, INT32)


@imports("Fill", ignores="index_type")
def fill(shape: Value, element: Value) -> Value:
    return builder.full(extents(shape), element)


@imports("ZerosLike")
def zeros_like(x: Value) -> Value:
    return builder.full(x.shape, indexing.zero_of(x.dtype))


@imports("OnesLike")
def ones_like(x: Value) -> Value:
    return builder.full(x.shape, 1, x.dtype)


@imports("Reshape")
def reshape(x: Value, shape: Value) -> Value:
    return builder.reshape(x, builder.sizes(shape))


@imports("ExpandDims")
def expand_dims(x: Value, axis: Value) -> Value:
    return builder.unsqueeze(x, builder.size(axis))


@imports("Transpose")
def transpose(x: Value, permutation: Value) -> Value:
    return builder.transpose(x, builder.axes_of(x, permutation))


@imports("Concat")
def concat_after_axis(axis: Value, first: Value, *rest: Value) -> Value:
    [along] = builder.fixed(axis)
    return builder.concat([first, *rest], along)


@imports("ConcatV2")
def concat(first: Value, *rest: Value) -> Value:
    """The axis comes last."""
    return concat_after_axis(rest[-1], first, *rest[:-1])


@imports("Pack")
def pack(first: Value, *rest: Value, axis: int = 0) -> Value:
    return builder.stack([first, *rest], axis)


@imports("Split", count="num_split")
def split(axis: Value, x: Value, *, num_split: int, output_count: int) -> list[Value]:
    return slicing.split(axis, x, num_splits=num_split, output_count=output_count)


@imports("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return indexing.tile(x, extents(repeats))


@imports("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0) -> Value:
    return indexing.reverse_sequences(x, lengths, seq_dim, batch_dim)

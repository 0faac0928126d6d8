"""Sizes, and operators that only move elements."""

import itertools
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import batch_blocks, indexing, slicing, windows
from tensorkiln.errors import ModelError
from tensorkiln.formats.mnn.table import Integers, Layout, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import LARGEST_EXTENT, Size
from tensorkiln.ir.types import INT32, INT64
from tensorkiln.ops.movement import PadMode

_FAR = 2**30  # where MNN's converter cuts off the ends of ONNX's slices
_PAD_MODES: dict[str, PadMode] = {
    "CONSTANT": "constant",
    "REFLECT": "reflect",
    "SYMMETRIC": "symmetric",
    "EDGE": "edge",
}


@imports("ConvertTensor", role="selects")
def convert(x: Value, *, layout: Layout, destination: Layout) -> Value:
    if x.rank <= 2 or (layout == "NHWC") == (destination == "NHWC"):
        return x
    return builder.channels_last(x) if destination == "NHWC" else builder.channels_first(x)


@imports("Shape")
def shape_of(
    x: Value,
    *,
    layout: Layout,
    own_layout: Layout,
    has_start: bool = False,
    start: int = 0,
    has_end: bool = False,
    end: int = 0,
) -> Value:
    """Of a picture in NC4HW4, in the node's own order."""
    shape = (convert(x, layout=layout, destination=own_layout) if layout == "NC4HW4" and x.rank == 4 else x).shape
    return builder.tensor(shape[start if has_start else None : end if has_end else None], INT32)


@imports("Size")
def size_of(x: Value) -> Value:
    return builder.tensor(x.tensor.count, INT32)


@imports("Rank")
def rank_of(x: Value) -> Value:
    return builder.tensor(x.rank, INT32)


@imports("Reshape", role="selects")
def reshape(
    x: Value, shape: Value | None = None, *, dims: Integers = (), order: Layout = "NCHW", layout: Layout
) -> Value:
    """A size of 0 is the input's, unless that is empty. A tensor in NC4HW4 may be reshaped as if it were in NHWC."""
    sizes, decide = list(builder.sizes(shape) if shape else dims), builder.active().decide
    is_turned = layout == "NC4HW4" and order == "NHWC"
    if is_turned and shape and len(sizes) == 4:
        sizes.insert(1, sizes.pop())
    for axis, (size, old) in enumerate(zip(sizes, x.shape, strict=False)):
        if (
            size != old
            and decide(symbols.equal(size, 0), likely=False)
            and decide(symbols.less(0, x.tensor.count), likely=True)
        ):
            sizes[axis] = old
    if not is_turned:
        return builder.reshape(x, sizes)
    turned = builder.reshape(convert(x, layout=layout, destination=order), [*sizes[:1], *sizes[2:], *sizes[1:2]])
    return convert(turned, layout=order, destination=layout)


@imports("Flatten", role="selects")
def flatten(x: Value, *, axis: int, end_axis: int) -> Value:
    """Without an end, a matrix as in ONNX."""
    first = axis if axis == x.rank else builder.axis_of(x, axis)
    if not end_axis:
        return builder.flatten(x, first)
    stop = builder.axis_of(x, end_axis) + 1
    return builder.reshape(x, (*x.shape[:first], symbols.product(x.shape[first:stop]), *x.shape[stop:]))


@imports("Squeeze", role="selects")
def squeeze(x: Value, axes: Value | None = None, *, dims: Integers = ()) -> Value:
    return slicing.squeeze(x, squeeze_dims=dims or (builder.fixed(axes) if axes else ()))


@imports("Unsqueeze", role="selects")
def unsqueeze(x: Value, axes: Value | None = None, *, dims: Integers = ()) -> Value:
    return builder.unsqueeze(x, dims or axes or ())


@imports("ExpandDims", role="selects")
def expand_dims(x: Value, position: Value | None = None, *, axis: int = 0) -> Value:
    return builder.unsqueeze(x, position or axis)


@imports("Permute Transpose", role="selects")
def transpose(x: Value, permutation: Value | None = None, *, dims: Integers = ()) -> Value:
    """Caffe names only the first axes, and ONNX reverses them by default."""
    order = builder.axes_of(x, permutation or dims) or tuple(reversed(range(x.rank)))
    return builder.transpose(x, (*order, *(axis for axis in range(x.rank) if axis not in order)))


@imports("Concat", mixes=True)
def concat(first: Value, *rest: Value, axis: int) -> Value:
    return builder.concat([builder.reshape(x, x.shape or (1,)) for x in (first, *rest)], axis)


@imports("Pack", mixes=True)
def pack(first: Value, *rest: Value, axis: int) -> Value:
    return builder.stack([first, *rest], axis)


@imports("Unpack")
def unpack(x: Value, *, axis: int, count: int) -> list[Value]:
    return slicing.unpack(x, axis=axis, output_count=count)


@imports("Slice")
def split(x: Value, sizes: Value | None = None, *, axis: int, points: Integers, source: str, count: int) -> list[Value]:
    """`points` are Caffe's cuts, or the parts' sizes. A lone one is TensorFlow's number of parts, or Torch's size."""
    extent = x.shape[axis := builder.axis_of(x, axis)]
    if source == "CAFFE" and points:
        cuts: list[Size] = [0, *points[: count - 1], extent]
        return builder.split(x, axis, [stop - start for start, stop in itertools.pairwise(cuts)])
    if sizes or len(points) > 1:
        listed = sizes or builder.tensor(points, INT32)
        return slicing.split_unevenly(x, listed, builder.tensor(axis), output_count=len(builder.sizes(listed)))
    size = (
        points[0] if points and source == "TORCH" else symbols.ceiling_quotient(extent, points[0] if points else count)
    )
    starts = (symbols.minimum(at * size, extent) for at in range(count))
    return [builder.narrow(x, axis, start, symbols.minimum(size, extent - start)) for start in starts]


@imports("SliceTf", role="selects")
def slice_of(x: Value, begin: Value, size: Value) -> Value:
    """A start may count from the back."""
    pairs = zip(builder.sizes(begin), x.shape, strict=True)
    starts = [at + n if builder.active().decide(symbols.less(at, 0), likely=False) else at for at, n in pairs]
    return slicing.slice_of(x, builder.tensor(starts, INT64), size)


@imports("StridedSlice", role="selects")
def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    fourth: Value | None = None,
    steps: Value | None = None,
    *,
    from_type: Literal[0, 1],
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Value:
    """TensorFlow's, whose fourth operand is the strides. With `from_type` it is ONNX's, and that is the axes."""
    count = len(starts := builder.sizes(begin))
    if not from_type and not steps:
        return slicing.strided_slice(
            x,
            begin,
            end,
            fourth or builder.tensor([1] * count, INT32),
            begin_mask=begin_mask,
            end_mask=end_mask,
            ellipsis_mask=ellipsis_mask,
            new_axis_mask=new_axis_mask,
            shrink_axis_mask=shrink_axis_mask,
        )
    if begin_mask | end_mask | ellipsis_mask | new_axis_mask | shrink_axis_mask:
        raise ModelError("a slice of chosen axes has masks")
    stops = (n // abs(n) * LARGEST_EXTENT if isinstance(n, int) and abs(n) >= _FAR else n for n in builder.sizes(end))
    ranges = zip(
        builder.axes_of(x, fourth or range(count)), starts, stops, builder.sizes(steps or [1] * count), strict=True
    )
    return builder.take_ranges(x, {axis: builder.slice_range(x.shape[axis], *range_) for axis, *range_ in ranges})


@imports("Crop", role="selects")
def crop(x: Value, other: Value, *, axis: int, offsets: Integers) -> Value:
    """To the other's sizes, from `axis` on."""
    count = x.rank - (axis := builder.axis_of(x, axis))
    starts = (0,) * axis + (offsets if len(offsets) > 1 else (offsets or (0,)) * count)
    return slicing.slice_of(
        x, builder.tensor(starts, INT32), builder.tensor(x.shape[:axis] + other.shape[axis:], INT32)
    )


@imports("Padding", role="pads")
def pad(
    x: Value,
    paddings: Value,
    fill: Value | None = None,
    *,
    mode: Literal["CONSTANT", "REFLECT", "SYMMETRIC", "EDGE"] = "CONSTANT",
) -> Value:
    if len(widths := builder.sizes(paddings)) != 2 * x.rank:
        raise ModelError(f"{len(widths)} widths are given for {x.rank} axes")
    return builder.pad(x, widths[::2], widths[1::2], fill and builder.cast(fill, x.dtype), _PAD_MODES[mode])


@imports("Fill")
def fill(shape: Value, element: Value) -> Value:
    return builder.full(slicing.extents(shape), element)


@imports("ZerosLike")
def zeros_like(x: Value) -> Value:
    return builder.full(x.shape, 0, x.dtype)


@imports("BroadcastTo")
def broadcast_to(x: Value, shape: Value) -> Value:
    """Both ways, as ONNX's Expand."""
    return builder.expand(x, slicing.extents(shape))


@imports("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return indexing.tile(x, slicing.extents(repeats))


imports("Range")(indexing.arithmetic_range)
imports("Reverse")(slicing.reverse)


@imports("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    return indexing.reverse_sequences(x, lengths, time_axis, batch_axis)


@imports("DepthToSpace", role="selects")
def depth_to_space(x: Value, *, block_size: int, mode: Literal["DCR", "CRD"], layout: Layout) -> Value:
    picture = windows.depth_to_space(
        convert(x, layout=layout, destination="NHWC"), block_size, channels_outermost=mode == "CRD"
    )
    return convert(picture, layout="NHWC", destination=layout)


@imports("SpaceToDepth", role="selects")
def space_to_depth(x: Value, *, block_size: int, mode: Literal["DCR", "CRD"], layout: Layout) -> Value:
    picture = windows.space_to_depth(
        convert(x, layout=layout, destination="NHWC"), block_size, channels_outermost=mode == "CRD"
    )
    return convert(picture, layout="NHWC", destination=layout)


@imports("SpaceToBatchND", stored=("block", "padding"))
def space_to_batch(x: Value, block: Value, paddings: Value, *, layout: Layout) -> Value:
    picture = batch_blocks.space_to_batch(convert(x, layout=layout, destination="NHWC"), block, paddings)
    return convert(picture, layout="NHWC", destination=layout)


@imports("BatchToSpaceND", stored=("block", "padding"))
def batch_to_space(x: Value, block: Value, crops: Value, *, layout: Layout) -> Value:
    picture = batch_blocks.batch_to_space(convert(x, layout=layout, destination="NHWC"), block, crops)
    return convert(picture, layout="NHWC", destination=layout)

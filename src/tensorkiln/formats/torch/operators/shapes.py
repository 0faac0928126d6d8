"""Views, and other operators that only move elements."""

from collections.abc import Sequence
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import indexing, windows
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.torch.operands import Integer, Integers, Number, per_axis, shape_of, size_of, typed
from tensorkiln.formats.torch.table import aten
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.layout import inverse
from tensorkiln.ir.symbols import LARGEST_EXTENT, Size
from tensorkiln.ir.types import INT64, DType
from tensorkiln.ops.movement import PadMode, replace_axis

_PADDINGS: dict[str, PadMode] = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
Order = Sequence[int] | None
"""The axes of `x` from the outermost in PyTorch's memory. The reader adds it."""


@aten("alias detach lift_fresh resolve_conj resolve_neg positive", shares="reshaped view", role="selects")
@aten("clone alias_copy detach_copy lift_fresh_copy", role="selects")
@aten("contiguous", shares="itself if unchanged", role="selects")
def identity(x: Value) -> Value:
    return x


@aten("to type_as", shares="itself if unchanged")
@aten("_to_copy")
def converted(x: Value, dtype: DType, other: Value | None = None, copy: bool = False) -> Value:
    return typed(x, dtype)


@aten("prims.convert_element_type")
def converted_primitive(a: Value, dtype: DType) -> Value:
    return typed(a, dtype)


@aten("view.dtype", shares="reshaped view")
def reinterpreted(x: Value, dtype: DType) -> Value:
    if x.dtype.itemsize != dtype.itemsize or x.dtype.itemsize < 4:
        raise UnsupportedError(f"a view of {x.dtype} as a narrow type or one of another width")
    return builder.bitcast(x, dtype)


@aten("view", shares="reshaped view", role="selects")
@aten("_unsafe_view view_copy", role="selects")
def view(x: Value, size: Integers) -> Value:
    return builder.reshape(x, shape_of(size))


@aten("reshape", shares="view if possible", role="selects")
def reshape(x: Value, shape: Integers) -> Value:
    return view(x, shape)


@aten("reshape_as view_as", shares="view if possible", role="selects")
def reshape_as(x: Value, other: Value) -> Value:
    return builder.reshape(x, other.shape)


@aten("flatten ravel", shares="view if possible", role="selects")
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    first, last = builder.axes_of(max(x.rank, 1), (start_dim, end_dim))
    return builder.reshape(x, (*x.shape[:first], symbols.product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@aten("unflatten", shares="reshaped view", role="selects")
def unflatten(x: Value, dim: int, sizes: Integers) -> Value:
    axis, parts = builder.axis_of(x, dim), shape_of(sizes)
    known = symbols.product(part for part in parts if part != -1)
    return builder.reshape(x, replace_axis(x.shape, axis, *(x.shape[axis] // known if n == -1 else n for n in parts)))


@aten("unsqueeze", shares="reshaped view", role="selects")
@aten("unsqueeze_copy")
def unsqueeze(x: Value, dim: int) -> Value:
    return builder.unsqueeze(x, dim)


@aten("squeeze", shares="reshaped view", role="selects")
@aten("squeeze_copy")
def squeeze(x: Value, dim: int | Sequence[int] | None = None) -> Value:
    """An open size stays, since PyTorch has traced the rest of the program for one that is not 1."""
    axes = range(x.rank) if dim is None or not x.rank else builder.axes_of(x, dim)
    return builder.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


@aten("permute", shares="view", role="selects")
@aten("permute_copy")
def permute(x: Value, dims: Sequence[int]) -> Value:
    return builder.transpose(x, builder.axes_of(x, dims))


@aten("transpose swapdims mT", shares="view", role="selects")
@aten("transpose_copy")
def transpose(x: Value, dim0: int = -1, dim1: int = -2) -> Value:
    a, b = builder.axes_of(x, (dim0, dim1)) if x.rank else (0, 0)
    return builder.transpose(x, [b if axis == a else a if axis == b else axis for axis in range(x.rank)])


@aten("swapaxes", shares="view", role="selects")
def swapaxes(x: Value, axis0: int, axis1: int) -> Value:
    return transpose(x, axis0, axis1)


@aten("t numpy_T", shares="view", role="selects")
@aten("t_copy")
def reversed_axes(x: Value) -> Value:
    return builder.transpose(x, range(x.rank)[::-1])


@aten("movedim moveaxis", shares="view", role="selects")
def movedim(x: Value, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    moved = dict(zip(builder.axes_of(x, destination), builder.axes_of(x, source), strict=True)) if x.rank else {}
    rest = (axis for axis in range(x.rank) if axis not in moved.values())
    return builder.transpose(x, [moved[axis] if axis in moved else next(rest) for axis in range(x.rank)])


@aten("expand broadcast_to", shares="view")
@aten("expand_copy")
def expand(x: Value, size: Integers, implicit: bool = False) -> Value:
    return builder.expand(x, [1 if extent == -1 else extent for extent in shape_of(size)])


@aten("expand_as", shares="view")
def expand_as(x: Value, other: Value) -> Value:
    return builder.expand(x, other.shape)


@aten("broadcast_tensors", shares="view")
def broadcast_tensors(tensors: Sequence[Value]) -> list[Value]:
    aligned = builder.active().broadcast(tensors)
    shape = [next((n for n in sizes if n != 1), 1) for sizes in zip(*(x.shape for x in aligned), strict=True)]
    return [builder.expand(x, shape) for x in aligned]


@aten("meshgrid", shares="view")
def meshgrid(tensors: Sequence[Value], indexing: Literal["ij", "xy"] = "ij") -> list[Value]:
    axes = list(range(len(tensors)))
    axes[:2] = axes[:2][::-1] if indexing == "xy" else axes[:2]
    return broadcast_tensors([builder.along(x, axis, len(axes)) for x, axis in zip(tensors, axes, strict=True)])


def slice_of(x: Value, dim: int, start: Integer | None, end: Integer | None, step: Integer) -> tuple[Size, Size, Size]:
    stop = LARGEST_EXTENT if end is None else size_of(end)
    return builder.slice_range(x.shape[builder.axis_of(x, dim)], size_of(start or 0), stop, size_of(step))


@aten("slice", shares="view")
@aten("slice_copy")
def sliced(
    x: Value, dim: int = 0, start: Integer | None = None, end: Integer | None = None, step: Integer = 1
) -> Value:
    return builder.take_ranges(x, {dim: slice_of(x, dim, start, end, step)})


def position_of(x: Value, dim: int, index: Integer) -> Size:
    position = size_of(index)
    return position + symbols.less(position, 0) * x.shape[builder.axis_of(x, dim)]


@aten("narrow", shares="view")
@aten("narrow_copy")
def narrow(x: Value, dim: int, start: Integer, length: Integer) -> Value:
    return builder.narrow(x, dim, position_of(x, dim, start), size_of(length))


@aten("select", shares="view")
@aten("select_copy")
def select(x: Value, dim: int, index: Integer) -> Value:
    return builder.pick(x, dim, position_of(x, dim, index))


@aten("split_with_sizes", shares="view")
@aten("split_with_sizes_copy unsafe_split_with_sizes")
def split_with_sizes(x: Value, split_sizes: Integers, dim: int = 0) -> list[Value]:
    return builder.split(x, dim, shape_of(split_sizes))


def _in_parts(x: Value, dim: int, each: Size, count: int) -> list[Value]:
    """The last takes what is left."""
    builder.active().unrolled(count)
    return builder.split(x, dim, [*[each] * (count - 1), x.shape[dim] - each * (count - 1)])


@aten("split", shares="view")
@aten("split_copy unsafe_split")
def split(x: Value, split_size: Integer | Integers, count: int, dim: int = 0) -> list[Value]:
    if isinstance(split_size, Sequence):
        return split_with_sizes(x, split_size, dim)
    return _in_parts(x, dim, size_of(split_size), count)


@aten("chunk", shares="view")
@aten("unsafe_chunk")
def chunk(x: Value, chunks: int, count: int, dim: int = 0) -> list[Value]:
    return _in_parts(x, dim, symbols.ceiling_quotient(x.shape[dim], chunks), count)


@aten("tensor_split", shares="view")
def tensor_split(
    x: Value,
    count: int,
    sections: int = 0,
    indices: Integers = (),
    tensor_indices_or_sections: Value | None = None,
    dim: int = 0,
) -> list[Value]:
    if given := tensor_indices_or_sections:
        sections, indices = (0, unbind(given, count - 1)) if given.rank else (count, ())
    if sections:
        places = builder.active().unrolled(sections)
        return builder.split(x, dim, [(x.shape[dim] + sections - 1 - place) // sections for place in places])
    return [sliced(x, dim, start, end) for start, end in zip((0, *indices), (*indices, None), strict=True)]


@aten("unbind", shares="view")
@aten("unbind_copy")
def unbind(x: Value, count: int, dim: int = 0) -> list[Value]:
    builder.active().equal(x.shape[dim], count, "the size that is unbound and the number of results")
    return [builder.pick(x, dim, place) for place in range(count)]


@aten("diagonal", shares="view")
@aten("diagonal_copy")
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = movedim(x, (dim1, dim2), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    steps = builder.iota(symbols.maximum(symbols.minimum(x.shape[-2] - row, x.shape[-1] - column), 0))
    return builder.gather(x, [steps + row, steps + column], -2)


@aten("unfold", shares="view")
@aten("unfold_copy")
def unfold(x: Value, dimension: int, size: int, step: int) -> Value:
    if not x.rank:
        return builder.narrow(builder.reshape(x, (1,)), 0, 0, size)
    return indexing.unfold(x, dimension, size, step)


def _known(order: Order) -> Sequence[int]:
    if order is None:
        raise UnsupportedError("the strides of a tensor that does not fill its memory")
    return order


@aten("as_strided", shares="view")
@aten("as_strided_copy")
def as_strided(
    x: Value, size: Integers, stride: Integers, order: Order, storage_offset: Integer | None = None
) -> Value:
    memory, shape, strides = builder.transpose(x, _known(order)), shape_of(size), shape_of(stride)
    axes = sorted(range(len(shape)), key=lambda axis: -symbols.lower_bound(strides[axis]))
    steps = [symbols.product(shape[inner] for inner in axes[place + 1 :]) for place in range(len(axes))]
    is_dense = all(shape[axis] == 1 or strides[axis] == step for axis, step in zip(axes, steps, strict=True))
    if is_dense and not storage_offset and symbols.product(shape) == x.tensor.count:
        return builder.transpose(builder.reshape(memory, [shape[a] for a in axes]), inverse(tuple(axes)))
    positions = builder.tensor(size_of(storage_offset or 0), INT64)
    for steps_along, each in zip(indexing.coordinates(shape, len(shape)), strides, strict=True):
        positions = positions + steps_along * each
    return builder.gather(flatten(memory), positions)


@aten("resize", shares="view")
def resized(x: Value, size: Integers, order: Order) -> Value:
    memory, shape = flatten(builder.transpose(x, _known(order))), shape_of(size)
    return builder.reshape(builder.pad(memory, (0,), (symbols.product(shape) - x.tensor.count,)), shape)


@aten("sym_stride.int")
def stride_along(x: Value, dim: int, order: Order) -> Value:
    inner = _known(order)[_known(order).index(builder.axis_of(x, dim)) + 1 :]
    return builder.tensor(symbols.product(x.shape[axis] for axis in inner), INT64)


@aten("sym_is_contiguous")
def is_contiguous(x: Value, order: Order, memory_format: Literal[1] = 1) -> Value:
    long = [axis for axis in _known(order) if x.shape[axis] != 1]
    return builder.tensor(long == sorted(long))


@aten("sym_storage_offset")
def storage_offset(x: Value, order: Order) -> Value:
    _known(order)
    return builder.tensor(0, INT64)


@aten("cat concat concatenate")
def cat(tensors: Sequence[Value], dtype: DType, dim: int = 0) -> Value:
    """An empty vector may stand beside tensors of any rank."""
    parts = [x for x in tensors if x.shape != (0,)]
    common = tensors[0].dtype if len({x.dtype for x in tensors}) == 1 else dtype
    return builder.concat([typed(x, common) for x in parts], dim) if parts else tensors[0]


@aten("stack")
def stack(tensors: Sequence[Value], dtype: DType, dim: int = 0) -> Value:
    return builder.stack([typed(x, dtype) for x in tensors], dim)


def _of_rank(x: Value, rank: int) -> Value:
    return builder.reshape(x, (1,) * (rank - x.rank) + x.shape)


@aten("atleast_1d.default", shares="reshaped view")
def at_least_a_vector(x: Value) -> Value:
    return _of_rank(x, 1)


@aten("atleast_2d.default", shares="reshaped view")
def at_least_a_matrix(x: Value) -> Value:
    return _of_rank(x, 2)


@aten("hstack")
def hstack(tensors: Sequence[Value], dtype: DType) -> Value:
    return cat([_of_rank(x, 1) for x in tensors], dtype, int(tensors[0].rank > 1))


@aten("vstack row_stack")
def vstack(tensors: Sequence[Value], dtype: DType) -> Value:
    return cat([_of_rank(x, 2) for x in tensors], dtype)


@aten("repeat")
def repeat(x: Value, repeats: Integers) -> Value:
    return indexing.tile(_of_rank(x, len(repeats)), shape_of(repeats))


@aten("tile")
def tile(x: Value, dims: Integers) -> Value:
    return repeat(x, (1,) * (x.rank - len(dims)) + tuple(dims))


@aten("flip")
def flip(x: Value, dims: Sequence[int]) -> Value:
    for axis in dims if x.rank else ():
        x = builder.flip(x, axis)
    return x


@aten("roll")
def roll(x: Value, shifts: Integers, dims: Sequence[int] = ()) -> Value:
    if not dims:
        return builder.reshape(roll(flatten(x), shifts, [0]), x.shape)
    for shift, axis in zip(shape_of(shifts), dims, strict=True) if x.rank else ():
        moved = shift % symbols.maximum(extent := x.shape[axis], 1)
        x = builder.concat(builder.split(x, axis, [extent - moved, moved])[::-1], axis)
    return x


@aten("pad constant_pad_nd", role="pads")
def padded(
    x: Value,
    pad: Integers,
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    value: Number | None = None,
) -> Value:
    """The widths start at the last axis. A negative one crops, after the other end has been padded."""
    widths, zeros = shape_of(pad), (0,) * (x.rank - len(pad) // 2)
    before, after = zeros + widths[::2][::-1], zeros + widths[1::2][::-1]
    if mode in ("constant", "circular"):
        return builder.pad(x, before, after, typed(value or 0, x.dtype), _PADDINGS[mode])
    for keep in (symbols.maximum, symbols.minimum):
        front, back = (tuple(keep(width, 0) for width in side) for side in (before, after))
        x = builder.pad(x, front, back, None, _PADDINGS[mode])
    return x


@aten("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(x: Value, padding: Integers) -> Value:
    return padded(x, padding, "reflect")


@aten("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(x: Value, padding: Integers) -> Value:
    return padded(x, padding, "replicate")


def _pictures(x: Value, block: Integer, *, to_space: bool) -> Value:
    images = builder.channels_last(builder.reshape(x, (symbols.product(x.shape[:-3]), *x.shape[-3:])))
    move = windows.depth_to_space if to_space else windows.space_to_depth
    result = builder.channels_first(move(images, *per_axis([block], 1), channels_outermost=True))
    return builder.reshape(result, (*x.shape[:-3], *result.shape[1:]))


@aten("pixel_shuffle")
def pixel_shuffle(x: Value, upscale_factor: int) -> Value:
    return _pictures(x, upscale_factor, to_space=True)


@aten("pixel_unshuffle")
def pixel_unshuffle(x: Value, downscale_factor: int) -> Value:
    return _pictures(x, downscale_factor, to_space=False)


@aten("channel_shuffle native_channel_shuffle")
def channel_shuffle(x: Value, groups: int) -> Value:
    return builder.reshape(transpose(unflatten(x, 1, (groups, -1)), 1, 2), x.shape)

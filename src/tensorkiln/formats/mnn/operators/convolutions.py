"""Convolutions, pools and products."""

from dataclasses import dataclass, replace
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import activations, windows
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.importer import Attributes
from tensorkiln.formats.mnn.table import Integers, Layout, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32
from tensorkiln.ops.roles import Weighted
from tensorkiln.ops.windows import Window

PadMode = Literal["CAFFE", "VALID", "SAME"]
PoolType = Literal["MAXPOOL", "AVEPOOL"]
_CONVOLUTION = Weighted("convolution", 0, 1, data_axis=1, takes_bias=True)


def as_picture(x: Value, layout: Layout) -> Value:
    """[batch, height, width, channels]. A tensor of fewer axes lacks the width, and then the height."""
    if not 2 <= x.rank <= 4:
        raise ModelError(f"{x.type} is no picture")
    x = x if layout == "NHWC" else builder.channels_last(x)
    return builder.reshape(x, (*x.shape[:-1], *(1,) * (4 - x.rank), x.shape[-1]))


def like_source(picture: Value, source: Value, layout: Layout) -> Value:
    """With the axes and the layout of the tensor that it was computed from."""
    x = builder.squeeze(picture, range(source.rank - 1, picture.rank - 1))
    return x if layout == "NHWC" else builder.channels_first(x)


@dataclass(frozen=True, kw_only=True)
class _Sliding(Attributes):
    pad_x: int
    pad_y: int
    stride_x: int
    stride_y: int
    pad_mode: PadMode
    pads: Integers
    layout: Layout

    def window(self, picture: Value, taps: Integers, dilations: Integers = ()) -> Window:
        """`pads` has the widths before each axis and then those after, or only the two of the height."""
        window = windows.window_over(picture.shape, self.pad_mode, taps, (self.stride_y, self.stride_x), dilations)
        if self.pad_mode != "CAFFE":
            return window
        pads = (self.pads[0], 0, self.pads[1], 0) if len(self.pads) == 2 else self.pads or (self.pad_y, self.pad_x) * 2
        if len(pads) != 4 or min(pads) < 0:
            raise UnsupportedError(f"the padding {pads}")
        return replace(window, before=pads[:2], after=pads[2:])


@dataclass(frozen=True, kw_only=True)
class _Convolving(_Sliding):
    dilate_x: int
    dilate_y: int
    group: int
    relu: bool
    relu6: bool
    out_pads: Integers

    def start(self, x: Value, weights: Value) -> tuple[Value, Window]:
        if x.dtype != FLOAT32:
            raise UnsupportedError(f"data of {x.dtype}, whose scale the file does not have")
        picture = as_picture(x, self.layout)
        return picture, self.window(picture, builder.fixed(weights.shape[2:]), (self.dilate_y, self.dilate_x))

    def finish(self, picture: Value, x: Value) -> Value:
        picture = builder.clip(picture, 0, 6) if self.relu6 else activations.relu(picture) if self.relu else picture
        return like_source(picture, x, self.layout)


def _without_width(picture: Value, filters: Value, window: Window) -> tuple[Value, Value, Window]:
    """MNN writes a convolution of one axis as one of two, whose second has nothing to do."""
    if (picture.shape[2], window.taps[1], window.before[1], window.after[1]) != (1, 1, 0, 0):
        return picture, filters, window
    return builder.squeeze(picture, 2), builder.squeeze(filters, 1), Window(*(x[:1] for x in vars(window).values()))


def _with_width(result: Value) -> Value:
    return result if result.rank == 4 else builder.unsqueeze(result, 2)


@imports("Convolution ConvolutionDepthwise", role=_CONVOLUTION)
def convolution(x: Value, weights: Value, bias: Value | None = None, *, sliding: _Convolving) -> Value:
    """Of single pixels, it is a product."""
    picture, window = sliding.start(x, weights)
    channels, depth = builder.fixed((picture.shape[-1], weights.shape[1]))
    if not depth or channels % depth or sliding.group not in (1, channels // depth) or any(sliding.out_pads):
        raise ModelError(f"{weights.type} in {sliding.group} groups does not fit {x.type}")
    if picture.shape[1:3] == window.taps == (1, 1) and channels == depth and not window.is_padded:
        product = builder.matmul(builder.flatten(picture, 1), builder.transpose(builder.flatten(weights, 1), (1, 0)))
        result = builder.unsqueeze(product if bias is None else product + builder.reshape(bias, (-1,)), (1, 2))
    else:
        operands = _without_width(picture, builder.transpose(weights, (2, 3, 1, 0)), window)
        result = _with_width(windows.conv(*operands, channels // depth, bias))
    return sliding.finish(result, x)


@imports("Deconvolution", role=Weighted("stored", 1, 0))
def deconvolution(
    x: Value, weights: Value, bias: Value | None = None, shape: Value | None = None, *, sliding: _Convolving
) -> Value:
    """The weights are [inputs, outputs of a group, *taps], and the `shape` has its channels last."""
    picture, window = sliding.start(x, weights)
    groups, spatial, (inputs, outputs, *taps) = max(sliding.group, 1), picture.shape[1:3], weights.shape
    extents = windows.transposed_extents(window, spatial)
    if sliding.pad_mode == "SAME" or shape:
        sizes = builder.sizes(shape)[1:3] if shape else [n * s for n, s in zip(spatial, window.strides, strict=True)]
        excess = tuple(full - size for full, size in zip(extents, sizes, strict=True))
        halves = windows.halves(tuple(symbols.maximum(each, 0) for each in excess))[0]
        before = halves if sliding.pad_mode == "SAME" else window.before
        window = replace(window, before=before, after=tuple(a - b for a, b in zip(excess, before, strict=True)))
    else:
        more = (*sliding.out_pads, 0, 0)
        window = replace(window, after=(window.after[0] - more[0], window.after[1] - more[1]))
    grouped = builder.transpose(builder.reshape(weights, (groups, inputs // groups, outputs, *taps)), (3, 4, 1, 0, 2))
    filters = builder.reshape(grouped, (*taps, inputs // groups, groups * outputs))
    return sliding.finish(
        _with_width(windows.conv_transpose(*_without_width(picture, filters, window), groups, bias)), x
    )


@imports("DeconvolutionDepthwise", role=Weighted("stored", 0, 1))
def depthwise_deconvolution(
    x: Value, weights: Value, bias: Value | None = None, shape: Value | None = None, *, sliding: _Convolving
) -> Value:
    return deconvolution(x, weights, bias, shape, sliding=replace(sliding, group=builder.fixed(weights.shape)[0]))


def _pooled(x: Value, type: PoolType, window: Window | None, counted: Window | None = None) -> Value:
    """Without a window, of all positions."""
    axes = range(1, x.rank - 1)
    is_whole = window is None or (window.taps == x.shape[1:-1] and window.positions(window.taps) == (1,) * len(axes))
    if type == "MAXPOOL":
        return windows.max_pool(x, window) if window else builder.reduce("maximum", x, axes)
    if window and (not is_whole or any(width != 0 for width in window.before) or (counted and counted.is_padded)):
        return windows.average_pool(x, window, counted)
    return builder.mean(x, axes)


@imports("Pooling PoolInt8")
def pooling(
    x: Value,
    *,
    sliding: _Sliding,
    is_global: bool,
    kernel_x: int,
    kernel_y: int,
    type: PoolType,
    ceil: bool,
    count_type: Literal["DEFAULT", "INCLUDE_PADDING", "EXCLUDE_PADDING"],
) -> Value:
    """A window is cut to the padded input. By default only Caffe's padding counts, which has no `pads`."""
    picture, declared, window = as_picture(x, sliding.layout), None, None
    if not is_global:
        declared = sliding.window(picture, (kernel_y, kernel_x))
        padded = map(sum, zip(declared.before, picture.shape[1:3], declared.after, strict=True))
        fits = builder.active().decide
        taps = [
            k if fits(symbols.less_equal(k, n), likely=True) else n for k, n in zip(declared.taps, padded, strict=True)
        ]
        declared = replace(declared, taps=builder.fixed(taps))
        window = windows.overhanging(declared) if ceil and sliding.pad_mode == "CAFFE" else declared
    is_caffe = sliding.pad_mode == "CAFFE" and not sliding.pads
    counted = declared if count_type == "INCLUDE_PADDING" or (count_type == "DEFAULT" and is_caffe) else None
    if type == "MAXPOOL" or x.dtype == FLOAT32:
        return like_source(_pooled(picture, type, window, counted), x, sliding.layout)
    mean = _pooled(builder.cast(picture, FLOAT32), type, window, counted)
    return like_source(builder.quantize(mean, builder.tensor(1.0), builder.tensor(0, x.dtype)), x, sliding.layout)


@imports("Pooling3D")
def pooling_of_any_rank(
    x: Value,
    *,
    strides: Integers,
    kernels: Integers,
    pads: Integers,
    type: PoolType,
    pad_mode: PadMode,
    is_global: bool,
    layout: Literal["NCHW", "NC4HW4"],
) -> Value:
    x = builder.channels_last(x)
    window = None if is_global else windows.window_over(x.shape, pad_mode, kernels, strides)
    if window and pad_mode == "CAFFE" and pads:
        window = replace(window, before=pads[: len(kernels)], after=pads[-len(kernels) :])
    return builder.channels_first(_pooled(x, type, window))


@imports("InnerProduct", role=Weighted("stored", 0, 1))
def inner_product(x: Value, weights: Value, bias: Value | None = None, *, axis: Literal[0, 1]) -> Value:
    """The axis is always 1, but some files leave it out."""
    return matmul(builder.flatten(x, 1), weights, bias, transpose_b=True)


@imports("MatMul BatchMatMul", role=Weighted("product", -1, -2, takes_bias=True), mixes=True)
def matmul(
    a: Value, b: Value, bias: Value | None = None, *, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    a, b = (
        builder.move_axis(x, -1, -2) if flag and x.rank > 1 else x for x, flag in ((a, transpose_a), (b, transpose_b))
    )
    return builder.matmul(a, b) if bias is None else builder.matmul(a, b) + bias

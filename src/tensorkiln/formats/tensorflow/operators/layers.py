"""Products, convolutions, pools and normalisations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from tensorkiln import builder
from tensorkiln.composites import normalization, windows
from tensorkiln.composites.einsum import einsum as contract
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.importer import Attributes
from tensorkiln.formats.tensorflow.dtypes import dtype_of
from tensorkiln.formats.tensorflow.table import OWN, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import INT64, is_float
from tensorkiln.ops.windows import Window

Integers = tuple[int, ...]
Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True)
class Layout(Attributes):
    data_format: Literal["NHWC", "NCHW", "NDHWC", "NCDHW"] = "NHWC"

    @property
    def channel_axis(self) -> int:
        return 1 if self.data_format.startswith("NC") else -1

    def channels_last(self, x: Value, layer: Callable[[Value], Value]) -> Value:
        """Applies a layer that takes and gives the channels last."""
        return builder.move_axis(layer(builder.move_axis(x, self.channel_axis, -1)), -1, self.channel_axis)

    def ordered(self, items: Sequence[Item]) -> tuple[Item, ...]:
        """One for each axis, with the channels' last."""
        return (*items[:1], *items[2:], *items[1:2]) if self.channel_axis == 1 else tuple(items)

    def spatial(self, name: str, numbers: Integers, neutral: int = 1) -> Integers:
        batch, *spatial, channels = self.ordered(numbers)
        if (batch, channels) != (neutral, neutral):
            raise UnsupportedError(f"{name}={numbers}, which reaches across the batch or the channels")
        return tuple(spatial)


@dataclass(frozen=True, kw_only=True)
class Sliding(Layout):
    padding: Literal["SAME", "VALID", "EXPLICIT"]
    strides: Integers
    dilations: Integers = ()
    explicit_paddings: Integers = ()

    def window(self, shape: Shape, taps: Shape) -> Window:
        """The shape has the channels last."""
        dilations = self.spatial("dilations", self.dilations) if self.dilations else ()
        window = windows.window_over(shape, self.padding, taps, self.spatial("strides", self.strides), dilations)
        if self.padding != "EXPLICIT":
            return window
        before, after = (self.spatial("explicit_paddings", self.explicit_paddings[end::2], 0) for end in (0, 1))
        return replace(window, before=before, after=after)


def _real(x: Value) -> Value:
    if not is_float(x.dtype):
        raise UnsupportedError(f"operands of {x.dtype}")
    return x


def _product(a: Value, b: Value, transpose_a: bool, transpose_b: bool) -> Value:
    if a.dtype.itemsize < 4 and not is_float(a.dtype):
        raise UnsupportedError(f"a product of {a.dtype}")
    return builder.matmul(
        *(builder.move_axis(x, -2, -1 if swap else -2) for x, swap in ((a, transpose_a), (b, transpose_b)))
    )


@imports("MatMul")
def matmul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    return _product(a, b, transpose_a, transpose_b)


@imports("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def batch_matmul(a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False, Tout: str | None = None) -> Value:
    a, b = (builder.cast(x, dtype_of(Tout)) if Tout else x for x in (a, b))
    return _product(a, b, adj_x, adj_y)


@imports("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    return contract(equation, operands)


@imports("BiasAdd BiasAddV1")
def add_bias(x: Value, bias: Value, *, layout: Layout) -> Value:
    return x + builder.along(bias, layout.channel_axis, x.rank)


@imports(OWN + "GroupedFilter")
def grouped_filter(weights: Value) -> Value:
    """A depthwise convolution's weights, as those of a convolution with a group for each channel."""
    height, width, channels, multiplier = weights.shape
    return builder.reshape(weights, (height, width, 1, channels * multiplier))


@imports("Conv2D Conv3D DepthwiseConv2dNative")
def conv(x: Value, weights: Value, *, sliding: Sliding) -> Value:
    def layer(x: Value) -> Value:
        [depth] = builder.fixed(weights.shape[-2])
        groups = builder.fixed(x.shape[-1])[0] // depth if _may_be_grouped(x, depth) else 1
        return windows.conv(_real(x), weights, sliding.window(x.shape, weights.shape[:-2]), groups)

    return sliding.channels_last(x, layer)


def _may_be_grouped(x: Value, depth: int) -> bool:
    """A number of channels that is open is first taken to be the weights'."""
    return not builder.active().decide(symbols.equal(x.shape[-1], depth), likely=True)


@imports("Conv2DBackpropInput Conv3DBackpropInputV2")
def conv_transpose(sizes: Value, weights: Value, x: Value, *, sliding: Sliding) -> Value:
    """The sizes may be the spatial ones alone."""

    def layer(x: Value) -> Value:
        given = builder.sizes(sizes)
        shape = (x.shape[0], *given, weights.shape[-2]) if len(given) == x.rank - 2 else sliding.ordered(given)
        if builder.active().decide(1 - symbols.equal(shape[-1], weights.shape[-2]), likely=False):
            raise UnsupportedError("a transposed convolution in groups")
        window = sliding.window(shape, weights.shape[:-2])
        builder.active().same_shape(window.positions(shape[1:-1]), x.shape[1:-1], "the input and what the sizes give")
        return windows.conv_transpose_to(shape, _real(x), builder.move_axis(weights, -2, -1), window)

    return sliding.channels_last(x, layer)


@imports("MaxPool MaxPool3D")
def max_pool(x: Value, *, ksize: Integers, sliding: Sliding) -> Value:
    taps = sliding.spatial("ksize", ksize)
    return sliding.channels_last(x, lambda x: windows.max_pool(x, sliding.window(x.shape, taps)))


@imports("MaxPoolV2")
def max_pool_by_operands(
    x: Value, ksize: Value, strides: Value, *, padding: Literal["SAME", "VALID"], layout: Layout
) -> Value:
    sliding = Sliding(data_format=layout.data_format, padding=padding, strides=builder.fixed(strides))
    return max_pool(x, ksize=builder.fixed(ksize), sliding=sliding)


@imports("MaxPoolWithArgmax", results="output argmax")
def max_pool_with_positions(
    x: Value,
    *,
    ksize: Integers,
    strides: Integers,
    padding: Literal["SAME", "VALID"],
    Targmax: str = "int64",
    include_batch_in_index: bool = False,
) -> list[Value]:
    sliding = Sliding(padding=padding, strides=strides)
    window = sliding.window(x.shape, sliding.spatial("ksize", ksize))
    maxima, channels = windows.max_pool(x, window), x.shape[-1]
    positions = windows.positions_of_maxima(x, maxima, window) * channels + builder.iota(channels)
    if include_batch_in_index:
        positions += builder.along(builder.iota(x.shape[0]), 0, x.rank) * builder.tensor(
            symbols.product(x.shape[1:]), INT64
        )
    return [maxima, builder.cast(positions, dtype_of(Targmax))]


@imports("AvgPool AvgPool3D")
def average_pool(x: Value, *, ksize: Integers, sliding: Sliding) -> Value:
    taps = sliding.spatial("ksize", ksize)
    return sliding.channels_last(_real(x), lambda x: windows.mean_pool(x, sliding.window(x.shape, taps)))


def _in_blocks(move: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def importer(x: Value, *, block_size: int, layout: Layout) -> Value:
        if block_size < 1:
            raise ModelError(f"{x.type} has no blocks of size {block_size}")
        return layout.channels_last(x, lambda x: move(x, block_size))

    return importer


imports("SpaceToDepth")(_in_blocks(windows.space_to_depth))
imports("DepthToSpace")(_in_blocks(windows.depth_to_space))


@imports(
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    results="y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3",
    has_byproducts=True,
)
def batch_norm(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    is_training: bool = True,
    layout: Layout,
) -> list[Value]:
    """In training it takes the batch's own moments, and gives the running ones, whose variance is the unbiased one."""
    axis, used, given = builder.axis_of(x, layout.channel_axis), [mean, variance], [mean, variance]
    if is_training:
        others = [other for other in range(x.rank) if other != axis]
        count = symbols.product(x.shape[other] for other in others)
        used = [builder.squeeze(moment, others) for moment in normalization.moments(x, others)]
        latest, share = [used[0], used[1] * count / symbols.maximum(count - 1, 1)], exponential_avg_factor
        given = (
            latest if share == 1 else [old * (1 - share) + new * share for old, new in zip(given, latest, strict=True)]
        )
    scale, offset, mean, variance = (builder.along(vector, axis, x.rank) for vector in (scale, offset, *used))
    return [normalization.batch_norm(x, scale, offset, mean, variance, epsilon), *given]


@imports("BatchNormWithGlobalNormalization")
def early_batch_norm(
    x: Value,
    mean: Value,
    variance: Value,
    offset: Value,
    scale: Value,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Value:
    factor = scale if scale_after_normalization else builder.tensor(1, x.dtype)
    return normalization.batch_norm(x, factor, offset, mean, variance, variance_epsilon)


@imports("LRN")
def local_response_norm(
    x: Value, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Value:
    reach = min(depth_radius, symbols.upper_bound(x.shape[-1]))
    return normalization.local_response_norm(_real(x), -1, 2 * reach + 1, bias, alpha, beta)

"""Products, convolutions, pools and tables. Channels follow the batch, as in PyTorch."""

from tensorkiln import builder
from tensorkiln.composites import windows
from tensorkiln.composites.einsum import einsum as contract
from tensorkiln.composites.weights import packed
from tensorkiln.formats.native.table import entry
from tensorkiln.ir.graph import Value
from tensorkiln.ops.roles import Weighted
from tensorkiln.ops.windows import Window

Sizes = tuple[int, ...]


def _window(taps: Sizes, strides: Sizes, dilations: Sizes, padding: Sizes) -> Window:
    """`padding` has the widths before each axis, and then those after."""
    return Window(taps, strides, dilations, padding[: len(taps)], padding[len(taps) :])


@entry(role=Weighted("product", -1, -2))
def matmul(left: Value, right: Value) -> Value:
    return builder.matmul(left, right)


@entry(role=Weighted("product", 0, 1))
def linear(x: Value, weights: Value) -> Value:
    """The weights are [outputs, inputs], and may be of 16 bits beside float32 data."""
    return packed.linear(x, weights)


@entry()
def einsum(*operands: Value, equation: str) -> Value:
    return contract(equation, operands)


@entry(role=Weighted("stored", 0, -1, weights_at=0))
def gather(table: Value, indices: Value, *, axis: int = 0) -> Value:
    return builder.gather(table, indices, axis)


@entry(role=Weighted("convolution", 0, 1, data_axis=1, takes_bias=True))
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    strides: Sizes,
    dilations: Sizes,
    padding: Sizes,
    groups: int,
) -> Value:
    """The weights are [outputs, inputs of a group, *taps]."""
    window = _window(builder.fixed(weights.shape[2:]), strides, dilations, padding)
    filters = builder.transpose(weights, (*range(2, weights.rank), 1, 0))
    return builder.channels_first(windows.conv(builder.channels_last(x), filters, window, groups, bias))


@entry(role="selects")
def max_pool(x: Value, *, taps: Sizes, strides: Sizes, padding: Sizes) -> Value:
    window = _window(taps, strides, (1,) * len(taps), padding)
    return builder.channels_first(windows.max_pool(builder.channels_last(x), window))


@entry()
def average_pool(x: Value, *, taps: Sizes, strides: Sizes, padding: Sizes) -> Value:
    """The padding does not count."""
    window = _window(taps, strides, (1,) * len(taps), padding)
    return builder.channels_first(windows.average_pool(builder.channels_last(x), window))

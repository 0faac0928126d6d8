"""Pooling over windows and over whole images."""

from collections.abc import Callable
from typing import Literal

from tensorkiln import compose
from tensorkiln.compose import windows
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.table import imports
from tensorkiln.formats.onnx.windows import AutoPad, Integers, read_window
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import INT64
from tensorkiln.ops.indexing import Scatter
from tensorkiln.ops.windows import Window


def _rounded(window: Window, ceil_mode: int, auto_pad: AutoPad) -> Window:
    return windows.overhanging(window) if ceil_mode and not auto_pad.startswith("SAME") else window


def _column_major(positions: Value, spatial: Shape) -> Value:
    result = compose.tensor(0, INT64)
    for size in reversed(spatial):
        result, positions = result * size + positions % size, positions / size
    return result


@imports("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Integers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    dilations: Integers = (),
    pads: Integers = (),
    storage_order: Literal[0, 1] = 0,
    strides: Integers = (),
    output_count: int,
) -> list[Value]:
    spatial, data = x.shape[2:], compose.channels_last(x)
    window = _rounded(read_window(spatial, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode, auto_pad)
    maxima = windows.max_pool(data, window)
    if output_count == 1:
        return [compose.channels_first(maxima)]
    within = compose.channels_first(windows.positions_of_maxima(data, maxima, window))
    planes = compose.reshape(compose.iota(x.shape[0] * x.shape[1]), (*x.shape[:2], *(1,) * len(spatial)))
    indices = planes * symbols.product(spatial) + (_column_major(within, spatial) if storage_order else within)
    return [compose.channels_first(maxima), indices]


@imports("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Integers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    count_include_pad: Literal[0, 1] = 0,
    dilations: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    window = read_window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    counted = window if count_include_pad else None
    result = windows.average_pool(compose.channels_last(x), _rounded(window, ceil_mode, auto_pad), counted)
    return compose.channels_first(result)


def _norm(x: Value, p: float, total: Callable[[Value], Value]) -> Value:
    if p <= 0:
        raise ModelError(f"p must be positive, not {p}")
    wide = compose.widened(x)
    if p == 1:
        result = total(compose.absolute(wide))
    elif p == 2:
        result = compose.sqrt(total(wide * wide))
    else:
        result = compose.elementwise("power", total(compose.elementwise("power", compose.absolute(wide), p)), 1 / p)
    return compose.narrowed(result, x.dtype)


@imports("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Integers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    dilations: Integers = (),
    p: float = 2,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    window = _rounded(read_window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad), ceil_mode, auto_pad)
    return compose.channels_first(_norm(compose.channels_last(x), p, lambda terms: windows.sum_pool(terms, window)))


@imports("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return compose.mean(x, range(2, x.rank))


@imports("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return compose.reduce("maximum", x, range(2, x.rank))


@imports("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    return _norm(x, p, lambda terms: compose.reduce("add", terms, range(2, x.rank)))


@imports("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Integers,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    window = read_window(x.shape[2:], kernel_shape, strides, (), pads)
    axes = zip(windows.transposed_extents(window, x.shape[2:]), window.before, window.after, strict=True)
    shape = (*x.shape[:2], *(size - before - after for size, before, after in axes))
    if output_shape is not None:
        given = compose.sizes(output_shape)
        compose.builder().same_shape(given[:2], x.shape[:2], "the batch and channels of the input and the output")
        shape = (*x.shape[:2], *given[2:])
    zeros = compose.full((symbols.product(shape),), 0, x.dtype)
    return compose.reshape(compose.apply(Scatter(), zeros, x, indices), shape)

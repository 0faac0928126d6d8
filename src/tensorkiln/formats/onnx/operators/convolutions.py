"""Convolutions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import activations, sampling, windows
from tensorkiln.errors import ModelError
from tensorkiln.formats.importer import Attributes
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.formats.onnx.windows import AutoPad, Integers, per_axis, read_window
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT32
from tensorkiln.ops.windows import Window

_FUSED_ACTIVATIONS: Mapping[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Relu": activations.relu,
    "Tanh": builder.tanh,
    "Sigmoid": builder.sigmoid,
    "LeakyRelu": activations.leaky_relu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": activations.hard_swish,
    "Clip": builder.clip,
}


def _taps(weights: Value, kernel_shape: Integers) -> Integers:
    if kernel_shape:
        builder.active().same_shape(weights.shape[2:], kernel_shape, "the weights and kernel_shape")
    return kernel_shape or builder.fixed(weights.shape[2:])


def _taps_first(weights: Value) -> Value:
    return builder.transpose(weights, (*range(2, weights.rank), 1, 0))


def _groups(group: int) -> int:
    if group < 1:
        raise ModelError(f"there cannot be {group} groups")
    return group


@dataclass(frozen=True, kw_only=True)
class Sliding(Attributes):
    auto_pad: AutoPad = "NOTSET"
    dilations: Integers = ()
    group: int = 1
    kernel_shape: Integers = ()
    pads: Integers = ()
    strides: Integers = ()

    def window(self, spatial: symbols.Shape, weights: Value) -> Window:
        taps = _taps(weights, self.kernel_shape)
        return read_window(spatial, taps, self.strides, self.dilations, self.pads, self.auto_pad)


@imports("Conv")
def conv(x: Value, w: Value, b: Value | None = None, *, sliding: Sliding) -> Value:
    window = sliding.window(x.shape[2:], w)
    result = windows.conv(builder.channels_last(x), _taps_first(w), window, _groups(sliding.group), b)
    return builder.channels_first(result)


@imports("ConvInteger")
def conv_integer(
    x: Value, w: Value, x_zero_point: Value | None = None, w_zero_point: Value | None = None, *, sliding: Sliding
) -> Value:
    window = sliding.window(x.shape[2:], w)
    x_zero, w_zero = builder.tensor(x_zero_point or 0, x.dtype), builder.tensor(w_zero_point or 0, w.dtype)
    data, groups = builder.channels_last(x), _groups(sliding.group)
    return builder.channels_first(windows.integer_conv(data, x_zero, _taps_first(w), w_zero, window, groups))


@imports("QLinearConv")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    b: Value | None = None,
    *,
    sliding: Sliding,
) -> Value:
    window = sliding.window(x.shape[2:], w)
    x_scale, x_zero, y_scale, y_zero = (builder.reshape(v, ()) for v in (x_scale, x_zero_point, y_scale, y_zero_point))
    w_scale, w_zero = (builder.reshape(value, (-1,)) for value in (w_scale, w_zero_point))
    data = builder.dequantize(builder.channels_last(x), x_scale, x_zero)
    weights = builder.dequantize(_taps_first(w), w_scale, w_zero)
    bias = b and builder.dequantize(b, x_scale * w_scale, builder.tensor(0, INT32))
    result = windows.conv(data, weights, window, _groups(sliding.group), bias)
    return builder.channels_first(builder.quantize(result, y_scale, y_zero))


@imports("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    sliding: Sliding,
    output_padding: Integers = (),
    output_shape: Integers = (),
) -> Value:
    spatial, taps, auto_pad, group = x.shape[2:], _taps(w, sliding.kernel_shape), sliding.auto_pad, sliding.group
    window = read_window(spatial, taps, sliding.strides, sliding.dilations, () if auto_pad == "VALID" else sliding.pads)
    extra = per_axis(output_padding, len(spatial), 0, "output_padding")
    before, after = window.before, window.after
    if output_shape or auto_pad.startswith("SAME"):
        whole = [size + more for size, more in zip(windows.transposed_extents(window, spatial), extra, strict=True)]
        wanted = output_shape[2:] if len(output_shape) == x.rank else output_shape
        strided = [size * stride for size, stride in zip(spatial, window.strides, strict=True)]
        excess = [size - target for size, target in zip(whole, wanted or strided, strict=True)]
        cut = tuple(symbols.maximum(amount, 0) for amount in excess)
        before, after = windows.halves(cut, larger_first=auto_pad != "SAME_UPPER")
        if output_shape:
            after = tuple(amount - front for amount, front in zip(excess, before, strict=True))
    window = replace(window, before=before, after=tuple(back - more for back, more in zip(after, extra, strict=True)))
    depth, columns = w.shape[0] // _groups(group), w.shape[1]
    grouped = builder.transpose(builder.reshape(w, (group, depth, columns, *taps)), (*range(3, w.rank + 1), 1, 0, 2))
    weights = builder.reshape(grouped, (*taps, depth, group * columns))
    return builder.channels_first(windows.conv_transpose(builder.channels_last(x), weights, window, group, b))


@imports("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose_with_pads(
    x: Value,
    w: Value,
    given_pads: Value | None = None,
    b: Value | None = None,
    *,
    sliding: Sliding,
    output_padding: Integers = (),
) -> Value:
    padded = replace(sliding, pads=builder.fixed(given_pads)) if given_pads else sliding
    return conv_transpose(x, w, b, sliding=padded, output_padding=output_padding)


@imports("DeformConv")
def deformable_conv(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    offset_group: int = 1,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    window, rank = read_window(x.shape[2:], _taps(w, kernel_shape), strides, dilations, pads), x.rank - 2
    counts = window.positions(x.shape[2:])

    def by_tap(field: Value, parts: int) -> list[Value]:
        expected = (x.shape[0], _groups(offset_group) * symbols.product(window.taps) * parts, *counts)
        builder.active().same_shape(field.shape, expected, "the offsets or the mask and the result")
        shape = (x.shape[0], *counts, offset_group, *window.taps, parts)
        split = builder.move_axis(builder.reshape(builder.channels_last(builder.widened(field)), shape), rank + 1, -2)
        return [builder.pick(split, -1, part) for part in range(parts)]

    data, factors = builder.widened(builder.channels_last(x)), mask and by_tap(mask, 1)[0]
    result = sampling.deformable_conv(data, _taps_first(w), by_tap(offset, rank), factors, window, _groups(group), b)
    return builder.channels_first(builder.narrowed(result, x.dtype))


@imports("CausalConvWithState")
@imports("CausalConvWithState", domain=MICROSOFT)
def causal_conv_with_state(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
    ndim: Literal[1] = 1,
) -> list[Value]:
    batch, channels, length = x.shape
    window = read_window((length,), _taps(weight, ()), (), (dilation,), ())
    history = window.spans[0] - 1
    past = past_state or builder.full((batch, channels, history), 0, x.dtype)
    builder.active().equal(past.shape[-1], history, "the lengths of the state and of the kernel's history")
    whole = builder.concat([builder.channels_last(past), builder.channels_last(x)], 1)
    result = windows.conv(builder.widened(whole), _taps_first(weight), window, builder.active().fix(channels), bias)
    result = builder.narrowed(result if activation == "none" else activations.silu(result), x.dtype)
    return [builder.channels_first(result), builder.channels_first(builder.narrow(whole, 1, length, history))]


@imports("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: Literal["", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip"] = "",
    activation_params: tuple[float, ...] = (),
    sliding: Sliding,
) -> Value:
    window = sliding.window(x.shape[2:], w)
    result = windows.conv(builder.widened(builder.channels_last(x)), _taps_first(w), window, _groups(sliding.group), b)
    if z:
        result = result + builder.widened(builder.channels_last(z))
    return builder.channels_first(builder.narrowed(_FUSED_ACTIVATIONS[activation](result, *activation_params), x.dtype))


@imports("NhwcConv", domain=MICROSOFT)
def channels_last_conv(x: Value, w: Value, b: Value | None = None, *, sliding: Sliding) -> Value:
    """The weights have their input channels last too."""
    weights = builder.channels_first(w)
    window = sliding.window(x.shape[1:-1], weights)
    return windows.conv(x, _taps_first(weights), window, _groups(sliding.group), b)

"""Makes nodes of the numbers that layers hold in their own fields: weights, and the scales of int8 tensors.

Codes become floats at once, between explicit steps of quantising. The passes fuse those into integer kernels.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.mnn.compression import Weights, weights_and_bias
from tensorkiln.formats.mnn.flatbuffer import Table
from tensorkiln.formats.mnn.scope import Scope, Tensor
from tensorkiln.formats.mnn.tensors import External, shaped
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT8, INT32, Array
from tensorkiln.ops.unresolved import operator_of

CONVOLUTIONS = {
    **{name: name for name in ("Convolution", "ConvolutionDepthwise", "Deconvolution", "DeconvolutionDepthwise")},
    "ConvInt8": "Convolution",
    "DepthwiseConvInt8": "ConvolutionDepthwise",
}
"""Each with the operator that it is in real numbers."""
_WHOLE = 1e-3  # how near to a whole number a zero point comes, once a file has stored it as a minimum in float32


def weights_value(scope: Scope, weights: Weights, shape: tuple[int, ...]) -> Value:
    codes, scales, offsets = weights
    stored = shaped(codes, shape)
    if scales is None:
        return scope.stored(stored)
    runs = (shape[0], *[1] * (len(shape) - 1)) if scales.size == shape[0] else (scales.size, 1)
    codes = stored if scales.size == shape[0] else codes.reshape(scales.size, -1)
    offsets = np.zeros(scales.size) if offsets is None else offsets
    scales, offsets = scales.reshape(runs), offsets.reshape(runs)
    with np.errstate(all="ignore"):
        if (unused := (scales == 0) & (offsets == 0)).any():  # integer kernels want positive scales
            codes, scales = np.where(unused, 0, codes), np.where(unused, scales.max() or 1, scales)
        whole = np.rint(zeros := -offsets / scales)
        if ((np.abs(zeros - whole) < _WHOLE) & (np.abs(whole + 0.5) < 128)).all():
            real = scope("dequantize", codes, scales, whole.astype(INT8))
        else:
            real = scope("affine", codes, scales, offsets.astype(FLOAT32))
    return real if codes.shape == shape else scope("Reshape", real, dims=shape, layout="NCHW")


def _weights_shape(name: str, common: Table, count: int) -> tuple[int, ...]:
    """[outputs, inputs of a group, *taps], or [inputs, outputs of a group, *taps] for a transposed convolution."""
    outputs, taps = common["output_count"], (common["kernel_y"], common["kernel_x"])
    groups = outputs if name.endswith("Depthwise") else common["group"]
    if min(outputs, groups, *taps) < 1 or not count:
        raise ModelError(f"{count} weights do not fit {outputs} outputs in {groups} groups, and the taps {taps}")
    depth = count // (outputs * math.prod(taps))
    return (depth * groups, outputs // groups, *taps) if name.startswith("De") else (outputs, depth, *taps)


def _bias_value(scope: Scope, bias: Array, x: Tensor, weights: Weights) -> Value | Array | None:
    """Beside int8 data and weights, it joins the integer sums, unless that would be felt."""
    if not x.rounding or weights.scales is None or weights.scales.shape != bias.shape:
        return bias if bias.size else None
    with np.errstate(all="ignore"):
        steps = np.float32(x.rounding[0]) * weights.scales
        whole = np.rint(bias / steps)
    return scope("dequantize", whole.astype(INT32), steps, np.zeros((), INT32)) if (abs(whole) < 2**29).all() else bias


def _is_product(x: Tensor, common: Table) -> bool:
    """MNN's converter reshapes a product's rows to single pixels. The quantiser has more modes for products."""
    plain = Table(common.kind)
    if any(np.any(common[key] != plain[key]) for key in plain if key not in ("output_count", "pads", "out_pads")):
        return False
    source, is_channels_last = x.value.producer, x.layout == "NHWC"
    if source and source.operator.name == "ConvertTensor":
        is_channels_last = operator_of(source).attributes["layout"] == "NHWC"
        source = source.inputs[0].producer
    if not source or source.operator.name != "Reshape" or common["pads"].any() or common["out_pads"].any():
        return False
    given, attributes = source.inputs[1:], operator_of(source).attributes
    sizes = np.asarray(given[0].constant if given else attributes.get("dims")).ravel().tolist()
    is_turned = (attributes["layout"], attributes.get("order")) == ("NC4HW4", "NHWC")
    return not is_turned and len(sizes) == 4 and (sizes[1:3] if is_channels_last else sizes[2:]) == [1, 1]


def convolution(scope: Scope, kind: str, layer: Table, inputs: list[Tensor], external: External) -> Value:
    name, common = CONVOLUTIONS[kind], layer["common"]
    if not common or not inputs:
        raise ModelError("it has no input or no window")
    x, *rest = inputs
    attributes = {key: tuple(item.tolist()) if isinstance(item, np.ndarray) else item for key, item in common.items()}
    attributes["layout"] = x.layout
    for key in ("kernel_x", "kernel_y", "output_count", "has_output_shape"):
        del attributes[key]
    shape = [rest.pop().value] if common["has_output_shape"] and rest else []
    if kind != name:
        return _integer_convolution(scope, name, layer, x, attributes, external)
    if rest:
        return scope(name, x.value, *(y.value for y in rest), *[None] * (2 - len(rest)), *shape, **attributes)
    weights, bias = weights_and_bias(layer, external)
    sizes = _weights_shape(name, common, weights.elements.size)
    if name == "Convolution" and _is_product(x, common):
        rows, matrix = scope("Flatten", x.value, axis=1, end_axis=0), weights_value(scope, weights, sizes[:2])
        product = scope("MatMul", rows, matrix, _bias_value(scope, bias, x, weights), transpose_b=True)
        return scope("Unsqueeze", product, dims=(1, 2) if x.layout == "NHWC" else (2, 3))
    filters = weights_value(scope, weights, sizes)
    return scope(name, x.value, filters, _bias_value(scope, bias, x, weights), *shape, **attributes)


def _integer_convolution(
    scope: Scope, name: str, layer: Table, x: Tensor, attributes: dict[str, Any], external: External
) -> Value:
    """From codes to codes or floats. Either the sums have a scale for each channel, or each tensor has one."""
    if not (form := layer["integers"]):
        raise ModelError("it has no integer weights")
    weights, bias = weights_and_bias(layer, external)
    codes = form["weight"] if form["weight"].size else weights.elements
    shape, zero = _weights_shape(name, layer["common"], codes.size), np.array(form["zero_point"], INT8)
    if form["scale"].size:
        if not form["scale"].size == form["bias"].size == shape[0] or codes.dtype != INT8:
            raise ModelError(f"{form['scale'].size} scales and {form['bias'].size} biases do not fit {shape}")
        scale_in, scale_out, weights = 1.0, 1.0, Weights(codes, form["scale"])
        # The file's bias has both zero points in it, so the sums are those of the codes as they are.
        sums = form["bias"] + form["zero_point"] * codes.reshape(shape[0], -1).sum(1, dtype=int)
        term: Value | Array | None = scope("dequantize", sums.astype(INT32), form["scale"], np.zeros((), INT32))
        output_zero = 0
    elif layer["compressed"]:
        scale_in, scale_out = layer["compressed"]["scale_in"], layer["compressed"]["scale_out"]
        term, output_zero = (
            _bias_value(scope, bias, replace(x, rounding=(scale_in, 0, 0, 0)), weights),
            form["output_zero_point"],
        )
    else:
        raise ModelError("it has no scales")
    data = scope("dequantize", x.value, np.array(scale_in, FLOAT32), zero)
    lowest = (
        max(form["clamp_min"], form["output_zero_point"])
        if attributes["relu"] or attributes["relu6"]
        else form["clamp_min"]
    )
    gives_floats = form["output_type"] == "FLOAT"
    attributes = attributes if gives_floats else attributes | {"relu": False, "relu6": False}
    real = scope(name, data, weights_value(scope, weights, shape), term, **attributes)
    if gives_floats:
        return real
    return scope("quantize", real, scale=scale_out, zero_point=output_zero, lowest=lowest, highest=form["clamp_max"])


def inner_product(scope: Scope, layer: Table, x: Tensor, external: External) -> Value:
    if layer["transpose"] or layer["output_count"] < 1:
        raise UnsupportedError(f"transpose={layer['transpose']} and output_count={layer['output_count']}")
    weights, bias = weights_and_bias(layer, external)
    matrix = weights_value(scope, weights, (layer["output_count"], weights.elements.size // layer["output_count"]))
    return scope("InnerProduct", x.value, matrix, bias if bias.size else None, axis=layer["axis"])

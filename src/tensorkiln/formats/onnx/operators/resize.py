"""Resize and Upsample."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites import resize
from tensorkiln.composites.resize import Alignment, Filter, Rounding, Stretch
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.table import imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT32, FLOAT64, is_float, value_range

Policy = Literal["stretch", "not_larger", "not_smaller"]
UpsampleMode = Literal["nearest", "linear", "bilinear"]


def _is_given(operand: Value | None) -> bool:
    """Opset 11 passes an empty tensor for an operand that is left out."""
    return operand is not None and builder.fixed(operand.tensor.count) != (0,)


def _scalars(vector: Value, count: int, name: str) -> list[Value]:
    builder.active().equal(vector.tensor.count, count, f"the numbers of {name} given and expected")
    return [builder.pick(builder.reshape(builder.cast(vector, FLOAT32), (count,)), 0, item) for item in range(count)]


def _stays(x: Value, axis: int, condition: Size) -> bool:
    """The batch and the channels are seldom resized, so a guard spares them the work and keeps their sizes plain."""
    return condition == 1 or (axis < 2 < x.rank and builder.active().decide(condition, likely=True))


def _by_scales(x: Value, axes: Sequence[int], scales: Value, *, by_axis: bool = False) -> dict[int, Stretch]:
    factors = _scalars(scales, len(axes), "scales")
    valid = builder.reduce("minimum", (scales > 0) & (scales < float("inf")), range(scales.rank))
    builder.require(builder.size(valid), "the scales must be positive and finite")
    stretches = {}
    for axis, factor in zip(axes, factors, strict=True):
        old = x.shape[axis]
        stays = axis < 2 and _stays(x, axis, builder.size(builder.equal(factor, 1)))
        stretches[axis] = Stretch.to_size(old, old) if stays else Stretch.by_scale(old, factor)
    if by_axis:
        return {axis: _copying_if_kept({axis: stretch})[axis] for axis, stretch in stretches.items()}
    return _copying_if_kept(stretches)


def _to_sizes(x: Value, axes: Sequence[int], sizes: Value, policy: Policy) -> dict[int, Stretch]:
    targets = builder.sizes(sizes)
    builder.active().equal(len(targets), len(axes), "the numbers of sizes given and expected")
    stretches = {}
    for axis, new in zip(axes, targets, strict=True):
        old = x.shape[axis]
        builder.require(symbols.less_equal(0, new), "the size {} is negative", new)
        builder.require(symbols.either(symbols.less(0, old), symbols.equal(new, 0)), "an empty axis cannot grow")
        stays = policy == "stretch" and _stays(x, axis, symbols.equal(old, new))
        stretches[axis] = Stretch.to_size(old, old if stays else new)
    if policy == "stretch":
        return stretches
    choose = builder.minimum if policy == "not_larger" else builder.maximum
    scale = functools.reduce(choose, (stretch.scale for stretch in stretches.values()))
    rounded = {axis: builder.size(builder.floor(builder.cast(scale * x.shape[axis], FLOAT64) + 0.5)) for axis in axes}
    return _copying_if_kept(
        {axis: Stretch(x.shape[axis], symbols.maximum(new, 0), scale) for axis, new in rounded.items()}
    )


def _copying_if_kept(stretches: dict[int, Stretch]) -> dict[int, Stretch]:
    """Where no size changes, PyTorch and ONNX Runtime copy, though a scale such as 1.1 would shift the pixels.

    With antialiasing, both do so for each axis alone.
    """
    fixed = (stretch.scale.constant for stretch in stretches.values())
    if any(scale is not None and not 1 <= scale < 2 for scale in fixed):
        return stretches
    kept = symbols.product(symbols.equal(stretch.old, stretch.new) for stretch in stretches.values())
    return {
        axis: stretch if stretch.is_identity else replace(stretch, scale=builder.where(kept, 1, stretch.scale))
        for axis, stretch in stretches.items()
    }


def _interpolated(x: Value, axes: Mapping[int, tuple[Stretch, Value]], kernel: Filter) -> Value:
    """As in ONNX Runtime, integers are truncated after plain linear interpolation, and rounded after any other."""
    if is_float(x.dtype) or not axes:
        return resize.interpolate(x, axes, kernel)
    result = resize.interpolate(builder.cast(x, FLOAT32 if x.dtype.itemsize < 4 else FLOAT64), axes, kernel)
    if kernel != Filter():
        result = builder.clip(builder.floor(result + 0.5), *map(float, value_range(x.dtype)))
    return builder.cast(result, x.dtype)


@imports("Resize", since=11)
def resize_(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: Literal[0, 1] = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: Alignment | Literal["tf_crop_and_resize"] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Literal[0, 1] = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    chosen = builder.axes_of(x, axes or range(x.rank))
    if len(set(chosen)) < len(chosen):
        raise ModelError("an axis is named twice")
    if scales and _is_given(scales) and not _is_given(sizes):
        stretches = _by_scales(x, chosen, scales, by_axis=bool(antialias) and mode != "nearest")
    elif sizes and _is_given(sizes) and not _is_given(scales):
        stretches = _to_sizes(x, chosen, sizes, keep_aspect_ratio_policy)
    else:
        raise ModelError("it takes either scales or sizes")
    if coordinate_transformation_mode == "tf_crop_and_resize":
        changes = _cropped(x, stretches, roi)
    else:
        changed = {axis: stretch for axis, stretch in stretches.items() if not stretch.is_identity}
        changes = {axis: (item, item.coordinates(coordinate_transformation_mode)) for axis, item in changed.items()}
    if mode == "nearest":
        for axis in sorted(changes, reverse=True):
            x = resize.nearest(x, axis, changes[axis][1], nearest_mode)
    else:
        kernel = Filter(cubic_coeff_a if mode == "cubic" else None, bool(antialias), bool(exclude_outside))
        x = _interpolated(x, changes, kernel)
    if coordinate_transformation_mode == "tf_crop_and_resize":
        for axis, (stretch, coordinates) in changes.items():
            outside = (coordinates < 0) | (coordinates > stretch.old - 1)
            x = builder.where(builder.along(outside, axis, x.rank), extrapolation_value, x)
    return x


def _cropped(x: Value, stretches: Mapping[int, Stretch], roi: Value | None) -> dict[int, tuple[Stretch, Value]]:
    count, changes = len(stretches), {}
    ends = _scalars(roi if roi and _is_given(roi) else builder.tensor([0] * count + [1] * count), 2 * count, "bounds")
    for (axis, stretch), start, end in zip(stretches.items(), ends[:count], ends[count:], strict=True):
        if not (stretch.is_identity and _stays(x, axis, builder.size(builder.equal(start, 0) & builder.equal(end, 1)))):
            changes[axis] = (stretch, stretch.cropped_coordinates(start, end))
    return changes


@imports("Upsample", since=7)
@imports("Resize", since=10)
def upsample(x: Value, scales: Value | tuple[float, ...], *, mode: UpsampleMode = "nearest") -> Value:
    """Nearest neighbours round down along an axis that grows, and up along one that shrinks."""
    factors = scales if isinstance(scales, Value) else builder.tensor(np.array(scales, FLOAT32))
    if mode != "nearest":
        return resize_(x, None, factors, mode="linear", coordinate_transformation_mode="asymmetric")
    for axis, stretch in reversed(_by_scales(x, range(x.rank), factors).items()):
        if not stretch.is_identity:
            coordinates = stretch.coordinates("asymmetric")
            raised = builder.where(stretch.scale < 1, builder.elementwise("ceil", coordinates), coordinates)
            x = resize.nearest(x, axis, raised, "floor")
    return x

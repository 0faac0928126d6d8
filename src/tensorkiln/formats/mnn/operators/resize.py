"""Resizing and sampling of pictures."""

from typing import Literal

import numpy as np

from tensorkiln import builder
from tensorkiln.composites import resize, sampling
from tensorkiln.errors import ModelError
from tensorkiln.formats.mnn.table import Layout, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT64, is_float

_NEAREST, _LINEAR, _CUBIC, _ROUNDED = 1, 2, 3, 4
_ALIGNMENTS: dict[str, resize.Alignment] = {
    "AlignCorners": "align_corners",
    "HalfPixels": "half_pixel",
    "PytorchHalfPixels": "pytorch_half_pixel",
    "Asymmetric": "asymmetric",
    "TensorflowHalfPixels": "tf_half_pixel_for_nn",
}
_BORDERS: dict[str, sampling.Padding] = {"ZEROS": "zeros", "CLAMP": "border", "REFLECTION": "reflection"}


def _spatial_axes(x: Value, layout: Layout) -> range:
    return range(1, x.rank - 1) if layout == "NHWC" else range(2, x.rank)


def _stretches(x: Value, axes: range, target: Value, *, keeps_scales: bool) -> dict[int, resize.Stretch]:
    """The target has sizes or scales, of the spatial axes or of all."""
    [count] = builder.fixed(target.tensor.count)
    if count not in (len(axes), x.rank):
        raise ModelError(f"{x.type} cannot be resized by {count} numbers")
    stretches, target = {}, builder.reshape(target, (count,))
    for place, axis in enumerate(axes):
        old, number = x.shape[axis], builder.pick(target, 0, axis if count == x.rank else place)
        stretch = resize.Stretch.by_scale(old, number) if is_float(number.dtype) else None
        new = stretch.new if stretch else builder.size(number)
        builder.require(symbols.less_equal(0, new), "the size {} is negative", new)
        stretches[axis] = stretch if stretch and keeps_scales else resize.Stretch.to_size(old, new)
    return {axis: stretch for axis, stretch in stretches.items() if not stretch.is_identity}


@imports("Interp", ignores=("width_offset", "height_offset", "depth_offset"))
def interp(
    x: Value,
    target: Value | None = None,
    *,
    width_scale: float,
    height_scale: float,
    width: int,
    height: int,
    resize_type: Literal[1, 2, 3, 4],
    align_corners: bool,
    half_pixel_centers: bool,
    cubic_coefficient: float,
    transform: Literal[
        "NotSet", "AlignCorners", "HalfPixels", "PytorchHalfPixels", "Asymmetric", "TensorflowHalfPixels"
    ],
    layout: Layout,
) -> Value:
    axes = _spatial_axes(x, layout)
    has_sizes = height and (width or len(axes) == 1)
    own = np.array([height, width], INT64) if has_sizes else np.array([height_scale, width_scale], FLOAT32)
    stretches = _stretches(x, axes, target or Value.of(own[: len(axes)]), keeps_scales=target is not None)
    is_centred = half_pixel_centers and resize_type != _NEAREST
    alignment = _ALIGNMENTS.get(
        transform, "half_pixel" if is_centred else "align_corners" if align_corners else "asymmetric"
    )
    changes = {axis: (stretch, stretch.coordinates(alignment)) for axis, stretch in stretches.items()}
    if resize_type in (_LINEAR, _CUBIC):
        return resize.interpolate(x, changes, resize.Filter(cubic_coefficient if resize_type == _CUBIC else None))
    for axis, (_, coordinates) in changes.items():
        x = resize.nearest(x, axis, coordinates, "round_prefer_floor" if resize_type == _ROUNDED else "floor")
    return x


@imports("Resize")
def enlarge(x: Value, *, x_scale: float, y_scale: float, layout: Layout) -> Value:
    scales = Value.of(np.array([y_scale, x_scale], FLOAT32))
    stretches = _stretches(x, _spatial_axes(x, layout), scales, keeps_scales=False)
    changes = {axis: (stretch, stretch.coordinates("asymmetric")) for axis, stretch in stretches.items()}
    return resize.interpolate(x, changes, resize.Filter())


@imports("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    mode: Literal["BILINEAR", "NEAREST"],
    padding: Literal["ZEROS", "CLAMP", "REFLECTION"],
    align_corners: bool,
    layout: Literal["NCHW", "NC4HW4"],
) -> Value:
    interpolation: sampling.Interpolation = "linear" if mode == "BILINEAR" else "nearest"
    return sampling.grid_sample(x, grid, interpolation, _BORDERS[padding], align_corners=align_corners)

"""Resizing channels-last images to a size, with TensorFlow's coordinates."""

from __future__ import annotations

from tensorkiln import builder
from tensorkiln.composites import resize
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32

_CUBIC_STEPS = 1024


def _stretches(x: Value, size: Value) -> dict[int, resize.Stretch]:
    sizes = builder.sizes(size)
    if x.rank != 4 or len(sizes) != 2:
        raise ModelError(f"{x.type} cannot be resized to {sizes}")
    for extent in sizes:
        builder.require(symbols.less(0, extent), "the new size {} is not positive", extent)
    return {axis: resize.Stretch.to_size(x.shape[axis], new) for axis, new in enumerate(sizes, start=1)}


def _coordinates(stretch: resize.Stretch, align_corners: bool, offset: float) -> Value:
    """Positions times the inverse ratio, in float32: the rounding picks the pixel."""
    cut = symbols.less(1, stretch.new) if align_corners else 0
    step = builder.tensor(stretch.old - cut, FLOAT32) / (stretch.new - cut)
    return (builder.cast(builder.iota(stretch.new), FLOAT32) + offset) * step


def bilinear(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    return resize.interpolate(x, _centres(x, size, align_corners, half_pixel_centers), resize.Filter())


def bicubic(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    """TensorFlow looks the weights up in a table, so its coordinates are rounded."""
    axes = {}
    for axis, (stretch, centres) in _centres(x, size, align_corners, half_pixel_centers).items():
        whole = builder.floor(centres)
        axes[axis] = stretch, whole + builder.elementwise("round", (centres - whole) * _CUBIC_STEPS) / _CUBIC_STEPS
    kernel = resize.Filter(-0.5, exclude_outside=True) if half_pixel_centers else resize.Filter(-0.75)
    return resize.interpolate(x, axes, kernel)


def _centres(
    x: Value, size: Value, align_corners: bool, half_pixel_centers: bool
) -> dict[int, tuple[resize.Stretch, Value]]:
    if align_corners and half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers exclude each other")
    offset = 0.5 * half_pixel_centers
    return {
        axis: (stretch, _coordinates(stretch, align_corners, offset) - offset)
        for axis, stretch in _stretches(x, size).items()
        if not stretch.is_identity
    }


def nearest(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    for axis, stretch in _stretches(x, size).items():
        coordinates = _coordinates(stretch, align_corners, 0.5 * half_pixel_centers)
        x = resize.nearest(x, axis, coordinates + 0.5 if align_corners else coordinates, "floor")
    return x

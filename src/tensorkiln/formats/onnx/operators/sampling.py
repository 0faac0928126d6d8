"""Operators that read images at computed points, or pool regions of them."""

from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import regions, sampling
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT64

_MODES: dict[str, sampling.Interpolation] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}


@imports("GridSample")
@imports("GridSample", domain=MICROSOFT)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: Literal[0, 1] = 0,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    return sampling.grid_sample(x, grid, _MODES[mode], padding_mode, align_corners=bool(align_corners))


@imports("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: Literal[0, 1] = 0) -> Value:
    """A lone pixel is at 1, as in ONNX Runtime."""
    return sampling.affine_grid(theta, builder.sizes(size), align_corners=bool(align_corners), lone_pixel=1)


def _check_regions(x: Value, rois: Value, columns: int, shape: tuple[int, ...]) -> None:
    if (x.rank, rois.rank, len(shape)) != (4, 2, 2) or min(shape) < 1:
        raise ModelError(f"the regions {rois.type} of {x.type} cannot be pooled to {shape}")
    builder.active().equal(rois.shape[1], columns, "the numbers given and expected for a region")


@imports("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    shape = (output_height, output_width)
    _check_regions(x, rois, 4, shape)
    builder.active().same_shape(batch_indices.shape, rois.shape[:1], "the batch indices and the regions")
    half_pixel = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else opset >= 16
    boxes = builder.widened(rois) * spatial_scale
    result = regions.align_regions(
        builder.widened(builder.channels_last(x)),
        batch_indices,
        boxes - 0.5 if half_pixel else boxes,
        shape,
        max(sampling_ratio, 0),
        least_size=None if half_pixel else 1,
        largest=mode == "max",
    )
    return builder.channels_first(builder.narrowed(result, x.dtype))


@imports("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: tuple[int, ...], spatial_scale: float = 1.0) -> Value:
    _check_regions(x, rois, 5, pooled_shape)
    images = builder.cast(builder.pick(rois, 1, 0), INT64)
    boxes = builder.cast(builder.narrow(rois, 1, 1, 4), FLOAT32) * spatial_scale
    return builder.channels_first(regions.max_pool_regions(builder.channels_last(x), images, boxes, pooled_shape))


@imports("CropAndResize", domain=MICROSOFT)
def crop_and_resize(
    x: Value,
    rois: Value,
    batch_indices: Value,
    crop_size: Value,
    *,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0.0,
) -> Value:
    shape = builder.fixed(crop_size)
    _check_regions(x, rois, 4, shape)
    images, boxes = builder.widened(builder.channels_last(x)), builder.widened(rois)
    result = sampling.crop_and_resize(images, batch_indices, boxes, shape, _MODES[mode], extrapolation_value)
    return builder.channels_first(builder.narrowed(result, x.dtype))

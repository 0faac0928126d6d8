"""Resizing of images."""

from tensorkiln.composites import image_sizes
from tensorkiln.formats.tflite.operators.convolutions import require_real
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir.graph import Value


@imports("RESIZE_BILINEAR")
def bilinear(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    require_real(x)
    return image_sizes.bilinear(x, size, align_corners=align_corners, half_pixel_centers=half_pixel_centers)


imports("RESIZE_NEAREST_NEIGHBOR")(image_sizes.nearest)

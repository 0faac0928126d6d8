"""Picture files, decoded by Pillow and fitted to a model's input."""

from __future__ import annotations

import os
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tensorkiln._media.geometry import Placement, place
from tensorkiln._media.picture_input import PADDING, PictureInput
from tensorkiln.errors import InputError
from tensorkiln.ir.types import UINT8, Array

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm", ".gif")

_LARGEST_WIDE_PIXEL = 2**16 - 1


def read_picture(file: str | os.PathLike[str] | IO[bytes], wanted: PictureInput) -> Array:
    """The input's whole array, with its batch axis."""
    return fit_picture(decode_picture(file), wanted)[0]


def decode_picture(file: str | os.PathLike[str] | IO[bytes]) -> Image.Image:
    """As a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    name = os.fsdecode(file) if isinstance(file, str | os.PathLike) else "the picture"
    # Pillow hands some other formats to outside programs.
    formats = sorted({kind for suffix, kind in Image.registered_extensions().items() if suffix in PICTURE_SUFFIXES})
    try:
        with Image.open(file, formats=formats) as opened:
            return _in_rgb(ImageOps.exif_transpose(opened))
    except UnidentifiedImageError:
        raise InputError(f"cannot read {name}: it is not a picture in any of {', '.join(formats)}") from None
    except Exception as error:  # Pillow passes on the errors of its decoders
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # which `convert` would clip to 255
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > _LARGEST_WIDE_PIXEL:
            raise ValueError("its pixels are floats, signed or wider than 16 bits, so their range is unknown")
        image = Image.fromarray(np.rint(levels * (255 / _LARGEST_WIDE_PIXEL)).astype(UINT8))
    if "A" in image.getbands() or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def fit_picture(image: Image.Image, wanted: PictureInput) -> tuple[Array, Placement]:
    """A height or a width that the model leaves open follows the picture's proportions, or else its size."""
    height, width = wanted.layout.size
    if isinstance(height, str):
        height = image.height if isinstance(width, str) else max(1, round(image.height * width / image.width))
    if isinstance(width, str):
        width = max(1, round(image.width * height / image.height))
    placement = place((image.height, image.width), (height, width), wanted.resize)
    (top, left), (rows, columns) = placement.source.start, placement.source.size
    part = image.crop((left, top, left + columns, top + rows))
    canvas = Image.new("RGB", (width, height), (PADDING,) * 3)
    canvas.paste(part.resize(placement.target.size[::-1], Image.Resampling.BILINEAR), placement.target.start[::-1])
    pixels = np.atleast_3d(np.asarray(canvas if wanted.layout.channels == 3 else canvas.convert("L")))
    return wanted.encode(pixels), placement

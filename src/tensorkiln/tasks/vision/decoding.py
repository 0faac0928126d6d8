"""Picture files, decoded by Pillow."""

from __future__ import annotations

import os
import warnings
from contextlib import nullcontext
from typing import IO

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from tensorkiln.errors import InputError
from tensorkiln.ir.types import UINT8, Array

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm", ".gif")

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_UNSIGNED, _WHITE_IS_ZERO, _PLAIN = 1, 0, 1
_LEAST_BRIGHTNESS = 1 / 16
"""Levels that all stay below this share of a range were not meant for that range."""


def decode_picture(file: str | os.PathLike[str] | IO[bytes]) -> Image.Image:
    """As a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    name = os.fsdecode(file) if isinstance(file, str | os.PathLike) else "the picture"
    try:
        with open(file, "rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
            return as_shown(_opened(stream))
    except Exception as error:  # Pillow passes on the errors of its decoders
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def as_shown(opened: Image.Image) -> Image.Image:
    picture, turn = _in_rgb(opened), _TURNS.get(_orientation(opened))
    return picture if turn is None else picture.transpose(turn)


def _opened(stream: IO[bytes]) -> Image.Image:
    # Pillow hands some other formats to outside programs.
    formats = sorted({kind for suffix, kind in Image.registered_extensions().items() if suffix in PICTURE_SUFFIXES})
    try:
        return Image.open(stream, formats=formats)
    except UnidentifiedImageError:
        stream.seek(0)
        if stream.read(4) in TiffImagePlugin.PREFIXES:
            kinds = "pixels that Pillow cannot read, such as 32 bits for each colour: save it with 8 or 16"
            raise ValueError(f"it is a TIFF that is damaged or has {kinds}") from None
        raise ValueError(f"it is not a picture in any of {', '.join(formats)}") from None


def _orientation(loaded: Image.Image) -> int:
    """Cameras and editors write tags in the wrong types. `ImageOps.exif_transpose` fails to write those back."""
    try:
        tag = loaded.getexif().get(ExifTags.Base.Orientation) or 1
        return int(tag[0] if isinstance(tag, bytes | tuple) else tag)
    except Exception as error:  # whatever the damage, the pixels are good
        warnings.warn(f"a picture's EXIF data is damaged, so it is taken to be upright: {error}", stacklevel=1)
        return 1


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # which `convert` would clip to 255
        image = Image.fromarray(np.rint(_brightness(image) * 255).astype(UINT8))
    if "A" in image.getbands() or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _brightness(image: Image.Image) -> Array:
    """From 0 to 1, of grey pixels that are wider than a byte."""
    tags = getattr(image, "tag_v2", {})
    is_big_endian = getattr(tags, "prefix", None) == TiffImagePlugin.MM
    if image.mode in ("I", "F") and is_big_endian and tags.get(TiffImagePlugin.COMPRESSION, _PLAIN) != _PLAIN:
        raise ValueError("Pillow misreads compressed big-endian words: save it uncompressed, or with 8 or 16 bits")
    levels = np.asarray(image)
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, [32 if image.mode == "F" else 16])[0]
    is_signed = tags.get(TiffImagePlugin.SAMPLEFORMAT, [_UNSIGNED])[0] != _UNSIGNED
    if levels.dtype.kind == "i" and not is_signed:
        levels = levels.view(np.uint32)
    white = 2 ** (bits - is_signed) - 1
    if not levels.min() >= 0 or (bits == 32 and not (white := _white_of_words(levels, white))):
        found = f"its {bits}-bit pixels go from {levels.min():.6g} to {levels.max():.6g}"
        raise ValueError(f"{found}, so black and white are unknown: save it with 8 or 16 bits, or with floats up to 1")
    is_inverted = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    return np.asarray(1 - levels / white if is_inverted else levels / white)


def _white_of_words(levels: Array, largest: int) -> int:
    """32 bits mostly hold the levels of a narrower picture. 0 where they fill none of the usual ranges."""
    brightest, whites = float(levels.max()), [255, 65535, largest]
    if levels.dtype.kind == "f":
        if brightest <= 1:
            return 1
        whites = whites[:2] if (levels == np.rint(levels)).all() else []
    return next((white for white in whites if white * _LEAST_BRIGHTNESS <= (brightest or white) <= white), 0)

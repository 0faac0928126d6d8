"""Pictures, fitted to a model's input."""

from __future__ import annotations

import os
from typing import IO

import numpy as np
from PIL import Image

from tensorkiln.ir.types import Array
from tensorkiln.model.preprocessing.geometry import Placement
from tensorkiln.model.preprocessing.picture_input import PADDING, PictureInput
from tensorkiln.tasks.vision.decoding import decode_picture


def read_picture(file: str | os.PathLike[str] | IO[bytes], wanted: PictureInput) -> Array:
    """The input's whole array, with its batch axis."""
    return fit_picture(decode_picture(file), wanted)[0]


def fit_picture(image: Image.Image, wanted: PictureInput) -> tuple[Array, Placement]:
    placement, fitting = wanted.placed((image.height, image.width)), wanted.fitting
    height, width = placement.canvas
    (top, left), (rows, columns) = placement.source.start, placement.source.size
    part = image.crop((left, top, left + columns, top + rows))
    canvas = Image.new("RGB", (width, height), (PADDING,) * 3)
    kernel = Image.Resampling.BICUBIC if fitting.is_cubic else Image.Resampling.BILINEAR
    size = placement.target.size[::-1]
    if wanted.resampling.antialiases or fitting.is_cubic:
        part = part.resize(size, kernel)
    else:
        part = part.transform(size, Image.Transform.EXTENT, (0, 0, columns, rows), kernel)
    canvas.paste(part, placement.target.start[::-1])
    pixels = np.atleast_3d(np.asarray(canvas if wanted.layout.channels == 3 else canvas.convert("L")))
    return wanted.encode(pixels), placement

"""Whatever a caller has of a picture, as a frame of bytes."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from tensorkiln.errors import InputError
from tensorkiln.ir.types import UINT8, Array
from tensorkiln.tasks.vision.decoding import as_shown, decode_picture

Picture: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | Array
_PLANAR = ("nv12", "i420")


class Frame(NamedTuple):
    pixels: Array
    format: str
    """As `Preprocessing` names it."""

    @property
    def size(self) -> tuple[int, int]:
        rows, width = self.pixels.shape[:2]
        return rows // 3 * 2 if self.format in _PLANAR else rows, width


def are_several(given: Any, format: str) -> bool:
    if isinstance(given, np.ndarray):
        return given.ndim == 4 or (given.ndim == 3 and format in _PLANAR and given.shape[-1] > 4)
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | bytearray | memoryview | io.IOBase)


def frame_of(picture: Any, format: str, *, is_grey_model: bool = False) -> Frame:
    """`format` is that of an array."""
    if isinstance(picture, bytes | bytearray | memoryview):
        picture = io.BytesIO(picture)
    if isinstance(picture, str | os.PathLike) or hasattr(picture, "read"):
        return Frame(np.asarray(decode_picture(picture)), "rgb")
    if isinstance(picture, Image.Image):
        return frame_of(np.asarray(as_shown(picture)), "rgb")
    if not isinstance(picture, np.ndarray):
        kinds = "a path, a file's bytes, a Pillow picture or a NumPy array"
        raise InputError(f"a picture is {kinds}, not {'None' if picture is None else type(picture).__name__}")
    shape = picture.shape
    if picture.dtype != UINT8 or not picture.size:
        raise InputError(
            f"a picture's array holds uint8 from 0 to 255, but this is {picture.dtype} of the shape {shape}"
        )
    if format in _PLANAR:
        if picture.ndim != 2 or shape[0] % 3 or shape[1] % 2:
            raise InputError(f"an {format} frame has the shape (height * 3 / 2, width), with even sides, not {shape}")
        return Frame(picture, format)
    if picture.ndim == 2 and not is_grey_model and shape[0] % 3 == shape[1] % 2 == 0:
        advice = "give frames='nv12' or 'i420', or for grey give it a third axis, as array[..., None]"
        raise InputError(f"an array of the shape {shape} may be a video's frame or a grey picture: {advice}")
    if picture.ndim == 2 or shape[2:] == (1,):
        return Frame(np.atleast_3d(picture).repeat(3, 2), format)
    if shape[2:] == (4,):
        return Frame(np.asarray(as_shown(Image.fromarray(picture))), format)
    if shape[2:] != (3,):
        raise InputError(f"a picture's array has the shape (height, width, 3), not {shape}")
    return Frame(picture, format)

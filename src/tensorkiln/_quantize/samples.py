"""A folder of samples, read one at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tensorkiln._feeds import accept_feeds
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, STRING, Array, is_float

Feeds = dict[str, Any]
Progress = Callable[[str, int, int], None]

_ARRAY_SUFFIXES = (".npy", ".npz")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
_MADE_UP_EXTENT = 32


@dataclass(frozen=True)
class Pixels:
    """An input's value is `(pixel - mean) * scale`, for pixels from 0 to 255, in the model's order of channels."""

    mean: float | Sequence[float]
    scale: float | Sequence[float] | None
    channel_order: str

    def read(self, path: Path, port: Port) -> Array:
        shape = port.shape or ()
        if len(shape) not in (3, 4) or not {shape[-3], shape[-1]} & {1, 3} or port.dtype is None:
            raise InputError(f"it is an image, but input {port.name!r} has the shape {port.shape}")
        is_planar = shape[-3] == 3 or shape[-1] not in (1, 3)
        channels, height, width = shape[-3:] if is_planar else (shape[-1], *shape[-3:-1])
        with Image.open(path) as file:
            if file.mode.startswith(("I", "F")):
                raise InputError("it has more than 8 bits a channel")
            image = ImageOps.exif_transpose(file).convert("RGB" if channels == 3 else "L")
        size = width if isinstance(width, int) else image.width, height if isinstance(height, int) else image.height
        pixels = np.atleast_3d(np.asarray(ImageOps.fit(image, size, Image.Resampling.BILINEAR), FLOAT32))
        scale = self.scale if self.scale is not None else 1 / 255 if is_float(port.dtype) else 1
        if not {np.size(self.mean), np.size(scale)} <= {1, channels}:
            raise InputError(f"the mean and the scale must each be one number, or one for each of {channels} channels")
        values = (pixels[..., :: -1 if self.channel_order == "bgr" else 1] - np.array(self.mean)) * np.array(scale)
        values = np.moveaxis(values, -1, 0) if is_planar else values
        batch = [size if isinstance(size, int) else 1 for size in shape[:-3]]
        return np.ascontiguousarray(np.broadcast_to(values, (*batch, *values.shape)), port.dtype)


@dataclass(frozen=True)
class Samples:
    """Without `paths`, there is one sample, which is made up."""

    ports: Sequence[Port]
    paths: Sequence[Path]
    pixels: Pixels
    progress: Progress

    def __len__(self) -> int:
        return len(self.paths) or 1

    def spread(self, most: int) -> Samples:
        """At most so many, evenly spaced."""
        return replace(self, paths=self.paths[:: -(-len(self) // most)])

    def without(self, others: Samples) -> Samples:
        return replace(self, paths=[path for path in self.paths if path not in others.paths])

    def first(self) -> Feeds:
        return self._read(self.paths[0]) if self.paths else {port.name: _made_up(port) for port in self.ports}

    def stream(self, activity: str) -> Iterator[tuple[str, Feeds]]:
        """Each with its name."""
        if not self.paths:
            yield "made-up inputs (give data, or shapes)", self.first()
        for done, path in enumerate(self.paths):
            self.progress(activity, done, len(self))
            yield str(path), self._read(path)

    def _read(self, path: Path) -> Feeds:
        try:
            feeds = self._decode(path)
            for port, array in zip(self.ports, accept_feeds(self.ports, feeds), strict=True):
                if isinstance(array, np.ndarray) and is_float(array.dtype) and not np.isfinite(array).all():
                    raise InputError(f"input {port.name!r} holds {'NaNs' if np.isnan(array).any() else 'infinities'}")
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except Exception as error:  # NumPy and Pillow pass on the errors of their decoders
            raise InputError(f"cannot read {path}: {error}") from None
        return feeds

    def _decode(self, path: Path) -> Feeds:
        names = [port.name for port in self.ports]
        if path.suffix.lower() in _ARRAY_SUFFIXES:
            with path.open("rb") as file:
                if not file.peek().startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
                    raise ValueError("it is not a .npy or .npz file")
                content = np.load(file, allow_pickle=False)
                if not isinstance(content, np.ndarray):
                    if list(content) != ["arr_0"] or len(names) != 1:
                        return dict(content)
                    content = content["arr_0"]
        else:
            content = self.pixels.read(path, self.ports[0]) if len(names) == 1 else None
        if len(names) != 1:
            raise InputError(f"it is one array, but the model takes {', '.join(map(repr, names))}: use .npz files")
        return {names[0]: content}


def list_samples(folder: str | os.PathLike[str]) -> list[Path]:
    try:
        paths = sorted(path for path in Path(folder).iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read the folder {os.fsdecode(folder)}: {error.strerror}") from None
    if not (paths := [path for path in paths if path.suffix.lower() in _ARRAY_SUFFIXES + _IMAGE_SUFFIXES]):
        raise InputError(f"{os.fsdecode(folder)} holds no samples: there is no .npz, .npy or image file in it")
    return paths


def _made_up(port: Port) -> Array:
    if port.kind != "tensor" or port.shape is None or port.dtype is None or port.dtype == STRING:
        raise UnsupportedError(f"input {port.name!r} cannot be made up to measure the result: give data")
    shape = [size if isinstance(size, int) else _MADE_UP_EXTENT if axis else 1 for axis, size in enumerate(port.shape)]
    return np.asarray(np.random.default_rng(0).random(shape) if is_float(port.dtype) else np.ones(shape), port.dtype)

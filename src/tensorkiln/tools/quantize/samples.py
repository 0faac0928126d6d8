"""A folder of samples, read one at a time."""

from __future__ import annotations

import hashlib
import itertools
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import STRING, Array, is_float
from tensorkiln.model.feeds import accept_feeds
from tensorkiln.model.preprocessing.picture_input import PictureInput
from tensorkiln.tasks.embedding import ports as encoder
from tensorkiln.tasks.vision.decoding import PICTURE_SUFFIXES, decode_picture
from tensorkiln.tasks.vision.pictures import read_picture
from tensorkiln.tasks.vision.viewer import side_inputs

Feeds = dict[str, Any]
Progress = Callable[[str, int, int], None]

_ARRAY_SUFFIXES, _SOUND_SUFFIX = (".npy", ".npz"), ".wav"
_MADE_UP_EXTENT = 32


@dataclass(frozen=True)
class Samples:
    """Without `paths`, there is one sample, which is made up."""

    ports: Sequence[Port]
    paths: Sequence[Path]
    pictures: PictureInput | None
    progress: Progress

    def __len__(self) -> int:
        return len(self.paths) or 1

    def spread(self, most: int) -> Samples:
        """At most so many, evenly spaced."""
        return replace(self, paths=self.paths[:: -(-len(self) // most)])

    def without(self, others: Samples) -> Samples:
        return replace(self, paths=[path for path in self.paths if path not in others.paths])

    def screened(self) -> tuple[Samples, Samples]:
        """(the distinct ones, those of them that are not blank). Reads all, so that a bad one stops the work early.

        A blank is one colour, or has one value in each input. An input of one element counts only if it varies.
        """
        distinct: dict[bytes, Path] = {}
        blanks, settings = set(), set()
        for path, (_, feeds) in zip(self.paths, self.stream("Checking the samples"), strict=True):
            arrays = [np.asarray(feeds[name]) for name in sorted(feeds)]
            contents = [(array.shape, _content(array)) for array in arrays]
            distinct.setdefault(hashlib.sha256(pickle.dumps(contents)).digest(), path)
            settings.add(tuple(_content(array) for array in arrays if array.size == 1))
            if decode_picture(path).getcolors(1) if is_picture(path) else all(map(_is_uniform, arrays)):
                blanks.add(path)
        telling = [path for path in distinct.values() if path not in blanks or len(settings) > 1]
        return replace(self, paths=list(distinct.values())), replace(self, paths=telling)

    def first(self) -> Feeds:
        return self._read(self.paths[0]) if self.paths else _made_up_feeds(self.ports)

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
            raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
        except Exception as error:  # NumPy passes on the errors of its decoders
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
        elif path.suffix.lower() == _SOUND_SUFFIX:
            if [port.dtype for port in self.ports] != [STRING]:
                raise InputError("only a model that decodes WAV files takes them as samples: use .npz files")
            content = np.array(path.read_bytes(), object)
        elif self.pictures:
            content = read_picture(path, self.pictures)
            feeds = {self.pictures.name: content, **side_inputs(self.ports, self.pictures.layout, content.shape)}
            if len(feeds) == len(names):
                return feeds
        if len(names) != 1:
            raise InputError(f"it is one array, but the model takes {', '.join(map(repr, names))}: use .npz files")
        return {names[0]: content}


def _content(array: Array) -> bytes:
    return hashlib.sha256(repr(array.tolist()).encode()).digest() if array.dtype == STRING else array.tobytes()


def _is_uniform(array: Array) -> bool:
    return not array.size or bool((array == array.flat[0]).all())


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def _samples_among(paths: Sequence[Path]) -> list[Path]:
    sounds = [path for path in paths if path.suffix.lower() == _SOUND_SUFFIX]
    return [path for path in paths if path.suffix.lower() in _ARRAY_SUFFIXES + PICTURE_SUFFIXES] or sounds


def list_samples(folder: str | os.PathLike[str]) -> list[Path]:
    """The folder's own, or else those of its subfolders in turns, as those may be classes."""
    try:
        if not (paths := _samples_among(entries := _entries(Path(folder)))):
            turns = itertools.zip_longest(*(_entries(path) for path in entries if path.is_dir()))
            paths = _samples_among([path for turn in turns for path in turn if path])
    except OSError as error:
        raise InputError(f"cannot read the folder {os.fsdecode(folder)}: {error.strerror}") from None
    if not paths:
        raise InputError(f"{os.fsdecode(folder)} holds no samples: there is no .npz, .npy or image file in it")
    return paths


def _made_up_feeds(ports: Sequence[Port]) -> Feeds:
    """The inputs of a saved embedder have to agree with each other."""
    text = encoder.feeds([(list(range(_MADE_UP_EXTENT)), [0] * _MADE_UP_EXTENT, 0)], is_packed=True)
    return text if text.keys() == {port.name for port in ports} else {port.name: _made_up(port) for port in ports}


def _made_up(port: Port) -> Array:
    if port.kind != "tensor" or port.shape is None or port.dtype is None or port.dtype == STRING:
        raise UnsupportedError(f"input {port.name!r} cannot be made up to measure the result: give data")
    shape = [size if isinstance(size, int) else _MADE_UP_EXTENT if axis else 1 for axis, size in enumerate(port.shape)]
    return np.asarray(np.random.default_rng(0).random(shape) if is_float(port.dtype) else np.ones(shape), port.dtype)

"""The three kinds of examples, each with the model that takes them."""

from __future__ import annotations

import hashlib
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.formats.source import Location
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import Array
from tensorkiln.model.feeds import accept_feeds
from tensorkiln.model.preprocessing.metadata import recorded
from tensorkiln.model.preprocessing.picture_input import picture_input
from tensorkiln.tasks.vision.decoding import decode_picture
from tensorkiln.tasks.vision.pictures import fit_picture
from tensorkiln.tasks.vision.subject import Subject
from tensorkiln.tools.finetune.augmenting import augmented
from tensorkiln.tools.finetune.examples import Example

_USUAL_SIDE = 224
_LABEL_KEYS = ("labels", "label", "y")


class Feeder(ABC):
    """Turns examples into a model's inputs."""

    copies = 1
    """Of each example that is learnt."""
    metadata: Mapping[str, str] = {}
    """What the result has to remember of that."""

    @abstractmethod
    def digest(self, example: Example) -> bytes:
        """Raises InputError for one that cannot be read."""

    @abstractmethod
    def feeds(self, example: Example, random: np.random.Generator) -> Iterator[list[Array]]:
        """As it is, and then each of the other copies."""


class Pictures(Feeder):
    def __init__(
        self, source: Location, size: Any, options: Mapping[str, Any], augmentations: int, *, flips: bool
    ) -> None:
        subject = Subject.open(source, size, options)
        if any(isinstance(side, str) for side in subject.layout.size):
            sides = [side if isinstance(side, int) else _USUAL_SIDE for side in subject.layout.size]
            subject = Subject.open(source, (sides[0], sides[1]), options)
        if others := [port.name for port in subject.program.inputs if port.name != subject.preprocessing.input]:
            raise UnsupportedError(f"the model needs {', '.join(map(repr, others))} beside the picture")
        self._wanted = picture_input(subject.program.inputs, subject.outputs, subject.preprocessing, subject.metadata)
        self.location, self.copies, self._flips = subject.location, 1 + augmentations, flips
        self._size = height, width = int(subject.layout.size[0]), int(subject.layout.size[1])
        fitting = replace(self._wanted.fitting, size=(height, width), edges=None)
        self.metadata = recorded(self._wanted.name, self._wanted.normalisation, fitting)

    def digest(self, example: Example) -> bytes:
        picture = decode_picture(example.content)
        return hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).digest()

    def feeds(self, example: Example, random: np.random.Generator) -> Iterator[list[Array]]:
        yield [fit_picture(picture := decode_picture(example.content), self._wanted)[0]]
        factor = 1.5 * max(self._size) / min(picture.size)  # enough for the part that is taken, and no more
        picture = (
            picture.resize((round(picture.width * factor), round(picture.height * factor)), 2, reducing_gap=2)
            if max(picture.size) * factor < 1 << 13
            else picture
        )
        while True:
            yield [fit_picture(augmented(picture, random, flips=self._flips), self._wanted)[0]]


class Arrays(Feeder):
    """An example may lack the batch's axis."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self._ports, self._shapes = ports, list[tuple[int, ...]]()

    def _arrays(self, example: Example) -> list[Array]:
        given = example.content if isinstance(example.content, dict) else _read_arrays(example.content)
        if len(given) == len(self._ports) == 1:
            given = {self._ports[0].name: next(iter(given.values()))}
        ranks = {port.name: len(port.shape or ()) for port in self._ports}
        feeds = {name: array[None] if array.ndim < ranks.get(name, 0) else array for name, array in given.items()}
        return accept_feeds(self._ports, feeds)

    def digest(self, example: Example) -> bytes:
        arrays = self._arrays(example)
        if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in arrays):
            raise InputError(f"{example.name} holds NaNs or infinities")
        self._shapes = self._shapes or [array.shape for array in arrays]
        if (shapes := [array.shape for array in arrays]) != self._shapes:
            raise UnsupportedError(f"{example.name} has the shapes {shapes}, but the first example has {self._shapes}")
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

    def feeds(self, example: Example, random: np.random.Generator) -> Iterator[list[Array]]:
        yield self._arrays(example)


def _read_arrays(path: Path) -> dict[str, Array]:
    try:
        loaded = np.load(path)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def list_arrays(path: Path) -> list[Example]:
    """The rows of one file's arrays."""
    arrays = _read_arrays(path)
    if not (key := next((key for key in _LABEL_KEYS if key in arrays), None)) or len(arrays) < 2:
        raise InputError(f"{path} needs an array for each input, and one named 'labels', but has {list(arrays)}")
    labels = arrays.pop(key)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1 or any(array.shape[:1] != labels.shape for array in arrays.values()):
        raise InputError(f"{path} needs a name or a number as the label of each row, but {key!r} is {labels.shape}")
    if labels.dtype.kind == "f":
        if not np.array_equal(labels, np.rint(labels)):
            raise InputError(f"the labels of {path} are not whole numbers, so they name no classes")
        labels = labels.astype(int)
    return [
        Example(f"{path}[{row}]", " ".join(label.split()), {name: array[row, ...] for name, array in arrays.items()})
        for row, label in enumerate(labels.astype(str).tolist())
    ]


def read_text(example: Example) -> str:
    try:
        text: str = example.content if isinstance(example.content, str) else example.content.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read {example.name}: {getattr(error, 'strerror', 'it is not text in UTF-8')}"
        ) from None
    if not text.strip():
        raise InputError(f"{example.name} has no text")
    return text.strip()

"""Arrays as examples."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.formats.source import Location
from tensorkiln.ir.program import PROBABILITIES
from tensorkiln.ir.types import Array
from tensorkiln.model.feeds import accept_feeds
from tensorkiln.model.loading import load
from tensorkiln.model.reading import read_program
from tensorkiln.tables.records import check_regular
from tensorkiln.tools.finetune.examples import Example
from tensorkiln.tools.finetune.feeders import Feeder
from tensorkiln.tools.finetune.settings import COMPILING, READING, Settings

ARRAY_SUFFIXES = (".npy", ".npz")
_LABEL_KEYS = ("labels", "label", "y")


class Arrays(Feeder):
    """An example may lack the batch's axis."""

    def __init__(self, source: Location, settings: Settings) -> None:
        settings.refuse_all_but(("layers", "tensor", *READING), "arrays")
        self._loading = settings.chosen((*COMPILING, "operators"))
        self.program = read_program(source, **settings.chosen(READING))
        self._ports, self._shapes = self.program.inputs, list[tuple[int, ...]]()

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
        first, shape = arrays[0], self._ports[0].shape or ()
        if first.ndim > 1 and len(first) != 1 and shape[:1] != first.shape[:1]:
            raise UnsupportedError(f"{example.name} is a batch of {len(first)}: an example is one of those")
        self._shapes = self._shapes or [array.shape for array in arrays]
        if (shapes := [array.shape for array in arrays]) != self._shapes:
            raise UnsupportedError(f"{example.name} has the shapes {shapes}, but the first example has {self._shapes}")
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

    def feeds(self, example: Example, random: np.random.Generator) -> Iterator[list[Array]]:
        yield self._arrays(example)

    def answer(self, saved: Path, examples: Sequence[Example]) -> Array:
        model, names = load(saved, **self._loading), [port.name for port in self._ports]
        feeds = (dict(zip(names, self._arrays(example), strict=True)) for example in examples)
        return np.array([model.run(each, model.new_state())[PROBABILITIES][0] for each in feeds])


def _read_arrays(path: Path) -> dict[str, Array]:
    try:
        check_regular(str(path))
        loaded = np.load(path)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (InputError, OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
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
        if not np.isfinite(labels).all() or not np.array_equal(labels, np.rint(labels)):
            raise InputError(f"the labels of {path} are not whole numbers, so they name no classes")
        labels = labels.astype(int)
    names = [label.decode(errors="replace") if isinstance(label, bytes) else str(label) for label in labels.tolist()]
    return [
        Example(f"{path}[{row}]", " ".join(label.split()), {name: array[row, ...] for name, array in arrays.items()})
        for row, label in enumerate(names)
    ]

"""A user's labelled examples, and their division into those that are learnt and those that are held out."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.types import Array
from tensorkiln.tables.records import storable
from tensorkiln.tools.finetune.settings import Settings

HELD_OUT, UNFOLDED, FOLDS = -2, -1, 4
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_SPLITS = {"train", "training", "val", "valid", "validation", "test"}


@dataclass(frozen=True)
class Example:
    name: str
    label: str
    """Empty for one that is in no class."""
    content: Any
    """A file's path, what a row of a file holds, or the InputError that says why it holds nothing."""


@dataclass(frozen=True)
class Sorted:
    examples: Sequence[Example]
    labels: Sequence[str]
    classes: Sequence[int]
    folds: Sequence[int]
    """For each example: the fold in which it decides when training stops, `UNFOLDED` for none, or `HELD_OUT`."""
    skipped: Sequence[dict[str, str]]
    duplicates: int

    @property
    def held_out(self) -> Array:
        return np.flatnonzero(np.equal(self.folds, HELD_OUT))

    def parts(self, fold: int) -> tuple[Array, Array]:
        """The examples that are learnt, and those that decide when to stop."""
        folds = np.array(self.folds)
        return np.flatnonzero((folds != fold) & (folds != HELD_OUT)), np.flatnonzero(folds == fold)


def _is_wanted(path: Path) -> bool:
    return not path.name.startswith(".") and path.name.lower() not in _LITTER


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    for path in sorted(filter(_is_wanted, folder.iterdir())):
        if not path.is_dir():
            yield path
        elif path.resolve() not in (inside := above | {folder.resolve()}):
            yield from _files_under(path, inside)


def list_folder(folder: Path) -> list[Example]:
    """Each subfolder is a class."""
    try:
        entries = sorted(filter(_is_wanted, folder.iterdir()))
        classes = {path: list(_files_under(path)) for path in entries if path.is_dir()}
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not classes:
        raise InputError(f"{folder} has no subfolders: put each class's examples into one that is named after it")
    if all(path.name.lower() in _SPLITS and files and files[0].parent != path for path, files in classes.items()):
        raise InputError(f"the subfolders of {folder} are parts of a data set, not classes: give the one for training")
    if empty := [path.name for path, files in classes.items() if not files]:
        raise InputError(f"the class {empty[0]!r} is empty: give it examples, or remove {folder / empty[0]}")
    labels = {file: " ".join(storable(path.name).split()) for path, files in classes.items() for file in files}
    labels |= {path: "" for path in entries if path not in classes}
    return [Example(str(file), label, file) for file, label in labels.items()]


def _place_of(label: str) -> tuple[int, str]:
    """Numbers come in their own order, so that the labels 0 to 10 are also the classes' indices."""
    return int(label) if label.isdecimal() and len(label) < 19 else 10**19, label


def sort_out(examples: Sequence[Example], digest: Callable[[Example], bytes], settings: Settings) -> Sorted:
    """`digest` reads an example, and raises InputError if it cannot. Equal examples count as one."""
    if len(labels := sorted({example.label for example in examples if example.label}, key=_place_of)) < 2:
        found = f"only one class, {labels[0]!r}" if labels else "no examples"
        raise InputError(f"the data has {found}: a classifier needs at least two classes, such as 'open' and 'shut'")
    alike, skipped = collections.defaultdict[bytes, list[Example]](list), list[tuple[Example, str]]()
    for done, example in enumerate(examples):
        settings.progress("Reading the examples", done, len(examples))
        try:
            if isinstance(example.content, InputError):
                raise example.content
            if not example.label:
                raise InputError(f"{example.name} is in no class")
            key = digest(example)
        except InputError as error:
            skipped.append((example, str(error)))
        else:
            alike[key].append(example)
    kept = []
    for first, *others in alike.values():
        if rival := next((each for each in others if each.label != first.label), None):
            reason = f"{first.name} and {rival.name} are the same, but in different classes"
            skipped += [(each, reason) for each in (first, *others)]
        else:
            kept.append(first)
    numbers = {label: number for number, label in enumerate(labels)}
    classes = [numbers[example.label] for example in kept]
    folds = _folds(classes, labels, settings.holdout, settings.seed, {each.label: why for each, why in skipped})
    reasons = [{"name": example.name, "reason": reason} for example, reason in skipped]
    return Sorted(kept, labels, classes, folds, reasons, len(examples) - len(kept) - len(skipped))


def _folds(
    classes: Sequence[int], labels: Sequence[str], holdout: float, seed: int, reasons: Mapping[str, str]
) -> list[int]:
    random, folds, turn = np.random.default_rng(seed), np.full(len(classes), UNFOLDED), 0
    for number, label in enumerate(labels):
        places = random.permutation(np.flatnonzero(np.equal(classes, number)))
        if not 0 < (held := int(len(places) * holdout + 0.5)) < len(places):
            problem = f"the class {label!r} has {len(places)} usable and distinct examples"
            skipping = f". Some were skipped: {reasons[label]}" if label in reasons else ""
            raise InputError(f"{problem}, too few to hold {holdout:.0%} out and learn the rest: add more{skipping}")
        folds[places[:held]] = HELD_OUT
        if (count := len(places) - held) > 1:
            folds[places[held:]], turn = (turn + np.arange(count)) % FOLDS, turn + count
    return list(folds.tolist())

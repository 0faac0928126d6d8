"""A user's labelled examples, and their division into those that are learnt and those that are held out."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.errors import InputError

Progress: TypeAlias = Callable[[str, int, int], None]
HELD_OUT, UNFOLDED, FOLDS = -2, -1, 4
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_SPLITS = {"train", "training", "val", "valid", "validation", "test"}


@dataclass(frozen=True)
class Example:
    name: str
    label: str
    content: Any
    """A file's path, or what a row of a file holds."""


@dataclass(frozen=True)
class Sorted:
    examples: Sequence[Example]
    labels: Sequence[str]
    classes: Sequence[int]
    folds: Sequence[int]
    """For each example: the fold in which it decides when training stops, `UNFOLDED` for none, or `HELD_OUT`."""
    skipped: Sequence[dict[str, str]]
    duplicates: int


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
    if loose := [path.name for path in entries if path not in classes]:
        warnings.warn(
            f"files that are in no class's folder are left out: {len(loose)}, such as {loose[0]}", stacklevel=1
        )
    return [Example(str(file), " ".join(path.name.split()), file) for path, files in classes.items() for file in files]


def sort_out(
    examples: Sequence[Example], digest: Callable[[Example], bytes], holdout: float, seed: int, progress: Progress
) -> Sorted:
    """`digest` reads an example, and raises InputError if it cannot. Equal examples count as one."""
    if len(labels := sorted({example.label for example in examples})) < 2:
        found = f"only one class, {labels[0]!r}" if labels else "no examples"
        raise InputError(f"the data has {found}: a classifier needs at least two classes, such as 'open' and 'shut'")
    alike, skipped = collections.defaultdict[bytes, list[Example]](list), []
    for done, example in enumerate(examples):
        progress("Reading the examples", done, len(examples))
        try:
            key = digest(example)
        except InputError as error:
            skipped.append({"name": example.name, "reason": str(error)})
        else:
            alike[key].append(example)
    kept = []
    for first, *others in alike.values():
        if rival := next((each for each in others if each.label != first.label), None):
            reason = f"{first.name} and {rival.name} are the same, but in different classes"
            skipped += [{"name": each.name, "reason": reason} for each in (first, *others)]
        else:
            kept.append(first)
    numbers = {label: number for number, label in enumerate(labels)}
    classes = [numbers[example.label] for example in kept]
    folds = _folds(classes, labels, holdout, seed, (each["reason"] for each in skipped))
    if skipped:
        warnings.warn(
            f"{len(skipped):,} of {len(examples):,} examples are skipped: {skipped[0]['reason']}", stacklevel=1
        )
    return Sorted(kept, labels, classes, folds, skipped, len(examples) - len(kept) - len(skipped))


def _folds(
    classes: Sequence[int], labels: Sequence[str], holdout: float, seed: int, reasons: Iterable[str]
) -> list[int]:
    random, folds, turn = np.random.default_rng(seed), np.full(len(classes), UNFOLDED), 0
    for number, label in enumerate(labels):
        places = random.permutation(np.flatnonzero(np.equal(classes, number)))
        if not 0 < (held := int(len(places) * holdout + 0.5)) < len(places):
            problem = f"the class {label!r} has {len(places)} usable and distinct examples"
            skipping = "".join(f". Some were skipped: {reason}" for reason in list(reasons)[:1])
            raise InputError(f"{problem}, too few to hold {holdout:.0%} out and learn the rest: add more{skipping}")
        folds[places[:held]] = HELD_OUT
        if (count := len(places) - held) > 1:
            folds[places[held:]], turn = (turn + np.arange(count)) % FOLDS, turn + count
    return list(folds.tolist())

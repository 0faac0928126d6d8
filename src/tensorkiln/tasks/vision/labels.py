"""Names of classes: the model's own, or from a text file with one on each line, or from a table."""

from __future__ import annotations

import ast
import csv
import io
import json
import operator
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.formats.configs import MODEL_CONFIG
from tensorkiln.ir.program import LABELS_KEY
from tensorkiln.model.preprocessing.detectors import RFDETR_KEY
from tensorkiln.tasks.vision import Labels

_INDEXED = re.compile(r"(?!\d+:\d)([0-9]{1,9})(?:\s*[:,;=]\s*|[.)]?\s+)(.+)")  # but "4:3" is a name
_QUANTITY = re.compile(r"([0-9]{1,9})\s+(\D.*)")
_LONGEST_ENDING, _LONGEST_NAMES = 3, 1 << 22
_IRREGULAR_PLURALS = {"person": "people", "man": "men", "woman": "women", "foot": "feet", "tooth": "teeth"}
_COCO_IDS = 91
_UNUSED_COCO_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_BACKGROUND = re.compile(r"_*background_*|dummy|unlabell?ed|n/a|\?*", re.IGNORECASE)
_SYNSET = re.compile(r"^n[0-9]{8}\s+")
_QUOTED = re.compile(r"""(["'])(.*)\1,?""")
_INDEX_HEADING = re.compile(r"(class|label|category)?[ _]?(index|idx|id|number)", re.IGNORECASE)
_NAME_HEADING = re.compile(r"((class|label|category|display|sign)[ _]?)?name|label|class|category", re.IGNORECASE)


def choose_labels(given: Labels | None, metadata: Mapping[str, str]) -> Mapping[int, str]:
    """Empty if none are given, and the model has none."""
    if isinstance(given, str | os.PathLike):
        return read_labels(given)
    if given is None:
        return _own_labels(metadata)
    try:
        labels = {operator.index(number): name for number, name in _numbered(given)}
    except TypeError:
        labels = {}
    if not labels or not all(isinstance(name, str) for name in labels.values()):
        raise InputError(f"labels={given!r:.80}: it must be a file, a list of names, or a dict from number to name")
    return labels


def _numbered(names: Any) -> Iterable[tuple[Any, Any]]:
    return names.items() if isinstance(names, Mapping) else enumerate(names)


def _own_labels(metadata: Mapping[str, str]) -> Mapping[int, str]:
    try:
        if LABELS_KEY in metadata:
            return dict(enumerate(line.strip() for line in metadata[LABELS_KEY].rstrip().split("\n")))
        if metadata.get("names", "").startswith(("{", "[")) and len(metadata["names"]) < _LONGEST_NAMES:
            names = ast.literal_eval(metadata["names"])
        else:
            config = json.loads(metadata.get(RFDETR_KEY) or metadata.get(MODEL_CONFIG, "{}"))
            names = config.get("class_id_to_name") or config.get("id2label") or config.get("label_names")
        return {int(number): str(name) for number, name in _numbered(names or ())}
    except (AttributeError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        warnings.warn(f"the model's own labels are malformed, and are left out: {error}", stacklevel=1)
        return {}


def read_labels(path: str | os.PathLike[str]) -> Mapping[int, str]:
    """By the class's number: the line's leading index where every line has one, or else its place from 0."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {os.fsdecode(path)}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"cannot read {os.fsdecode(path)}: it is not text in UTF-8") from None
    lines = [line.strip() for line in text.rstrip().split("\n")]
    if not any(lines):
        raise InputError(f"{os.fsdecode(path)} holds no labels")
    try:
        if table := _from_table(text):
            return table
    except (csv.Error, ValueError) as error:
        raise InputError(f"cannot read {os.fsdecode(path)}: {error}") from None
    indexed = [_INDEXED.fullmatch(line) for line in lines if line]
    numbered = [(int(match[1]), match[2]) for match in indexed if match]
    if not indexed[0] and len(numbered) > 1 and numbered[0][0] == 0:
        del indexed[0]  # a table's heading
    numbers = [number for number, _ in numbered]
    # "10 mph" and "20 mph" are names: indices are distinct, and start at 0 or 1.
    if len(set(numbers)) < len(indexed) or min(numbers) > 1 or _are_quantities(lines):
        numbered = list(enumerate(lines))
    return {number: _name(line) for number, line in numbered}


def _are_quantities(lines: Sequence[str]) -> bool:
    """As in "1 star" and "2 stars": without their numbers, most lines would be one word, in the singular or plural."""
    matches = filter(None, map(_QUANTITY.fullmatch, lines))
    counted = [(int(match[1]), match[2].casefold().split()) for match in matches]
    unit = next((words for number, words in counted if number == 1), counted[0][1] if counted else [])
    if not unit or _BACKGROUND.fullmatch(" ".join(unit)):
        return False
    alike = [words for _, words in counted if len(words) == len(unit) and all(map(_is_form_of, words, unit))]
    return len(alike) > max(len(counted) / 2, 1)


def _is_form_of(word: str, singular: str) -> bool:
    ending = word.removeprefix(singular)
    is_regular = ending != word and ending.isalpha() and len(ending) <= _LONGEST_ENDING
    return is_regular or word in (singular, singular.removesuffix("y") + "ies", _IRREGULAR_PLURALS.get(singular))


def _from_table(text: str) -> dict[int, str]:
    """Empty unless a heading, which may follow a title, names a column of indices and one of names."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = (dict(enumerate(map(str.strip, row))) for row in reader)
        for heading in rows:
            indices = [at for at, cell in heading.items() if _INDEX_HEADING.fullmatch(cell)]
            names = [at for at, cell in heading.items() if _NAME_HEADING.fullmatch(cell)]
            if not indices or not names:
                continue
            labels = {}
            for row in filter(lambda row: any(row.values()), rows):
                index = row.get(indices[0], "")
                if not index.isdecimal() or int(index) in labels:
                    raise ValueError(f"line {reader.line_num} needs an index of its own, not {index!r}")
                labels[int(index)] = _name(row.get(names[-1], ""))
            if not labels:
                raise ValueError("its table has no rows")
            return labels
    return {}


def aligned_labels(labels: Mapping[int, str], count: int) -> Mapping[int, str]:
    """For a model of so many classes. One of the two may have a first class, the background, that the other lacks."""
    first, end = min(labels), max(labels) + 1
    if end == count:
        return labels
    if end == count + 1 and (first == 1 or _BACKGROUND.fullmatch(labels[first])):
        return {number - 1: name for number, name in labels.items()}
    if (first, end, count) == (0, 1000, 1001):  # ImageNet as TensorFlow numbers it
        return {0: "background"} | {number + 1: name for number, name in labels.items()}
    if count == _COCO_IDS and labels.get(0) == "person" and end in (count - len(_UNUSED_COCO_IDS), count - 1):
        ids = [number for number in range(1, count) if end == count - 1 or number not in _UNUSED_COCO_IDS]
        return {ids[number]: name for number, name in labels.items()}
    raise InputError(f"the labels are for {end} classes, but the model has {count}")


def _name(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return " ".join(_SYNSET.sub("", quoted[2] if quoted else text).split())

"""Pairs the boxes that two runs of a detector find in one picture, and says how far apart each pair is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.types import Array
from tensorkiln.model.preprocessing.detectors import OVERLAP, possible_heads
from tensorkiln.model.preprocessing.geometry import Placement, place
from tensorkiln.tasks.vision.detections import Detection
from tensorkiln.tasks.vision.detector import Head
from tensorkiln.tasks.vision.subject import Subject

Arrays = Mapping[str, Array]

_SAME_PLACE = 0.5
"""The least overlap of two boxes of one object."""
_SAME_BOX = 0.95
"""That of what is surely one candidate."""
_SHORTEST_FULL_LIST = 10
_STRAY_PIXELS = 2  # of a mask, whose logits are at zero


@dataclass(frozen=True)
class Match:
    """A box that one run reports, and the other's box of that class and place.

    With the kind "marginal", the other run has that box but does not report it: it is under the threshold, another
    suppresses it, or another class is just ahead. It has no counterpart at the end of a full list, nor if it is
    "lost" or "added".
    """

    kind: Literal["paired", "marginal", "lost", "added"]
    box: Detection
    counterpart: Detection | None = None
    has_rival: bool = False
    """Without a counterpart: the other run reports another box there, of about the same score."""

    @property
    def score_change(self) -> float:
        return abs(self.box.score - self.counterpart.score) if self.counterpart else 0.0

    @property
    def overlap(self) -> float:
        return float(_overlaps([self.box], [self.counterpart])[0, 0]) if self.counterpart else 0.0

    @property
    def shift(self) -> float:
        """In pixels, of the edge or the corner that moves most."""
        if not (other := self.counterpart):
            return 0.0
        if self.box.corners is None or other.corners is None:
            return _largest(np.subtract(self.box.box, other.box))
        # A box that is turned by a right angle, with its sides exchanged, is the same box.
        return min(_largest(self.box.corners - np.roll(other.corners, turn, 0)) for turn in range(4))

    @property
    def keypoint_changes(self) -> tuple[float, float]:
        """The largest of a place, in pixels, and of a score."""
        if not self.counterpart or self.box.keypoints is None or self.counterpart.keypoints is None:
            return 0.0, 0.0
        changes = self.box.keypoints - self.counterpart.keypoints
        return _largest(changes[:, :2]), _largest(changes[:, 2:])

    @property
    def mask_change(self) -> float:
        """The share of the pixels in both boxes that only one of the masks has."""
        if not (other := self.counterpart) or self.box.mask is None or other.mask is None:
            return 0.0
        edges = np.ceil([self.box.box, other.box]).astype(int)
        (left, top), (right, bottom) = edges[:, :2].max(0), edges[:, 2:].min(0)
        changed = self.box.mask[top:bottom, left:right] != other.mask[top:bottom, left:right]
        return max(int(changed.sum()) - _STRAY_PIXELS, 0) / max(changed.size, 1)


def evident_head(subject: Subject, name: str | None, warn: Callable[[str], None]) -> Head | None:
    """None for a model that is no detector. One whose head is in doubt gets a warning, unless it is named."""
    if name is None and not possible_heads(subject.outputs, subject.layout.size, subject.metadata):
        return None
    try:
        return Head(subject, name=name)
    except InputError as error:
        warn(unless_named(error, name))
        return None


def unless_named(error: InputError, head: str | None) -> str:
    """A warning's text. Shapes alone may make a model look like a detector, so only a head that is named must fit."""
    if head is not None:
        raise error
    return f"boxes are not compared: {error}"


@dataclass(frozen=True)
class Matcher:
    """For inputs of one size. Boxes are in the pixels of the input, so those in its padding count too."""

    head: Head
    canvas: tuple[int, int]
    threshold: float
    margin: float
    """How near two scores are to count as tied."""

    @property
    def _whole(self) -> Placement:
        return place(self.canvas, self.canvas, "stretch")

    def boxes(self, arrays: Arrays) -> list[Detection]:
        return self.head.decode(arrays, self._whole, self.threshold)

    def unread(self, arrays: Arrays) -> list[str]:
        """The outputs on which no box depends."""

        def is_read(name: str) -> bool:
            try:
                return self.boxes({key: array for key, array in arrays.items() if key != name}) != boxes
            except (InputError, LookupError):
                return True

        boxes = self.boxes(arrays)
        return [name for name in arrays if not is_read(name)]

    def match(self, expected: Arrays, got: Arrays) -> list[Match]:
        """Raises `InputError` if the expected outputs are not the head's. If the others are not, every box is lost."""
        first = _Run(self, expected, self.boxes(expected))
        try:
            second, matches = _Run(self, got, self.boxes(got)), []
            pairs = _paired(first.boxes, second.boxes)
            for row, column in pairs.items():
                matches += _of_pair(Match("paired", first.boxes[row], second.boxes[column]), first, second)
            matches += self._alone("lost", first, set(pairs), second)
        except InputError:
            return [Match("lost", box) for box in first.boxes]
        return matches + self._alone("added", second, set(pairs.values()), first)

    def candidates(self, arrays: Arrays) -> list[Detection]:
        """Unsuppressed, and from a little under the threshold."""
        return self.head.decode(arrays, self._whole, max(self.threshold - self.margin, 0), 1)

    def _alone(self, kind: Literal["lost", "added"], own: _Run, taken: set[int], other: _Run) -> list[Match]:
        if not (alone := [box for at, box in enumerate(own.boxes) if at not in taken]):
            return []
        pairs, matches, listed = _paired(alone, other.hidden), [], [*other.boxes, *other.hidden]
        is_full = len(listed) >= _SHORTEST_FULL_LIST and abs(len(listed) - len(own.boxes)) <= 1
        for at, (box, overlaps) in enumerate(zip(alone, _overlaps(alone, other.boxes), strict=True)):
            near = [other.boxes[column] for column in np.flatnonzero(overlaps >= OVERLAP)]
            rivals = [each for each in near if abs(box.score - each.score) <= self.margin]
            if at in pairs:
                matches.append(Match("marginal", box, other.hidden[pairs[at]]))
            elif rival := next((each for each in rivals if self._are_classes_tied(box, each, own, other)), None):
                matches.append(Match("marginal", box, rival))
            elif is_full and abs(box.score - min(each.score for each in listed)) <= self.margin:
                matches.append(Match("marginal", box))
            else:
                matches.append(Match(kind, box, has_rival=bool(rivals)))
        return matches

    def _are_classes_tied(self, box: Detection, rival: Detection, own: _Run, other: _Run) -> bool:
        """Halfway between the two runs' outputs, tied classes keep their score, and exchanged ones do not."""
        if box.index == rival.index or any(
            np.shape(other.arrays.get(name, ())) != array.shape for name, array in own.arrays.items()
        ):
            return False
        try:
            between = self.candidates({name: array / 2 + other.arrays[name] / 2 for name, array in own.arrays.items()})
        except InputError:  # a list's classes are no longer whole
            return False
        least = min(box.score, rival.score) - self.margin / 2
        between = [each for each in between if each.index in (box.index, rival.index) and each.score >= least]
        return bool((_overlaps([box], between) >= _SAME_PLACE).any())


@dataclass
class _Run:
    matcher: Matcher
    arrays: Arrays
    boxes: list[Detection]

    @functools.cached_property
    def hidden(self) -> list[Detection]:
        """The candidates that it does not report."""
        reported = set(self.boxes)
        return [box for box in self.matcher.candidates(self.arrays) if box not in reported]


def _of_pair(pair: Match, first: _Run, second: _Run) -> list[Match]:
    """Two matches in its place, if each run suppresses the box that the other reports."""
    if pair.counterpart and pair.overlap < _SAME_BOX:
        sides = (pair.box, second.hidden), (pair.counterpart, first.hidden)
        apart = [Match("marginal", box, hidden[at]) for box, hidden in sides for at in _paired([box], hidden).values()]
        if len(apart) == 2 and all(
            each.overlap - each.score_change > pair.overlap - pair.score_change for each in apart
        ):
            return apart
    return [pair]


def _largest(changes: Array) -> float:
    """A NaN is as far as can be."""
    return float(np.nan_to_num(np.abs(changes, dtype=np.float32), nan=float(np.finfo(np.float32).max)).max(initial=0))


def _overlaps(first: Sequence[Detection], second: Sequence[Detection]) -> Array:
    """Intersection over union, of each with each."""
    rows, columns = (np.reshape([each.box for each in boxes], (-1, 2, 2)) for boxes in (first, second))
    sides = np.minimum(rows[:, None, 1], columns[:, 1]) - np.maximum(rows[:, None, 0], columns[:, 0])
    common, areas = sides.clip(0).prod(2), [(boxes[:, 1] - boxes[:, 0]).prod(1) for boxes in (rows, columns)]
    return np.asarray(common / (np.add.outer(*areas) - common))


def _paired(first: Sequence[Detection], second: Sequence[Detection]) -> dict[int, int]:
    """One to one, within a class, and the most alike first."""
    overlaps = _overlaps(first, second)
    are_alike = np.equal.outer(*([box.index for box in boxes] for boxes in (first, second)))
    changes = np.abs(np.subtract.outer(*([box.score for box in boxes] for boxes in (first, second))))
    rows, columns = np.nonzero(are_alike & (overlaps >= _SAME_PLACE))
    pairs: dict[int, int] = {}
    taken = set()
    for at in np.argsort((changes - overlaps)[rows, columns], kind="stable"):
        if rows[at] not in pairs and columns[at] not in taken:
            pairs[int(rows[at])] = int(columns[at])
            taken.add(columns[at])
    return pairs

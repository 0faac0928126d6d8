"""Judges a detector by its matched boxes, and says which differences of its outputs those excuse."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.types import Array
from tensorkiln.tasks.vision.classes import real_outputs
from tensorkiln.tasks.vision.detector import Head
from tensorkiln.tasks.vision.matching import Match, Matcher, unless_named
from tensorkiln.tools.verify.choices import Choice
from tensorkiln.tools.verify.measure import FLOAT_TOLERANCE, Arrays, Measure, differing
from tensorkiln.tools.verify.trial import Engine, Trial
from tensorkiln.tools.verify.witnesses import Witness

_SCORE_ROOM = 2
"""In tolerances. A sigmoid spreads a small part of its logits' range over most of its own."""


@dataclass(frozen=True)
class Boxes:
    head: str
    threshold: float
    is_same: bool | None
    """None where the boxes show nothing either way."""
    matched: int
    marginal: int
    changed: int
    lost: int
    added: int
    error: float
    """The largest of a pair."""
    is_near_tie: bool = False
    """Some boxes differ, but only because the model chooses otherwise among candidates that agree."""
    excused: Sequence[str] = ()
    """The outputs that differ, but give the same boxes."""


@dataclass(frozen=True)
class Judge:
    head: Head
    canvas: tuple[int, int]
    threshold: float
    named_head: str | None

    def compare(self, trial: Trial, expected: Arrays, got: Arrays, witness: Witness, engine: Engine) -> Boxes | None:
        """Of a float model, boxes excuse only the outputs that follow a choice of rows, and all the rows count."""
        measure, choice = trial.measure, Choice.of(trial)
        threshold = 0 if choice.outputs and not measure.is_coarse else self.threshold
        matcher = Matcher(self.head, self.canvas, threshold, measure.tolerance * _SCORE_ROOM)
        try:
            if not (matches := matcher.match(expected, got)) and choice.outputs:
                matcher = replace(matcher, threshold=0)
                matches = matcher.match(expected, got)
        except InputError as error:
            warnings.warn(unless_named(error, self.named_head), stacklevel=1)
            return None
        boxes = _counted(matcher, matches, measure)

        def are_same(first: Arrays, second: Arrays) -> bool:
            is_same = _counted(matcher, matcher.match(first, second), measure).is_same
            return is_same or _are_close(trial, first, second)

        if not boxes.is_same and _are_close(trial, expected, got):
            boxes = replace(boxes, is_same=True if matches else None, is_near_tie=bool(matches))
        elif not boxes.is_same and matches and choice.outputs:
            doubtful = self.threshold + matcher.margin
            may_be_tie = all(match.counterpart or match.has_rival or match.box.score < doubtful for match in matches)
            if may_be_tie and choice.explains(expected, got, witness, engine, are_same):
                boxes = replace(boxes, is_same=True, is_near_tie=True)
        if not boxes.is_same or not (wrong := differing(measure.compare_all(got, expected))):
            return boxes
        excusable = set(trial.names if measure.is_coarse else choice.outputs) - set(matcher.unread(expected))
        names = [each.name for each in wrong if each.name in excusable]
        return replace(
            boxes, excused=[name for name in names if _is_sound(got[name], expected[name], name in choice.outputs)]
        )


def _counted(matcher: Matcher, matches: Sequence[Match], measure: Measure) -> Boxes:
    errors = [_error(match, max(matcher.canvas)) for match in matches]
    pairs = zip(matches, errors, strict=True)
    kinds = Counter("changed" if error > measure.tolerance else match.kind for match, error in pairs)
    unchecked = sum(not match.counterpart for match in matches)
    is_same: bool | None = None
    if kinds["changed"] or kinds["lost"] or kinds["added"]:
        is_same = False
    elif len(matches) > 2 * unchecked:
        is_same = True
    counts = (kinds[kind] for kind in ("paired", "marginal", "changed", "lost", "added"))
    matched, marginal, changed, lost, added = counts
    worst = max(errors, default=0.0)
    return Boxes(matcher.head.name, matcher.threshold, is_same, matched, marginal, changed, lost, added, worst)


def _error(match: Match, side: int) -> float:
    moved, rescored = match.keypoint_changes
    return max(max(match.shift, moved) / side, max(match.score_change, rescored) / _SCORE_ROOM, match.mask_change)


def _are_close(trial: Trial, expected: Arrays, got: Arrays) -> bool:
    """Whether each element is within float32's tolerance, so that only a tie can have changed a box."""
    wanted, found = (real_outputs(arrays, trial.program.outputs) for arrays in (expected, got))
    tolerance = min(trial.measure.tolerance, FLOAT_TOLERANCE)
    return all(
        name in found and found[name].shape == array.shape and np.allclose(found[name], array, tolerance, tolerance)
        for name, array in wanted.items()
    )


def _is_sound(got: Array, expected: Array, is_chosen: bool) -> bool:
    """A choice may change the number of rows. Nothing excuses a NaN, which no box would show."""
    return bool((is_chosen or got.shape == expected.shape) and np.isfinite(got).all() and np.isfinite(expected).all())

"""A detector's error, by its matched boxes."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.model.preprocessing.picture_input import PictureInput
from tensorkiln.tasks.vision.detections import Detection
from tensorkiln.tasks.vision.detector import Head
from tensorkiln.tasks.vision.matching import Arrays, Match, Matcher
from tensorkiln.tasks.vision.viewer import canvas_of
from tensorkiln.tools.quantize.samples import Feeds

_MARGIN = 0.5
"""Of the threshold. A box whose score falls further below it is lost."""


@dataclass(frozen=True)
class Gauge:
    head: Head
    pictures: PictureInput
    names: Sequence[str]
    """Of the model's outputs."""
    threshold: float
    unread: Sequence[int] = ()
    """The positions of the outputs on which no box depends."""

    def matcher(self, feeds: Feeds) -> Matcher:
        canvas = canvas_of(self.pictures.layout, feeds[self.pictures.name].shape)
        return Matcher(self.head, canvas, self.threshold, self.threshold * _MARGIN)

    def named(self, outputs: Sequence[Any]) -> Arrays:
        return dict(zip(self.names, outputs, strict=True))

    def boxes(self, feeds: Feeds, outputs: Sequence[Any]) -> list[Detection]:
        return self.matcher(feeds).boxes(self.named(outputs))


@dataclass
class BoxDifference:
    """Over all the samples. It keeps no box, since each may have a mask."""

    gauge: Gauge
    kinds: Counter[str] = field(default_factory=Counter)
    errors: list[float] = field(default_factory=list)
    overlaps: list[float] = field(default_factory=list)
    score_changes: list[float] = field(default_factory=list)

    def add(self, feeds: Feeds, exact: Sequence[Any], rough: Sequence[Any]) -> None:
        for match in self.gauge.matcher(feeds).match(self.gauge.named(exact), self.gauge.named(rough)):
            self.kinds[match.kind] += 1
            self.errors.append(_error(match))
            if match.kind == "paired":
                self.overlaps.append(match.overlap)
                self.score_changes.append(match.score_change)

    @property
    def error(self) -> float:
        return statistics.fmean(self.errors or [0])

    def report(self) -> dict[str, Any]:
        return {
            "head": self.gauge.head.name,
            "threshold": self.gauge.threshold,
            "error": self.error,
            "matched": self.kinds["paired"],
            **{kind: self.kinds[kind] for kind in ("marginal", "lost", "added")},
            "overlap": statistics.fmean(self.overlaps) if self.overlaps else None,
            "score_change": statistics.fmean(self.score_changes) if self.score_changes else None,
        }


def _error(match: Match) -> float:
    """From 0 to 1: the largest of the changes. Points move in diagonals of their box."""
    if not match.counterpart:
        return 1.0
    moved, rescored = match.keypoint_changes
    points = max(moved, match.shift) / math.dist(match.box.box[:2], match.box.box[2:])
    return min(max(match.score_change, 1 - match.overlap, points, rescored, match.mask_change), 1.0)

"""Reads each kind of detector's outputs. `model/preprocessing/detectors.py` tells the kinds apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.types import Array

_SCORE_MARGIN = 0.1  # for quantised outputs
_LARGEST_FRACTION = 8
"""A coordinate that is an offset in a cell, or a fraction of the input, is below this. Most in pixels are not."""


@dataclass(frozen=True)
class Reading:
    """What a head is given."""

    head: str
    outputs: Mapping[str, Array]
    """In floats, by name and in order. The first picture of their batch is the one that counts."""
    canvas: tuple[int, int]
    """The input's height and width."""
    threshold: float
    class_count: int | None = None
    """That of the labels, if there are any."""
    keypoint_shape: tuple[int, int] | None = None

    @property
    def sides(self) -> Array:
        """What turns fractions of the input into a box's pixels."""
        return np.array(self.canvas[::-1] * 2, np.float32)

    def of_rank(self, rank: int) -> list[Array]:
        return [array for array in self.outputs.values() if array.ndim == rank]

    def misfit(self, problem: str) -> InputError:
        advice = "If it is another, say which with --head (in Python, head=)"
        return InputError(f"the output has the shape of {self.head}'s, but {problem}. {advice}")

    def check_scores(self, scores: Array) -> None:
        if scores.size and (scores.min() < -_SCORE_MARGIN or scores.max() > 1 + _SCORE_MARGIN):
            raise self.misfit("its scores are not from 0 to 1")


@dataclass(frozen=True)
class Candidates:
    """A row for each, in the pixels of the input."""

    boxes: Array
    """Left, top, right and bottom, before any rotation about the centre."""
    classes: Array
    scores: Array
    keypoints: Array | None = None
    """[rows, points, (x, y and perhaps a score)]."""
    angles: Array | None = None
    """In radians, clockwise."""
    coefficients: Array | None = None
    """Of the prototypes of masks."""

    def __getitem__(self, rows: Array) -> Candidates:
        return Candidates(**{name: array[rows] for name, array in vars(self).items() if array is not None})


@dataclass(frozen=True)
class Masks:
    prototypes: Array
    """[count, height, width], which cover the input."""
    are_cut_to_boxes: bool = True
    are_ultralytics: bool = False
    """It cuts the padding off before it resizes a mask, and leaves out a box whose mask is empty."""


@dataclass(frozen=True)
class Found:
    candidates: Candidates
    class_count: int | None = None
    """If the outputs tell."""
    are_overlapping: bool = False
    """Whether they still need suppression."""
    masks: Masks | None = None


Decoder = Callable[[Reading], Found]


def corners(centred: Array) -> Array:
    return np.concatenate([centred[:, :2] - (half := centred[:, 2:4] / 2), centred[:, :2] + half], 1)


def are_fractions(coordinates: Array) -> bool:
    """As the files for TFLite have them."""
    return bool(coordinates.size) and float(np.abs(coordinates).mean()) < _LARGEST_FRACTION


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))

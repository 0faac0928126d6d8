"""Trains until that no longer helps examples that are not learnt."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.tools.finetune.training import Trainer

Rows = Callable[[Array, Array], list[Array]]
"""The inputs for examples by their numbers, each in a numbered copy, of which 0 is not augmented."""
Stop = Literal["interrupted", "diverged"]
_WARMING_STEPS = 10


@dataclass(frozen=True)
class Plan:
    rate: float
    epochs: int
    patience: int
    """The epochs without gain after which it stops."""
    least_steps: int
    """Of an epoch."""
    smoothing: float = 0.0
    """What is judged and kept is a running mean of the epochs' weights, of which so much stays from epoch to epoch."""


@dataclass
class Fit:
    weights: list[Array]
    loss: float = math.inf
    epochs: int = 0
    """After so many, the weights were these."""
    stopped: Stop | None = None


class Fitter:
    def __init__(self, trainer: Trainer, rows: Rows, classes: Array, copies: int, random: np.random.Generator) -> None:
        self._trainer, self._rows, self._classes, self._copies, self._random = trainer, rows, classes, copies, random

    def _logits(self, weights: Sequence[Array], examples: Array) -> Array:
        size = self._trainer.batch_size
        batches = (np.resize(examples[start : start + size], size) for start in range(0, len(examples), size))
        parts = [self._trainer.logits(self._rows(each, 0 * each), weights) for each in batches]
        return np.concatenate(parts)[: len(examples)]

    def fit(
        self, initial: Sequence[Array], learnt: Array, judges: Array, plan: Plan, tick: Callable[[float], None]
    ) -> Fit:
        """The best weights by the loss of the `judges`, or without any the last. `tick` is told the epochs so far."""
        trainer, best, weights = self._trainer, Fit(list(initial)), list(initial)
        steps, shares = max(-(-len(learnt) // trainer.batch_size), plan.least_steps), self._shares(learnt)
        batches, hot = self._batches(learnt), np.eye(len(shares), dtype=FLOAT32) * shares / trainer.batch_size
        try:
            trainer.start(initial)
            best.loss = self._loss(initial, judges)
            for epoch in range(plan.epochs):
                for step in range(steps):
                    tick(epoch + step / steps)
                    examples, rate = next(batches), plan.rate * min((epoch * steps + step + 1) / _WARMING_STEPS, 1)
                    inputs = self._rows(examples, self._random.integers(self._copies, size=len(examples)))
                    if not math.isfinite(trainer.step(inputs, hot[self._classes[examples]], rate)):
                        raise FloatingPointError
                with np.errstate(all="ignore"):
                    pairs = zip(weights, trainer.weights, strict=True)
                    loss = self._loss(weights := [new + (old - new) * plan.smoothing for old, new in pairs], judges)
                if not math.isfinite(loss) or not all(np.isfinite(each).all() for each in weights):
                    raise FloatingPointError
                if loss < best.loss or not len(judges):
                    best = Fit(weights, loss, epoch + 1)
                elif epoch + 1 - best.epochs >= plan.patience:
                    break
        except (FloatingPointError, KeyboardInterrupt) as error:
            best.stopped = "diverged" if isinstance(error, FloatingPointError) else "interrupted"
        return best

    def _shares(self, examples: Array) -> Array:
        """Each class weighs the same, and an example 1 on average."""
        counts = np.bincount(self._classes[examples], minlength=self._classes.max() + 1)
        return np.asarray(len(examples) / np.count_nonzero(counts) / np.maximum(counts, 1), FLOAT32)

    def _batches(self, examples: Array) -> Iterator[Array]:
        waiting, size = examples[:0], self._trainer.batch_size
        while True:
            while len(waiting) < size:
                waiting = np.concatenate([waiting, self._random.permutation(examples)])
            yield waiting[:size]
            waiting = waiting[size:]

    def _loss(self, weights: Sequence[Array], examples: Array) -> float:
        if not len(examples):
            return 0.0
        logits, classes = self._logits(weights, examples), self._classes[examples]
        losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(len(examples)), classes]
        return float((losses * self._shares(examples)[classes]).mean())

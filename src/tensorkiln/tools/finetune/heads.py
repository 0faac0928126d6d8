"""Fits a new head to features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends import Backend
from tensorkiln.errors import InputError
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32, Array, UnknownType
from tensorkiln.tools.finetune.examples import FOLDS, HELD_OUT, Sorted
from tensorkiln.tools.finetune.fitting import Fit, Fitter, Plan, Stop
from tensorkiln.tools.finetune.settings import Settings
from tensorkiln.tools.finetune.surgery import Standard
from tensorkiln.tools.finetune.training import Trainable, Trainer

_HEAD_BATCH, _HEAD_EPOCHS, _HEAD_PATIENCE, _HEAD_STEPS = 64, 80, 8, 20
_HEAD_RATE = 0.04  # over the root of the features' width, so that a step moves the logits alike for any


@dataclass(frozen=True)
class Head:
    standard: Standard
    weights: Sequence[Array]
    of_first_fold: Sequence[Array]
    """Weights that have not learnt that fold."""
    stopped: Stop | None


def fit_head(features: Array, data: Sorted, backend: Backend, settings: Settings) -> Head:
    """The features are [examples, copies, width].

    It is the mean of a head for each fold: so every example is learnt, and no held-out one decides when to stop.
    """
    fits = _fit_folds(features, standard := _standard_of(features, data), data, backend, settings)
    if not (begun := [fit.weights for fit in fits if fit.epochs]) and fits[-1].stopped == "interrupted":
        raise KeyboardInterrupt
    weights, biases = (np.mean(arrays, 0) for arrays in zip(*begun or [fits[0].weights], strict=True))
    return Head(standard, [weights, biases], fits[0].weights, fits[-1].stopped)


def _standard_of(features: Array, data: Sorted) -> Standard:
    """A feature that hardly varies is not blown up to the others' size."""
    if not np.isfinite(sums := features.sum((1, 2))).all():
        raise InputError(
            f"the model gives NaNs or infinities for {data.examples[int(np.isfinite(sums).argmin())].name}"
        )
    plain = features[np.not_equal(data.folds, HELD_OUT), 0]
    if not (variances := plain.var(0)).any():
        raise InputError(
            "the model's features are the same for every example: check the normalisation, or give --tensor"
        )
    return Standard(plain.mean(0), np.sqrt(2 / (variances + variances.mean())))


def _fit_folds(features: Array, standard: Standard, data: Sorted, backend: Backend, settings: Settings) -> list[Fit]:
    (_, copies, width), build, count = features.shape, NativeBuilder(graph := Graph()), len(data.labels)
    constants = list(map(Value.of, blank := [np.zeros((width, count), FLOAT32), np.zeros(count, FLOAT32)]))
    logits = build("add", build("matmul", graph.add_input(UnknownType()), constants[0]), constants[1])
    network = Trainable.of(Program(graph, [Port("features", FLOAT32, (1, width))], [], {}), logits, constants)
    plan, fits = Plan(_HEAD_RATE / width**0.5, _HEAD_EPOCHS, _HEAD_PATIENCE, _HEAD_STEPS), list[Fit]()

    def rows(examples: Array, numbers: Array) -> list[Array]:
        return [standard(features[examples, numbers])]

    def tick(epochs: float) -> None:
        settings.progress("Fitting the head", len(fits) * plan.epochs + int(epochs), FOLDS * plan.epochs)

    trainer = Trainer(network, _HEAD_BATCH, backend)
    fitter = Fitter(trainer, rows, np.array(data.classes), copies, np.random.default_rng(settings.seed))
    for fold in [fold for fold in range(FOLDS) if fold in data.folds] or [0]:
        fits.append(fitter.fit(blank, *data.parts(fold), plan, tick))
        if fits[-1].stopped:
            break
    return fits

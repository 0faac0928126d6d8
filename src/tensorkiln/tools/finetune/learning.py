"""Fits a new head to features, and then perhaps a model's last layers with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.backends import Backend
from tensorkiln.errors import InputError
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32, Array, UnknownType
from tensorkiln.tools.finetune.examples import FOLDS, HELD_OUT, Progress, Sorted
from tensorkiln.tools.finetune.fitting import Fit, Fitter, Plan
from tensorkiln.tools.finetune.surgery import Standard
from tensorkiln.tools.finetune.training import Trainable, Trainer

_HEAD_BATCH, _HEAD_EPOCHS, _HEAD_PATIENCE, _HEAD_STEPS = 64, 80, 8, 20
_HEAD_RATE = 0.04  # over the root of the features' width, so that a step moves the logits alike for any


def parts_of(data: Sorted, fold: int) -> tuple[Array, Array]:
    """The examples that are learnt, and those that decide when to stop."""
    folds = np.array(data.folds)
    return np.flatnonzero((folds != fold) & (folds != HELD_OUT)), np.flatnonzero(folds == fold)


def standard_of(features: Array, data: Sorted) -> Standard:
    """The features are [examples, copies, width]. One that hardly varies is not blown up to the others' size."""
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


def blank_head(width: int, classes: int) -> list[Array]:
    return [np.zeros((width, classes), FLOAT32), np.zeros(classes, FLOAT32)]


def fit_heads(
    features: Array, standard: Standard, data: Sorted, backend: Backend, seed: int, progress: Progress
) -> list[Fit]:
    """One for each fold. Their mean has learnt from every example, and none of them was stopped by a held-out one."""
    (_, copies, width), build = features.shape, NativeBuilder(graph := Graph())
    constants = list(map(Value.of, blank := blank_head(width, len(data.labels))))
    logits = build("add", build("matmul", graph.add_input(UnknownType()), constants[0]), constants[1])
    network = Trainable.of(Program(graph, [Port("features", FLOAT32, (1, width))], [], {}), logits, constants)
    plan, fits = Plan(_HEAD_RATE / width**0.5, _HEAD_EPOCHS, _HEAD_PATIENCE, _HEAD_STEPS), list[Fit]()

    def rows(examples: Array, numbers: Array) -> list[Array]:
        return [standard(features[examples, numbers])]

    trainer = Trainer(network, _HEAD_BATCH, backend)
    fitter = Fitter(trainer, rows, np.array(data.classes), copies, np.random.default_rng(seed))
    for fold in [fold for fold in range(FOLDS) if fold in data.folds] or [0]:

        def tick(epochs: float, before: int = fold * plan.epochs) -> None:
            progress("Fitting the head", before + int(epochs), FOLDS * plan.epochs)

        fits.append(fitter.fit(blank, *parts_of(data, fold), plan, tick))
        if fits[-1].stopped:
            break
    return fits


def mean_of(fits: Sequence[Fit]) -> Fit:
    begun = [fit.weights for fit in fits if fit.epochs] or [fits[0].weights]
    return replace(fits[-1], weights=[np.mean(arrays, 0) for arrays in zip(*begun, strict=True)])

"""Trains a model's last layers together with its new head."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from tensorkiln.backends import Backend
from tensorkiln.ir.graph import Value
from tensorkiln.ir.program import Program
from tensorkiln.ir.types import Array
from tensorkiln.tools.finetune.examples import Sorted
from tensorkiln.tools.finetune.feeders import Feeder
from tensorkiln.tools.finetune.fitting import Fit, Fitter, Plan
from tensorkiln.tools.finetune.settings import Settings
from tensorkiln.tools.finetune.store import Store
from tensorkiln.tools.finetune.training import Trainable, Trainer

_PATIENCE, _LEAST_STEPS, _SMOOTHING = 8, 10, 0.7
_RATE, _FEW_LAYERS, _USUAL_WEIGHT = 1e-4, 5, 0.05


def _pace(weights: Array) -> float:
    """Adam moves every weight alike, which would wreck the small ones that a folded norm or raw pixels leave."""
    return min(float(np.sqrt(np.mean(weights**2))) / _USUAL_WEIGHT, 1.0) or 1.0


def train_layers(
    program: Program,
    logits: Value,
    constants: Sequence[Value],
    initial: Sequence[Array],
    feeder: Feeder,
    data: Sorted,
    backend: Backend,
    settings: Settings,
) -> Fit:
    """It has no epochs unless the first fold gains, which the initial head must not have learnt."""
    count = sum(array.ndim > 1 for array in initial) - 1  # each layer's change adds to that of the features
    rate = settings.learning_rate or _RATE * min(_FEW_LAYERS / count, 1)
    plan = Plan(rate, settings.epochs, _PATIENCE, _LEAST_STEPS, _SMOOTHING)

    def tick(epochs: float) -> None:
        settings.progress("Training the layers", int(100 * epochs), 100 * plan.epochs)

    with closing(Store()) as store:
        try:
            settings.progress("Compiling the frozen layers", 0, 0)
            frozen = backend.compile((network := Trainable.of(program, logits, constants)).frozen)
            for example, copy, feeds in feeder.all_feeds(data, settings, "Running the frozen layers"):
                store.add(example, copy, frozen.run(feeds))
            del frozen
        except KeyboardInterrupt:
            return Fit([], stopped="interrupted")
        trainer = Trainer(network, settings.batch_size, backend, list(map(_pace, initial)))
        fitter = Fitter(
            trainer, store.rows, np.array(data.classes), feeder.copies, np.random.default_rng(settings.seed)
        )
        settings.progress("Compiling the training step", 0, 0)
        fit = fitter.fit(network.to_parameters(initial), *data.parts(0), plan, tick)
    return replace(fit, weights=network.to_constants(fit.weights))

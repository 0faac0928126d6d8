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

_PATIENCE, _LEAST_STEPS = 4, 8


def train_layers(
    program: Program,
    logits: Value,
    constants: Sequence[Value],
    initial: Sequence[Array],
    feeder: Feeder,
    data: Sorted,
    backend: Backend,
    settings: Settings,
) -> tuple[Fit, Array | None]:
    """With the held-out logits, if it has gained. The first fold decides that, which the head must not have learnt."""
    plan = Plan(settings.learning_rate, settings.epochs, _PATIENCE, _LEAST_STEPS)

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
            return Fit([], stopped="interrupted"), None
        trainer, random = Trainer(network, settings.batch_size, backend), np.random.default_rng(settings.seed)
        fitter = Fitter(trainer, store.rows, np.array(data.classes), feeder.copies, random)
        settings.progress("Compiling the training step", 0, 0)
        fit = fitter.fit(network.to_parameters(initial), *data.parts(0), plan, tick)
        held_out = fitter.logits(fit.weights, data.held_out) if fit.epochs else None
    return replace(fit, weights=network.to_constants(fit.weights)), held_out

"""Fine-tunes a model that takes pictures or arrays: a head, and then perhaps the last layers with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.backends import Backend
from tensorkiln.ir.graph import Value
from tensorkiln.ir.program import Program
from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.model.layers import exposing
from tensorkiln.model.state import State
from tensorkiln.model.variants import Variants
from tensorkiln.tools.finetune import surgery
from tensorkiln.tools.finetune.examples import Example, Sorted, sort_out
from tensorkiln.tools.finetune.feeders import Feeder
from tensorkiln.tools.finetune.heads import fit_head
from tensorkiln.tools.finetune.layers import train_layers
from tensorkiln.tools.finetune.report import Tuned
from tensorkiln.tools.finetune.settings import Settings
from tensorkiln.tools.finetune.training import Trainable


def tune_network(feeder: Feeder, examples: Sequence[Example], settings: Settings) -> Tuned:
    program, backend, data = feeder.program, settings.backend(), sort_out(examples, feeder.digest, settings)
    settings.progress("Compiling", 0, 0)
    sample = next(feeder.feeds(data.examples[0], np.random.default_rng(0)))
    ports = [replace(port, shape=array.shape) for port, array in zip(program.inputs, sample, strict=True)]
    fixed, found = replace(program, inputs=ports), surgery.find_features(program, ports, sample, settings.tensor)
    names, constants = list[str](), list[Value]()
    if settings.layers:
        count = None if settings.layers == "all" else int(settings.layers)
        names, constants = surgery.loosen_layers(program, found.value, count)
        Trainable.of(fixed, found.value, constants).check(settings.batch_size)
    head = fit_head(_features(exposing(fixed, [found.value]), feeder, data, backend, settings), data, backend, settings)
    logits, own = surgery.add_head(program, found.value, head.standard, head.weights)
    tuned = Tuned(program, data, feeder.answer, found.name, head.stopped)
    if constants and not head.stopped:
        initial = [*(np.asarray(x.constant) for x in constants), *head.of_first_fold]
        fit = train_layers(fixed, logits, constants + own, initial, feeder, data, backend, settings)
        tuned = replace(tuned, stopped=fit.stopped, epochs=fit.epochs)
        if fit.epochs:
            tuned = replace(tuned, layers=names)
            for constant, array in zip(constants + own, fit.weights, strict=True):
                constant.replace_with(Value.of(array))
    return replace(tuned, program=surgery.end_with(program, logits))


def _features(program: Program, feeder: Feeder, data: Sorted, backend: Backend, settings: Settings) -> Array:
    """[examples, copies, width], with zeros for those that are held out. Each example starts from a fresh state."""
    model, features = Variants(lambda: program, backend), np.zeros(0, FLOAT32)
    for example, copy, feeds in feeder.all_feeds(data, settings, "Running the model"):
        row = model.run(feeds, State(b""))[0][0]
        if not features.size:
            features = np.zeros((len(data.examples), feeder.copies, len(row)), FLOAT32)
        features[example, copy] = row
    return features

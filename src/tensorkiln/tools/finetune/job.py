"""From a model and labelled examples to a saved classifier and its report."""

from __future__ import annotations

import hashlib
import itertools
import math
import numbers
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.backends import Backend
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.formats.source import Location
from tensorkiln.ir.graph import Value
from tensorkiln.ir.program import LABELS_KEY, Program
from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.model.layers import exposing
from tensorkiln.model.loading import choose_backend
from tensorkiln.model.reading import read_program
from tensorkiln.model.saving import checked_destination, save_program
from tensorkiln.model.state import State
from tensorkiln.model.variants import Variants
from tensorkiln.tasks.embedding import open_encoder
from tensorkiln.tasks.kinds import kind_of
from tensorkiln.tools.finetune import surgery
from tensorkiln.tools.finetune.examples import HELD_OUT, Example, Progress, Sorted, list_folder, sort_out
from tensorkiln.tools.finetune.fitting import Fit, Fitter, Plan
from tensorkiln.tools.finetune.learning import fit_heads, mean_of, parts_of, standard_of
from tensorkiln.tools.finetune.report import judged
from tensorkiln.tools.finetune.store import Store
from tensorkiln.tools.finetune.subjects import Arrays, Feeder, Pictures, list_arrays, read_text
from tensorkiln.tools.finetune.training import Trainable, Trainer

FileName = str | os.PathLike[str]
_PATIENCE, _LEAST_STEPS = 4, 8
_RANGES = {
    "augmentations": (0, 64),
    "epochs": (1, 10**6),
    "batch_size": (1, 4096),
    "seed": (0, 2**63),
    "layers": (0, 10**6),
}
_ARRAY_SUFFIXES = (".npy", ".npz")


@dataclass(frozen=True)
class Settings:
    layers: int | str
    tensor: str | None
    holdout: float
    augmentations: int
    flip: bool
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    size: int | tuple[int, int] | None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            given = getattr(self, name)
            if (name, given) != ("layers", "all") and not (
                isinstance(given, numbers.Integral) and least <= int(given) <= most
            ):
                raise InputError(f"{name}={given!r}: it must be a whole number from {least} to {most:,}")
        for name, limit in (("holdout", 1.0), ("learning_rate", math.inf)):
            if not isinstance(given := getattr(self, name), numbers.Real) or not 0 < float(given) < limit:
                raise InputError(f"{name}={given!r}: it must be above 0 and below {limit:g}")


@dataclass(frozen=True)
class _Result:
    program: Program
    data: Sorted
    logits: Array
    """Of the held-out examples."""
    facts: Mapping[str, Any]


class Job:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings, self._progress = settings, progress

    def run(
        self, source: Location, data: str, output: FileName, page: FileName | None, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        began, name = time.monotonic(), os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
        own = [Path(path) for path in (name, data) if path and os.path.isfile(path)]
        destination = checked_destination(output, own, (".kiln",))
        backend = choose_backend(
            options.get("backend", "cpu"), options.get("threads"), "f32", options.get("target"), options.get("device")
        )
        if not os.path.exists(data):
            raise InputError(f"cannot read {data}: there is no such folder or file")
        if name and kind_of(name):
            result = self._on_texts(name, Path(data), backend, options)
        else:
            result = self._on_tensors(source, Path(data), backend, options)
        self._progress("Saving", 0, 0)
        labels = {LABELS_KEY: "\n".join(result.data.labels)}
        save_program(replace(result.program, metadata={**result.program.metadata, **labels}), destination)
        if stopped := result.facts["stopped"]:
            cause = (
                "was interrupted"
                if stopped == "interrupted"
                else "gave a loss that is not finite (try a lower learning rate)"
            )
            warnings.warn(f"training {cause}: {destination} has the best weights up to then", stacklevel=3)
        return {
            "output": str(destination),
            **judged(result.data, result.logits),
            **result.facts,
            "seconds": time.monotonic() - began,
        }

    def _sorted(self, examples: Sequence[Example], digest: Any) -> Sorted:
        return sort_out(examples, digest, self._settings.holdout, self._settings.seed, self._progress)

    def _on_texts(self, name: str, path: Path, backend: Backend, options: Mapping[str, Any]) -> _Result:
        opened = open_encoder("embedder", name, options.get("weights"), options.get("pooling"))
        from tensorkiln.tasks.embedding.models import Embedder

        if self._settings.layers or self._settings.tensor:
            raise UnsupportedError("an embedder gets a head on its vectors: --layers and --tensor do not apply")
        data = self._sorted(list_folder(path), lambda example: hashlib.sha256(read_text(example).encode()).digest())
        features = Embedder(opened, backend, None).embed(
            map(read_text, data.examples), progress=lambda done: self._progress("Embedding", done, len(data.examples))
        )[:, None]
        standard, program = standard_of(features, data), opened.read()
        head = mean_of(fit_heads(features, standard, data, backend, self._settings.seed, self._progress))
        logits, _ = surgery.add_head(program, program.graph.outputs[0], standard, head.weights)
        program = replace(surgery.end_with(program, logits, 1), metadata=opened.description.to_metadata())
        facts: dict[str, Any] = {"features": program.outputs[0].name, "layers": [], "stopped": head.stopped}
        return _Result(program, data, _held_out_logits(features, standard, head, data), facts)

    def _on_tensors(self, source: Location, path: Path, backend: Backend, options: Mapping[str, Any]) -> _Result:
        settings, examples = self._settings, list_folder(path) if path.is_dir() else list_arrays(path)
        chosen = {
            key: options[key] for key in ("shapes", "outputs", "signature", "operators", "inputs") if key in options
        }
        feeder: Feeder
        if path.is_dir() and 2 * sum(each.content.suffix.lower() in _ARRAY_SUFFIXES for each in examples) <= len(
            examples
        ):
            source = (
                feeder := Pictures(source, settings.size, options, settings.augmentations, flips=settings.flip)
            ).location
            program = read_program(source, **chosen)
        else:
            feeder = Arrays((program := read_program(source, **chosen)).inputs)
        data = self._sorted(examples, feeder.digest)
        sample = next(feeder.feeds(data.examples[0], np.random.default_rng(0)))
        fixed = replace(
            program,
            inputs=[replace(port, shape=array.shape) for port, array in zip(program.inputs, sample, strict=True)],
        )
        found = surgery.find_features(program, fixed.inputs, sample, settings.tensor)
        names, constants = list[str](), list[Value]()
        if settings.layers:
            names, constants = surgery.loosen_layers(
                program, found.value, None if settings.layers == "all" else int(settings.layers)
            )
            Trainable.of(fixed, found.value, constants)  # which names what has no gradient, before any work is done
        self._progress("Compiling", 0, 0)
        model, features = Variants(lambda: exposing(fixed, [found.value]), backend), None
        for example, copy, feeds in self._all_feeds(feeder, data, "Running the model"):
            row = model.run(feeds, State(b""))[0][0]
            features = (
                np.zeros((len(data.examples), feeder.copies, len(row)), FLOAT32) if features is None else features
            )
            features[example, copy] = row
        assert features is not None
        del model
        fits = fit_heads(
            features, standard := standard_of(features, data), data, backend, settings.seed, self._progress
        )
        head = mean_of(fits)
        logits, own = surgery.add_head(program, found.value, standard, head.weights)
        held_out = _held_out_logits(features, standard, head, data)
        facts: dict[str, Any] = {"features": found.name, "layers": [], "stopped": head.stopped}
        if constants and not head.stopped:
            network, initial = Trainable.of(fixed, logits, constants + own), [np.asarray(x.constant) for x in constants]
            fit, trained = self._train_layers(network, [*initial, *fits[0].weights], feeder, data, backend)
            facts |= {"stopped": fit.stopped, "epochs": fit.epochs}
            if trained is not None:
                held_out, facts["layers"] = trained, names
                for constant, array in zip(constants + own, network.to_constants(fit.weights), strict=True):
                    constant.replace_with(Value.of(array))
            elif not fit.stopped:
                warnings.warn(
                    "training the layers did not improve on the head alone, so they stay as they were", stacklevel=4
                )
        program = replace(surgery.end_with(program, logits), metadata={**program.metadata, **feeder.metadata})
        return _Result(program, data, held_out, facts)

    def _all_feeds(self, feeder: Feeder, data: Sorted, activity: str) -> Iterator[tuple[int, int, list[Array]]]:
        for number, (example, fold) in enumerate(zip(data.examples, data.folds, strict=True)):
            self._progress(activity, number, len(data.examples))
            feeds = feeder.feeds(example, np.random.default_rng([self._settings.seed, number]))
            for copy, arrays in enumerate(itertools.islice(feeds, 1 if fold == HELD_OUT else feeder.copies)):
                yield number, copy, arrays

    def _train_layers(
        self, network: Trainable, initial: Sequence[Array], feeder: Feeder, data: Sorted, backend: Backend
    ) -> tuple[Fit, Array | None]:
        """With the held-out logits, if it has gained. The first fold decides that, which its head has not learnt."""
        settings, fit = self._settings, Fit([])
        plan = Plan(settings.learning_rate, settings.epochs, _PATIENCE, _LEAST_STEPS)
        with closing(Store()) as store:
            try:
                frozen = backend.compile(network.frozen)
                for example, copy, feeds in self._all_feeds(feeder, data, "Running the frozen layers"):
                    store.add(example, copy, frozen.run(feeds))
                del frozen
                self._progress("Compiling the training step", 0, 0)
            except KeyboardInterrupt:
                return replace(fit, stopped="interrupted"), None
            trainer = Trainer(network, settings.batch_size, backend)
            fitter = Fitter(
                trainer, store.rows, np.array(data.classes), feeder.copies, np.random.default_rng(settings.seed)
            )

            def tick(epochs: float) -> None:
                self._progress("Training the layers", int(100 * epochs), 100 * plan.epochs)

            fit = fitter.fit(network.to_parameters(initial), *parts_of(data, 0), plan, tick)
            return fit, fitter.logits(
                fit.weights, np.flatnonzero(np.equal(data.folds, HELD_OUT))
            ) if fit.epochs else None


def _held_out_logits(features: Array, standard: surgery.Standard, head: Fit, data: Sorted) -> Array:
    return np.asarray(standard(features[np.equal(data.folds, HELD_OUT), 0]) @ head.weights[0] + head.weights[1])

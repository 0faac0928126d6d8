"""One quantisation, from the source to the files and the report."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorkiln.backends.profiling import Profiler
from tensorkiln.errors import Error, InputError, ModelError, UnsupportedError
from tensorkiln.formats.source import Location, Source, locate
from tensorkiln.ir.graph import Value
from tensorkiln.ir.program import Program
from tensorkiln.ir.types import Array
from tensorkiln.model.layers import Layer, exposing, find_layers, form_of, quantized_node
from tensorkiln.model.loading import choose_backend
from tensorkiln.model.model import Model
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.reading import read_program
from tensorkiln.model.saving import checked_destination, write_model
from tensorkiln.model.variants import Variants
from tensorkiln.system.atomic import creating, drafting
from tensorkiln.tools.quantize import budget, measuring
from tensorkiln.tools.quantize.boxes import Gauge
from tensorkiln.tools.quantize.calibration import METHODS, Calibration, calibrate
from tensorkiln.tools.quantize.measuring import Tally, answers, compare, has_signal
from tensorkiln.tools.quantize.page import render_page
from tensorkiln.tools.quantize.rewriting import ACTIVATION_TYPES, MODES, Recipe
from tensorkiln.tools.quantize.samples import Feeds, Progress, Samples, list_samples
from tensorkiln.tools.quantize.sight import Sight

FileName = str | os.PathLike[str]

_HELD_OUT_ONE_IN = 4
_MOST_MEASURED, _MOST_TRACED, _MOST_RANKED = 64, 8, 3
_USUAL_BUDGET, _FOUR_BIT_BUDGET = 0.05, 0.2  # four bits alone cost a layer about 10%
_SLOWER = 1.05  # beyond the noise of the timing


@dataclass(frozen=True)
class Settings:
    data: FileName | None
    mode: str
    calibration: str
    percentile: float
    bias_correction: bool
    block_size: int
    max_error: float | None
    threads: int | None
    head: str | None
    threshold: float

    @property
    def budget(self) -> float | None:
        """None where there is none: without data, or for an infinite `max_error`."""
        if self.data is None or self.max_error == np.inf:
            return None
        return self.max_error or (_FOUR_BIT_BUDGET if self.mode == "weights4" else _USUAL_BUDGET)

    def check(self) -> None:
        choices = {
            "mode": (self.mode, MODES),
            "calibration": (self.calibration, METHODS),
        }
        for name, (given, known) in choices.items():
            if given not in known:
                raise UnsupportedError(f"{name}={given!r}: it must be one of {', '.join(known)}")
        if self.mode == "int16" and self.calibration in ("mse", "entropy"):
            raise UnsupportedError(f"calibration={self.calibration!r} is for 8 bits: use minmax or percentile")
        if not 50 < self.percentile <= 100:
            raise UnsupportedError(f"percentile={self.percentile!r}: it must be above 50 and at most 100")
        if not isinstance(self.block_size, int) or self.block_size < 2:
            raise UnsupportedError(f"block_size={self.block_size!r}: it must be an integer of at least 2")
        if self.max_error is not None and not self.max_error > 0:
            raise UnsupportedError(f"max_error={self.max_error!r}: it must be a positive number, such as 0.02")
        if not 0 < self.threshold <= 1:
            raise UnsupportedError(f"threshold={self.threshold!r}: it must be above 0 and at most 1")
        if self.data is None and (self.mode in ACTIVATION_TYPES or self.max_error not in (None, np.inf)):
            needy = f"mode={self.mode!r}" if self.mode in ACTIVATION_TYPES else "max_error"
            raise InputError(f"{needy} needs data: a folder of samples")


@dataclass(frozen=True)
class _Outcome:
    kept: set[Layer]
    program: Program
    results: Sequence[Value]
    model: Model
    tally: Tally


class Quantizer:
    def __init__(self, settings: Settings, preprocessing: Preprocessing, progress: Progress) -> None:
        settings.check()
        self._settings, self._preprocessing, self._progress = settings, preprocessing, progress
        self._backend = choose_backend("cpu", settings.threads, "f32", None)

    def run(
        self, location: Location, wanted: Mapping[str, Any], output: FileName, page: FileName | None
    ) -> dict[str, Any]:
        source = Source(location)
        program = read_program(source, **wanted)
        own = [locate(source.name)] if isinstance(location, str | os.PathLike) else []
        own += [path.parent / name for path in own for name in source.names_beside]
        destinations = [checked_destination(output, own, (".kiln",))]
        if page is not None:
            destinations.append(checked_destination(page, [*own, *destinations], (".html", ".htm")))
        if node := quantized_node(program):
            raise ModelError(
                f"{source.name} is already quantised, as its {node.describe()} shows: give the float model"
            )
        if not (layers := find_layers(program)):
            raise UnsupportedError(f"{source.name} has no convolution, product or table with weights in its main graph")
        paths = [] if self._settings.data is None else list_samples(self._settings.data)
        sight = Sight.of(location, wanted, program, self._preprocessing, self._settings.head, paths)
        quantized, measured = self._quantize(
            program, layers, Samples(program.inputs, paths, sight.pictures, self._progress), sight
        )
        quantized = replace(quantized, metadata=program.all_metadata() | sight.record())
        before = len(source.data) + sum(len(source.beside(name)) for name in list(source.names_beside))
        self._progress(f"Writing {os.fsdecode(output)}", 0, 0)
        with ExitStack() as stack:
            drafts = [stack.enter_context(drafting(path)) for path in destinations]
            with creating(drafts[0]) as file:
                write_model(file, quantized)
            sizes = {"before": before, "after": drafts[0].stat().st_size}
            report = {"source": source.name, "output": os.fsdecode(output), "bytes": sizes, **measured}
            for draft in drafts[1:]:
                with creating(draft) as file:
                    file.write(render_page(report))
        for message in report["warnings"]:
            warnings.warn(message, stacklevel=3)
        return report

    def _compile(self, program: Program, what: str, profiler: Profiler | None = None) -> Model:
        self._progress(f"Compiling {what}", 0, 0)
        return Model(Variants(lambda: program, profiler or self._backend))

    def _split(self, samples: Samples) -> tuple[Samples, Samples]:
        """(those to calibrate on, those to measure on)."""
        data = self._settings.data
        if data is None:
            return samples, samples
        distinct, telling = samples.screened()
        if not telling.paths:
            blank = "each is blank, such as all zeros or one colour, and so can neither calibrate nor measure"
            raise InputError(f"{os.fsdecode(data)} holds no useful sample: {blank}. Give real inputs of the model")
        if len(telling) < 2 and self._settings.max_error not in (None, np.inf):
            alone = "holds one sample, without repeats and blanks"
            raise InputError(f"{os.fsdecode(data)} {alone}: max_error needs another, to hold out")
        if len(telling) < 2 or self._settings.budget is None:
            return distinct, telling.spread(_MOST_MEASURED)
        held_out = telling.spread(min(max(len(telling) // _HELD_OUT_ONE_IN, 1), _MOST_MEASURED))
        return distinct.without(held_out), held_out

    def _quantize(
        self, program: Program, layers: Sequence[Layer], samples: Samples, sight: Sight
    ) -> tuple[Program, dict[str, Any]]:
        settings = self._settings
        training, testing = self._split(samples)
        is_static = settings.mode in ACTIVATION_TYPES
        calibrated = [layer for layer in layers if is_static and layer.form.kind != "stored"]
        inputs = dict.fromkeys(x for layer in calibrated for x in (layer.source, layer.node.inputs[0]))
        watched = [*(layer.node.output for layer in layers), *inputs]
        exact = self._compile(program, "the float model")
        observer = self._compile(exposing(program, watched), "the float model with its inner tensors")

        def observe(activity: str, samples: Samples = training) -> Iterator[tuple[str, Mapping[Value, Array]]]:
            for name, feeds in samples.stream(activity):
                yield name, dict(zip(watched, answers(observer, name, feeds), strict=True))

        def run_exactly(samples: Samples) -> Iterator[tuple[Feeds, list[Any]]]:
            return ((feeds, answers(exact, name, feeds)) for name, feeds in samples.stream("Looking for boxes"))

        gauge = sight.gauge(run_exactly(testing), settings.threshold)
        _, tensors = next(observe("Counting the arithmetic", testing))
        costs = {layer: layer.multiply_adds(tensors[layer.node.output].size) for layer in layers}
        del tensors
        calibration = Calibration()
        if calibrated:
            method = settings.calibration, settings.percentile
            calibration = calibrate(
                calibrated, observe, *method, correct_bias=settings.bias_correction, equalize=settings.mode == "int8"
            )
        recipe = Recipe(program, layers, settings.mode, settings.block_size, calibration)
        # Nothing shows what range such a layer needs, nor what a wrong one would cost.
        unseen = {layer for layer in calibrated if not any(calibration.ranges[layer.source])}
        outcome = plain = self._attempt(recipe, unseen, exact, testing, gauge)
        if settings.data is not None and (len(unseen) == len(layers) or not has_signal(plain.tally.differences)):
            silent = "the layers' inputs, or the outputs, are all zeros, NaNs or empty"
            raise InputError(f"the samples in {os.fsdecode(settings.data)} can measure nothing: for them, {silent}")
        errors: dict[Layer, float] = {}
        if (most := settings.budget) and plain.tally.error > most:
            switched = self._compile(recipe.build(switched=True)[0], "a model with a switch for each layer")
            telling = training
            if gauge:
                some = training.spread(_MOST_MEASURED)
                counts = (len(gauge.boxes(*each)) for each in run_exactly(some))
                telling = replace(some, paths=list(itertools.compress(some.paths, counts)) or testing.paths)
            errors = budget.sensitivities(recipe, exact, switched, telling.spread(_MOST_RANKED), gauge)
            for chosen in budget.candidates(recipe, (exact, switched), testing, gauge, errors, costs, most):
                if len(kept := chosen | unseen) == len(layers):
                    reason = f"max_error={most} holds only with every layer left in floats"
                    advice = "give a larger --max-error, another --mode, or more samples"
                    raise Error(f"{reason}. With none, the error is {plain.tally.error:.2%}: {advice}")
                outcome = outcome if kept == outcome.kept else self._attempt(recipe, kept, exact, testing, gauge)
                if outcome.tally.error <= most:
                    break

        profiler = self._backend.profiler()
        traced = self._compile(exposing(outcome.program, outcome.results), "the result with its layers", profiler)
        inner = compare(observer, traced, testing.spread(_MOST_TRACED), "Comparing the layers").differences
        self._progress("Timing", 0, 0)
        before, after = measuring.milliseconds((exact, outcome.model), testing.first())
        on = "made-up" if settings.data is None else "given" if not is_static else "calibration"
        on = "held-out" if testing.paths and testing.paths[0] not in training.paths else on
        return outcome.program, {
            "mode": settings.mode,
            "calibration": {"method": settings.calibration, "samples": len(training)} if is_static else None,
            "measured_on": {"kind": on, "samples": len(testing)},
            "max_error": settings.budget,
            "error": outcome.tally.error,
            "plain_error": plain.tally.error,
            "boxes": outcome.tally.boxes and outcome.tally.boxes.report(),
            "outputs": [
                {"name": port.name, "error": each.error, "top1_agreement": each.agreement}
                for port, each in zip(program.outputs, outcome.tally.differences, strict=True)
            ],
            "milliseconds": {"before": before, "after": after},
            "integer_share": measuring.integer_share(traced, profiler, testing.first()),
            "layers": [
                {
                    "name": layer.name,
                    "operator": layer.node.operator.name,
                    "precision": "float" if layer in outcome.kept else recipe.precision(layer),
                    "multiply_adds": costs[layer],
                    "error": difference.error,
                    "sensitivity": errors.get(layer),
                }
                for layer, difference in zip(layers, inner, strict=True)
            ],
            "warnings": sight.warnings
            + _warnings(program, before, after, len(unseen), is_unchecked=on == "calibration" and bool(most)),
        }

    def _attempt(
        self, recipe: Recipe, kept: set[Layer], exact: Model, samples: Samples, gauge: Gauge | None
    ) -> _Outcome:
        program, results = recipe.build(kept)
        model = self._compile(program, "the quantised model")
        return _Outcome(kept, program, results, model, compare(exact, model, samples, "Comparing the outputs", gauge))


def _warnings(program: Program, before: float, after: float, unseen: int, *, is_unchecked: bool) -> list[str]:
    messages = []
    if is_unchecked:
        messages.append("the error is measured on the one sample that calibrated the model: on others it is larger")
    if unseen:
        messages.append(f"{unseen} layers stay in floats, as every sample gave them only zeros")
    if after > before * _SLOWER:
        messages.append(f"the quantised model is slower than the float one: {after:.3g} ms against {before:.3g} ms")
    inner = [form_of(node) for node in program.graph.walk() if node.graph is not program.graph]
    if count := sum(form.kind != "stored" for form in inner if form):
        messages.append(f"{count} convolutions and products inside branches or loops stay in floats")
    return messages

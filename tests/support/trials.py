"""Loads and runs damaged models in child processes that have little memory and time, and sorts what happens."""

import faulthandler
import json
import math
import os
import random
import signal
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tensorkiln
from support import pt2_files, saved_models, tensorflow_graphs
from support.caps import capped_memory
from support.damage import changed_array, damaged, format_of, zipped
from tensorkiln.system.faults import InternalError

FINDINGS = ("crash", "hang", "foreign exception", "internal error")
_SPARE_BYTES, _CPU_SECONDS, _RUN_SECONDS = 3 << 30, 20, 2
_MOST_FED_ELEMENTS = 1 << 22


class Sample(NamedTuple):
    name: str
    data: bytes
    feeds: dict


def as_kiln(sample):
    with tempfile.TemporaryDirectory() as folder:
        tensorkiln.load(sample.data, backend="reference").save(path := Path(folder, "model.kiln"))
        return Sample(f"{sample.name}.kiln", path.read_bytes(), sample.feeds)


def as_package(sample, copies=1):
    """Each copy takes the first output of the one before."""
    members = {f"model{number}": sample.data for number in range(copies)}
    manifest = {"major-version": "1", "models": list(members), "model-types": [format_of(sample.data)] * copies}
    if copies > 1:
        edges = [{"from": f"{number}:0:0", "to": [f"{number + 1}:0:0"]} for number in range(copies - 1)]
        manifest |= {"pkg-inputs": ["0:0:0"], "pkg-outputs": [f"{copies - 1}:0:0"], "model-connect": edges}
    return Sample(f"{sample.name}.zip", zipped({"metadata/MANIFEST": json.dumps(manifest), **members}), sample.feeds)


def small_samples():
    """Of every format."""
    makers = ("dense", "onnx_", "tflite_mixture", "tflite_custom", "circle_")
    made = {name: make for name, make in vars(saved_models).items() if name.startswith(makers) and callable(make)}
    samples = {name: Sample(name, *make()) for name, make in made.items()}
    for name in pt2_files.INPUTS:
        samples[name] = Sample(name, (pt2_files.DATA / f"{name}.pt2").read_bytes(), next(pt2_files.runs(name))[0])
    samples |= {make.__name__: Sample(make.__name__, *make()) for make in tensorflow_graphs.MAKERS}
    packages = [as_package(samples["circle_norm"], 2), as_package(samples["tflite_mixture"])]
    return [*samples.values(), *packages, *map(as_kiln, [*samples.values(), packages[0]])]


def _fed(port, feeds):
    """The sample's input, made to fit what the damaged model declares."""
    given = feeds.get(port.name, np.ones(()))
    if port.kind != "tensor":
        return given
    given = np.asarray(given)
    known, declared = given.shape, given.shape if port.shape is None else port.shape
    known = known if len(known) == len(declared) else (2,) * len(declared)
    shape = [size if isinstance(size, int) else extent for size, extent in zip(declared, known, strict=True)]
    if len(shape) > 32 or math.prod(size or 1 for size in shape) > _MOST_FED_ELEMENTS:
        return given
    if given.dtype.hasobject != port.dtype.hasobject or not given.size:
        return np.full(shape, "a" if port.dtype.hasobject else 1, port.dtype)
    with warnings.catch_warnings(action="ignore"):
        return np.resize(given.real if given.dtype != port.dtype else given, shape).astype(port.dtype)


class Trial(NamedTuple):
    """All that a trial does follows from its fields."""

    sample: Sample
    seed: str
    backend: str
    structure: float = 0.75

    def data(self):
        return damaged(self.sample.data, random.Random(self.seed), self.structure)

    def perform(self, data):
        """Raises what tensorkiln does."""
        try:
            if format_of(self.sample.data) == "gguf":
                return self._generate(data)
            model = tensorkiln.load(data, backend=self.backend, threads=1)
        except tensorkiln.Error as error:
            if isinstance(error.__cause__, MemoryError):  # without the cap, the system might have killed the process
                raise InternalError("no limit refused it") from error.__cause__
            raise
        draws = random.Random(self.seed + " feeds")
        feeds = {port.name: _fed(port, self.sample.feeds) for port in model.inputs}
        arrays = [name for name, content in feeds.items() if isinstance(content, np.ndarray)]
        if arrays and draws.random() < 0.2 * self.structure:
            name = draws.choice(arrays)
            with warnings.catch_warnings(action="ignore"):
                feeds[name] = changed_array(feeds[name], draws)
        model.run(feeds, timeout=_RUN_SECONDS)

    def _generate(self, data):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.gguf")).write_bytes(data)
            model = tensorkiln.load_language_model(path, backend=self.backend, threads=1, kv_cache_bytes=64 << 20)
            list(model.generate("hi hi", max_tokens=2, seed=0))

    def outcome(self):
        """With what tells one finding from another."""
        with warnings.catch_warnings(action="ignore"):
            data = self.data()
        try:
            self.perform(data)
        except Exception as error:
            is_ours = isinstance(error, tensorkiln.Error)
            if is_ours and not isinstance(error, InternalError):
                return next(kind for kind in type(error).__mro__ if kind.__name__ in tensorkiln.__all__).__name__, ""
            cause = error.__cause__ if is_ours else error
            frames = traceback.extract_tb(cause.__traceback__)
            frame = [frames[-1], *(frame for frame in frames if "tensorkiln" in frame.filename)][-1]
            place = f"{type(cause).__name__} at {Path(frame.filename).name}:{frame.lineno}: {str(cause)[:100]!r}"
            return "internal error" if is_ours else "foreign exception", place
        return "answer", ""


def outcomes(trials):
    """Yields (trial, outcome, detail). A child works through the trials, and another takes over where it dies."""
    done = 0
    while done < len(trials):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                _work(trials[done:], writing)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.close(writing)
        with open(reading) as lines:
            for line in lines:
                yield trials[done], *json.loads(line)
                done += 1
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if done < len(trials):
            yield trials[done], "hang" if status == -signal.SIGPROF else "crash", f"status {status}"
            done += 1


@capped_memory(_SPARE_BYTES)
def _work(trials, descriptor):
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for trial in trials:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        os.write(descriptor, f"{json.dumps(trial.outcome())}\n".encode())

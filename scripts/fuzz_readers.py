"""Loads and runs damaged copies of models, counts the outcomes, and exits with 1 if any is a finding."""

import argparse
import collections
import contextlib
import functools
import io
import os
import random
import runpy
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
os.environ |= {"TENSORKILN_CACHE_BYTES": "0", "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}

from support import pt2_files  # noqa: E402
from support.damage import format_of  # noqa: E402
from support.trials import FINDINGS, Sample, Trial, as_kiln, as_package, outcomes, small_samples  # noqa: E402

import tensorkiln  # noqa: E402
from tensorkiln.backends.cpu.llvm import batches  # noqa: E402

_LARGEST_TEST_MODEL = 50_000
_REMEMBERED_OBJECTS = 600  # most damage leaves most kernels as they were, and LLVM takes most of the time
_ZOO_SHARES = {"onnx": 3, "tflite": 7, "circle": 4, "kiln": 3, "nnpackage": 3}


def test_samples():
    """Each test of an operator runs as far as its first run of a model, which is kept."""
    import pytest

    samples = {}

    def load(data, **_):
        def run(feeds, **_):
            if isinstance(data, bytes) and len(data) <= _LARGEST_TEST_MODEL:
                samples[data] = Sample(os.environ["PYTEST_CURRENT_TEST"].split()[0].split("::")[1], data, feeds)
            pytest.skip()

        return types.SimpleNamespace(run=run)

    with mock.patch("tensorkiln.load", load), contextlib.redirect_stdout(io.StringIO()):
        pytest.main(
            ["--tb=no", "-pno:cacheprovider", str(ROOT / "tests/formats/onnx"), str(ROOT / "tests/formats/tflite")]
        )
    return list(filter(_loads, samples.values()))


def _loads(sample):
    with contextlib.suppress(tensorkiln.Error):
        return tensorkiln.load(sample.data, backend="reference")


def standard_samples():
    """The ONNX standard's node tests, with all inputs but the first as constants in half of them."""
    import numpy as np
    from onnx import numpy_helper
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if "expanded" not in case.name]
    samples = []
    for case in cases:
        graph = case.model.graph
        feeds = dict(zip((port.name for port in graph.input), case.data_sets[0][0], strict=True))
        if all(isinstance(content, np.ndarray | np.generic | list) for content in feeds.values()):
            samples.append(Sample(case.name, case.model.SerializeToString(), feeds))
            arrays = [(name, item) for name, item in list(feeds.items())[1:] if not isinstance(item, list)]
            graph.initializer.extend(numpy_helper.from_array(np.asarray(item), name) for name, item in arrays)
            samples.append(Sample(f"{case.name} with constants", case.model.SerializeToString(), feeds))
    return [sample for sample in samples if len(sample.data) <= _LARGEST_TEST_MODEL]


def zoo_samples():
    """Real models, with each one also saved, and each TFLite or Circle one also as a package."""
    folder = ROOT.parent / "shared/zoo"
    zoo = runpy.run_path(str(folder / "zoo.py"))
    paths = sorted((folder / "models").iterdir())
    samples = [Sample(path.name, path.read_bytes(), zoo["inputs"](path.stem)) for path in paths]
    packages = [as_package(sample) for sample in samples if format_of(sample.data) != "onnx"]
    return [*samples, *packages, *map(as_kiln, filter(_loads, samples))]


def exported_samples():
    return [sample for sample in small_samples() if sample.name.split()[0] in pt2_files.INPUTS]


def gguf_samples():
    """Of every family, in floats and in blocks, with both kinds of tokenizer."""
    from support.families import CONVERTIBLE
    from support.gguf_files import SENTENCEPIECE, family_parts, gguf_bytes

    samples = []
    for case in CONVERTIBLE:
        for type_name, tokenizer in (("F16", {}), ("Q4_0", SENTENCEPIECE)):
            keys, tensors = family_parts(case, type_name)
            samples.append(Sample(f"{case} in {type_name}", gguf_bytes(keys | tokenizer, tensors), {}))
    return samples


def mnn_samples():
    """With a saved model of each."""
    from support.mnn_cases import CASES, built

    samples = [Sample(name, *built(name)[:2]) for name in CASES]
    return [*samples * 4, *map(as_kiln, samples)]


CORPORA = {
    "mnn": mnn_samples,
    "gguf": gguf_samples,
    "small": small_samples,
    "pt2": exported_samples,
    "tensorflow": lambda: [sample for sample in small_samples() if format_of(sample.data) == "tensorflow"],
    "tests": test_samples,
    "standard": standard_samples,
    "zoo": zoo_samples,
}


def _zoo_weights(samples):
    """Each format has its share, in which the small models count most: a large one takes seconds to compile."""
    formats, weights = [format_of(sample.data) for sample in samples], [len(sample.data) ** -0.5 for sample in samples]
    totals = collections.Counter()
    for name, weight in zip(formats, weights, strict=True):
        totals[name] += weight
    return [_ZOO_SHARES[name] * weight / totals[name] for name, weight in zip(formats, weights, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=CORPORA)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--structure", type=float, default=0.75, help="the share of damage that keeps the framing")
    parser.add_argument("--reference", type=float, default=0.25, help="the share of trials on the reference backend")
    parser.add_argument("--repeat", type=int, metavar="NUMBER", help="perform only this trial, in this process")
    options = parser.parse_args()
    samples, draws = CORPORA[options.corpus](), random.Random(options.seed)
    chosen = draws.choices(samples, _zoo_weights(samples) if options.corpus == "zoo" else None, k=options.count)
    backends = draws.choices(["reference", "cpu"], [options.reference, 1 - options.reference], k=options.count)
    trials = [
        Trial(sample, f"{options.seed} {number}", backend, options.structure)
        for number, (sample, backend) in enumerate(zip(chosen, backends, strict=True))
    ]
    if options.repeat is not None:
        return trials[options.repeat].perform(trials[options.repeat].data())
    tensorkiln.load(small_samples()[0].data, threads=1)  # so that no child imports the compiler
    batches.compile_object = functools.lru_cache(_REMEMBERED_OBJECTS)(batches.compile_object)
    counts = collections.defaultdict(collections.Counter)
    for number, (trial, outcome, detail) in enumerate(outcomes(trials)):
        counts[format_of(trial.sample.data)][outcome] += 1
        if outcome in FINDINGS:
            print(f"trial {number}, {trial.sample.name} on {trial.backend}: {outcome}: {detail}", flush=True)
    total = sum(counts.values(), collections.Counter())
    for name, counted in [*sorted(counts.items()), ("all", total)]:
        print(f"{name:10}{counted.total():7}  " + ", ".join(f"{count} {kind}" for kind, count in counted.most_common()))
    return int(any(total[finding] for finding in FINDINGS))


if __name__ == "__main__":
    sys.exit(main())

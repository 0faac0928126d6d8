"""Measures tensorkiln beside ONNX Runtime and OpenVINO, and prints the figures as Markdown.

Each engine has its own process, and only one works at a time. They take turns, so that a change in the machine's
speed falls on all alike. The exit status is 1 if tensorkiln fails, or if its answers are not ONNX Runtime's.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from engines import LOADERS, Engine, EngineProcess
from workloads import NAMES, UNSEEN_SHAPES, Workload, find_workload

OURS, ORACLE = "tensorkiln", "onnxruntime"
TOLERANCE = 1e-3  # of an output's largest magnitude
PAUSE_SECONDS = 0.25  # an engine's threads go on spinning for a while after its last run
UNSEEN_SHAPES_A_TURN = 10


@dataclass
class Figures:
    first_answer: float = 0.0
    times: list[float] = field(default_factory=list)
    unseen_times: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    difference: float = 0.0
    """The largest difference of any answer from ONNX Runtime's."""
    failure: str = ""

    @property
    def is_right(self) -> bool:
        return not self.failure and self.difference <= TOLERANCE


def difference(answer: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest error, as a share of its output's largest magnitude. Outputs that are not floats must be equal."""
    if [(array.shape, array.dtype) for array in answer] != [(array.shape, array.dtype) for array in expected]:
        return np.inf
    worst = 0.0
    for got, want in zip(answer, expected, strict=True):
        if want.dtype.kind != "f":
            worst = worst if np.array_equal(got, want) else np.inf
            continue
        finite = np.isfinite(want)
        if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return np.inf
        got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
        worst = max(worst, np.abs(got - want).max(initial=0) / np.abs(want).max(initial=1e-30))
    return worst


def measure(workload: Workload, settings: argparse.Namespace) -> dict[str, Figures]:
    figures = {name: Figures() for name in LOADERS}
    with ExitStack() as stack:
        os.environ["TENSORKILN_CACHE"] = stack.enter_context(tempfile.TemporaryDirectory())  # nothing compiled yet
        processes = {name: stack.enter_context(EngineProcess()) for name in LOADERS}

        def in_turn(method: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
            results = {}
            for name, process in processes.items():
                if not figures[name].failure:
                    time.sleep(PAUSE_SECONDS)
                    try:
                        results[name] = process.call(method, *([name] if method is Engine.start else []), *arguments)
                    except Exception as error:
                        figures[name].failure = str(error) or type(error).__name__
                        print(f"{name} failed on {workload.name}: {error}", file=sys.stderr)
            return results

        def check(name: str, answer: list[np.ndarray], expected: list[np.ndarray] | None) -> None:
            found = np.inf if expected is None else difference(answer, expected)
            figures[name].difference = max(figures[name].difference, found)

        Path(workload.path).read_bytes()  # so that no engine pays for the disk
        options = {key: value for key in ("backend", "target") if (value := getattr(settings, key))}
        started = in_turn(Engine.start, workload.path, workload.feeds, settings.threads, options)
        for name, (seconds, answer) in started.items():
            figures[name].first_answer = seconds
            check(name, answer, started[ORACLE][1] if ORACLE in started else None)
        for _ in range(settings.rounds):
            for name, times in in_turn(Engine.run_for, settings.seconds).items():
                figures[name].times += times
        for name, peak in in_turn(Engine.peak_bytes).items():
            figures[name].peak_bytes = peak
        for first in range(0, len(workload.unseen), UNSEEN_SHAPES_A_TURN):
            turn = in_turn(Engine.run_each, workload.unseen[first : first + UNSEEN_SHAPES_A_TURN])
            for name, runs in turn.items():
                for position, (seconds, answer) in enumerate(runs):
                    figures[name].unseen_times.append(seconds)
                    check(name, answer, turn[ORACLE][position][1] if ORACLE in turn else None)
    return figures


def markdown(results: Sequence[tuple[Workload, dict[str, Figures]]], threads: int) -> Iterator[str]:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LOADERS)
    yield f"{processor()}; {threads} threads; float32; {versions}.\n"
    yield "| Model | Engine | Median latency | First answer | Peak memory | Difference from ONNX Runtime |"
    yield "|---|---|--:|--:|--:|--:|"
    for workload, engines in results:
        for name, figures in engines.items():
            if figures.failure:
                yield f"| {workload.name} | {name} | failed | | | |"
                continue
            verdict = "" if name == ORACLE else f"{figures.difference:.0e}" + ("" if figures.is_right else ", WRONG")
            yield (
                f"| {workload.name} | {name} | {1e3 * statistics.median(figures.times):.2f} ms "
                f"| {figures.first_answer:.2f} s | {figures.peak_bytes / 1e6:.0f} MB | {verdict} |"
            )
    for workload, engines in results:
        if workload.unseen:
            yield f"\n| Engine | {workload.name} on {UNSEEN_SHAPES} unseen batch and length pairs, each run once |"
            yield "|---|--:|"
            for name, figures in engines.items():
                yield f"| {name} | {'failed' if figures.failure else f'{1e3 * sum(figures.unseen_times):.0f} ms'} |"


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return named[1] if named else platform.machine()


def parse_arguments() -> argparse.Namespace:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser("benchmarks/run", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=NAMES, help=f"{', '.join(NAMES)} (by default, all three), or an ONNX file")
    add("--threads", type=int, default=cpus, help="for every engine (default: %(default)s)")
    add("--rounds", type=int, default=5, help="the turns that each engine takes (default: %(default)s)")
    add("--seconds", type=float, default=1.0, help="the length of a turn (default: %(default)s)")
    add("--backend", help="tensorkiln's backend")
    add("--target", help="tensorkiln's instruction set; the other engines keep this CPU's")
    add("--exports", type=Path, default=Path(__file__).parent / ".cache/models", help="where exported models are kept")
    settings = parser.parse_args()
    if unknown := [name for name in settings.models if name not in NAMES and not Path(name).is_file()]:
        parser.error(f"{unknown[0]} is neither a file nor one of {', '.join(NAMES)}")
    if min(settings.threads, settings.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    return settings


def main() -> int:
    settings = parse_arguments()
    results = []
    for workload in [find_workload(name, settings.exports) for name in settings.models]:
        print(f"Measuring {workload.name}", file=sys.stderr)
        results.append((workload, measure(workload, settings)))
    print("\n".join(markdown(results, settings.threads)))
    return 0 if all(engines[OURS].is_right for _, engines in results) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Measures what a model costs the process that it lives in: processor time while idle, and memory over time.

    python benchmarks/reliability.py [idle] [gaps] [crowding] [runs] [cycles] [--model FILE]

It needs Linux, for the resident memory.
"""

import argparse
import gc
import mmap
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tensorkiln

X = np.random.default_rng(0).standard_normal((256, 64), np.float32)


def network() -> bytes:
    """Some 100 microseconds of shared work, with an open size and an output whose size depends on the data."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["hidden"]),
        helper.make_node("Softmax", ["hidden"], ["weights"]),
        helper.make_node("MatMul", ["weights", "v"], ["y"]),
        helper.make_node("ReduceMax", ["y"], ["largest"], axes=[1], keepdims=0),
        helper.make_node("Relu", ["largest"], ["positive"]),
        helper.make_node("NonZero", ["positive"], ["where"]),
    ]
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 64])],
        [helper.make_empty_tensor_value_info(name) for name in ("y", "where")],
        [numpy_helper.from_array(X.T.copy(), "w"), numpy_helper.from_array(X, "v")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def median_microseconds(model: tensorkiln.Model, gap: float = 0, runs: int = 3000) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        model.run({"x": X})
        times.append((end := time.perf_counter()) - start)
        while time.perf_counter() < end + gap:
            pass
    return 1e6 * statistics.median(times)


def processor_seconds() -> float:
    """From Linux's clock of each thread. That of the process lags by up to a tick for a thread that is running."""
    return sum(time.clock_gettime(~int(thread) << 3 | 6) for thread in os.listdir("/proc/self/task"))


def idle() -> None:
    """The process's time while its caller sleeps, less that of the same sleep when no model has run."""
    model = tensorkiln.load(network())
    time.sleep(0.5)  # NumPy's own threads spin after its import

    def share(runs: int, seconds: float) -> float:
        spent = []
        for _ in range(max(round(1 / seconds), 3)):
            for _ in range(runs):
                model.run({"x": X})
            start = processor_seconds()
            time.sleep(seconds)
            spent.append(processor_seconds() - start)
        return 100 * statistics.mean(spent) / seconds

    for runs, seconds in ((1, 0.01), (1, 0.033), (1, 1), (50, 0.1), (50, 1)):
        percent = share(runs, seconds) - share(0, seconds)
        print(f"idle for {1e3 * seconds:.0f} ms after {runs} runs: {percent:.3f}% of a CPU")


def gaps() -> None:
    model = tensorkiln.load(network())
    for gap in (0, 100e-6, 1e-3):
        print(f"runs {1e6 * gap:.0f} us apart: {median_microseconds(model, gap):.1f} us each")


def crowding() -> None:
    cores = len(os.sched_getaffinity(0))
    for threads in (1, cores, 4 * cores, 32 * cores):
        model = tensorkiln.load(network(), threads=threads)
        print(f"{threads} threads on {cores} cores: {median_microseconds(model):.1f} us")
    model = tensorkiln.load(network())
    for callers in (1, cores, 4 * cores, 32 * cores):
        crowd = [threading.Thread(target=median_microseconds, args=(model, 0, 6400 // callers)) for _ in range(callers)]
        start = time.perf_counter()
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, crowd))
        print(f"{callers} callers: {6400 // callers * callers / (time.perf_counter() - start):.0f} runs a second")


def growth(title: str, count: int, step) -> None:
    """After a tenth as many steps, in which allocators and caches fill."""
    marks = []
    for length in (count // 10, count // 2, count // 2):
        for number in range(length):
            step(number)
        marks.append(resident_megabytes())
    print(f"{count:,} {title}: {marks[0]:.1f} MB before, {marks[1]:.1f} halfway, {marks[2]:.1f} after")


def runs() -> None:
    model = tensorkiln.load(network())
    growth("runs of changing sizes", 100_000, lambda number: model.run({"x": X[: 1 + number % len(X)]}))


def cycles(source: Path | None = None) -> None:
    def cycle(_number: int) -> None:
        model = tensorkiln.load(source or content)
        if not source:
            model.run({"x": X})

    content = network()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENSORKILN_CACHE"] = folder
        for title, limit in (("from the cache", 2**32), ("compiling", 0)):
            os.environ["TENSORKILN_CACHE_BYTES"] = str(limit)
            growth(f"load-and-drop cycles, {title}", 300, cycle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--model", type=Path, help="to load and drop, in place of a small network")
    options = parser.parse_args()
    parts = {part.__name__: part for part in (idle, gaps, crowding, runs)} | {"cycles": lambda: cycles(options.model)}
    for name in options.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()

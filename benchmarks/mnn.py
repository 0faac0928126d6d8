"""Times the zoo's models as .mnn files, beside their originals and beside MNN, which it needs (`pip install MNN`).

usage: mnn.py FOLDER [NAME ...] [--threads N]

FOLDER holds NAME.mnn; a file that is missing is converted. An error is against tensorkiln's answer for the original.
The means leave out the models on which either is far off.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import tensorkiln

sys.path.insert(0, str(Path(__file__).parents[2] / "shared/zoo"))
import race
import zoo

ROUNDS, ROUND_SECONDS, SPIN_DOWN_SECONDS = 7, 0.1, 0.03


def convert(original, converted):
    import _tools  # the `MNN` package and its `mnnconvert` command can send usage logs

    kind = original.suffix[1:].upper()
    _tools.mnnconvert(["", "-f", kind, "--modelFile", str(original), "--MNNModel", str(converted), "--bizCode", "zoo"])


def ours(path, feeds, threads):
    model = tensorkiln.load(path, threads=threads)
    fitted = {port.name: feeds[port.name].astype(port.dtype) for port in model.inputs}
    return lambda: model.run(fitted)


def theirs(path, feeds, threads, outputs, layout):
    import _mnncengine

    expr, nn = _mnncengine._expr, _mnncengine._nn
    manager = nn.create_runtime_manager(({"backend": 0, "numThread": threads, "precision": "high"},))
    modes = (expr.Backend.CPU, expr.MemoryMode.Normal, expr.PowerMode.Normal, expr.PrecisionMode.High)
    module = nn.load_module_from_file(manager, list(feeds), outputs, str(path), False, False, False, *modes, threads)
    layout, arrays = getattr(expr, layout), [x.astype("f4" if x.dtype.kind == "f" else "i4") for x in feeds.values()]

    def run():
        given = [expr.const(x, list(x.shape), layout, expr.float if x.dtype == "f4" else expr.int) for x in arrays]
        results = [expr.convert(result, layout) for result in module.forward(given)]
        return {name: np.array(result.read()) for name, result in zip(outputs, results, strict=False)}

    return run


def one_round(run):
    time.sleep(SPIN_DOWN_SECONDS)
    times, deadline = [], time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < deadline:
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def measure(name, converted, threads, ratios):
    model, feeds = zoo.MODELS[name], zoo.inputs(name)
    runs = [ours(path, feeds, threads) for path in (zoo.path(name), converted)]
    want = runs[0]()
    runs.append(theirs(converted, feeds, threads, list(want), "NCHW" if model["format"] == "onnx" else "NHWC"))
    try:
        runs[2]()
    except (SystemError, TypeError):
        runs[2] = dict  # MNN cannot run it, which counts as an infinite error
    errors = [race.error_of(run(), want, model) for run in runs[1:]]
    original, own, peer = map(statistics.median, zip(*(list(map(one_round, runs)) for _ in range(ROUNDS)), strict=True))
    times = (
        f"original {original:8.3f} ms  .mnn {own:8.3f} ms ({own / original:.2f})  MNN {peer:8.3f} ms ({peer / own:.2f})"
    )
    print(f"{name:32}{times}  errors {errors[0]:.1g} and {errors[1]:.1g}", flush=True)
    if max(errors) <= max(model.get("tolerance", 0), 0.1):
        ratios.put((own / original, peer / own))


def apart(function, *arguments):
    """MNN ends its process on some models."""
    (process := multiprocessing.Process(target=function, args=arguments)).start()
    process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=2)
    options, queue, ratios = parser.parse_args(), multiprocessing.SimpleQueue(), []
    for name in options.names or [name for name, model in zoo.MODELS.items() if "float" in model["groups"]]:
        if not (converted := options.folder / f"{zoo.path(name).stem}.mnn").exists():
            apart(convert, zoo.path(name), converted)
        if converted.exists():
            apart(measure, name, converted, options.threads, queue)
        ratios += [] if queue.empty() else [queue.get()]
    cost, lead = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"geometric means of {len(ratios)}: {cost:.2f} of the original's time, {lead:.2f} times as fast as MNN")


if __name__ == "__main__":
    main()

"""`tensorkiln bench`."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.cli import files
from tensorkiln.cli.options import AsJson, InputFiles, ModelOptions, Runs, Seconds
from tensorkiln.cli.summaries import summarise_port, type_text
from tensorkiln.cli.terminal import progress, show_json, show_table
from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import STRING, Array, is_float
from tensorkiln.model.model import Model

_DEFAULT_BATCH, _DEFAULT_EXTENT = 1, 128
_DEFAULTS = f"open dimensions are {_DEFAULT_BATCH} on the first axis and {_DEFAULT_EXTENT} on others"
_WARM_UP_SECONDS = 0.2
_FEWEST_RUNS = 5
_PERCENTILES = {"min_ms": 0, "p10_ms": 10, "median_ms": 50, "p90_ms": 90, "max_ms": 100}


def bench(
    options: ModelOptions,
    inputs: InputFiles = None,
    seconds: Seconds = 2.0,
    runs: Runs = None,
    as_json: AsJson = False,
) -> None:
    """Time a model: the median of its runs, and their spread.

    Inputs that are not given are made up: floats at random in [0, 1), and integers and booleans as ones.
    """
    given = files.read_inputs(inputs)
    start = time.perf_counter()
    model = options.load()
    load_seconds = time.perf_counter() - start

    feeds, described, first_ms = warm_up(options, model, given, seconds)
    times = time_runs(lambda: model.run(feeds), runs, seconds)
    report = {
        **described,
        "load_ms": 1e3 * load_seconds,
        "first_run_ms": first_ms,
        "runs": len(times),
        **{key: float(np.percentile(times, percentile)) for key, percentile in _PERCENTILES.items()},
        "fallbacks": model.fallbacks,
    }
    (show_json if as_json else _show_report)(report)


def warm_up(
    options: ModelOptions, model: Model, given: Sequence[files.GivenArray], seconds: float
) -> tuple[dict[str, Any], dict[str, Any], float]:
    """The feeds, with those that are not given made up; a report's entries on them; the first run's milliseconds."""
    feeds, described, hint = complete_feeds(options, model.inputs, given)
    with progress(f"Running {options.model}"):
        try:
            [first_ms] = _time(lambda: model.run(feeds), 1, 0)
        except InputError as error:
            raise InputError(f"{error}{hint}") from None
        _time(lambda: model.run(feeds), 1, min(seconds, _WARM_UP_SECONDS))
    return feeds, described, first_ms


def complete_feeds(
    options: ModelOptions, ports: Sequence[Port], given: Sequence[files.GivenArray]
) -> tuple[dict[str, Any], dict[str, Any], str]:
    """The feeds; a report's entries on them; what to add to the message of an `InputError` that they cause."""
    feeds = files.to_feeds(given, ports)
    declared = replace(options, shape=None).read().inputs if options.shapes and not options.input_tensor else ports
    known = options.shapes | {name: array.shape for name, array in feeds.items() if isinstance(array, np.ndarray)}
    made_up, defaulted = make_up_inputs([port for port in ports if port.name not in feeds], declared, known)
    feeds |= made_up
    inputs = [summarise_port(_as_fed(port, feeds.get(port.name))) | {"made_up": port.name in made_up} for port in ports]
    hint = f"\nsome inputs were made up, and {_DEFAULTS}: give --shape or input files" if made_up else ""
    return feeds, {"inputs": inputs, "default_dimensions": defaulted}, hint


def time_runs(call: Callable[[], object], runs: int | None, seconds: float) -> list[float]:
    return _time(call, runs or _FEWEST_RUNS, 0 if runs else seconds)


def make_up_inputs(
    wanted: Sequence[Port], declared: Sequence[Port], known: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, Array], dict[str, int]]:
    """The arrays, and the dimensions that got a default. A `known` shape decides the dimensions that it names."""
    extents = {
        size: extent
        for port in declared
        for size, extent in zip(port.shape or (), known.get(port.name, ()), strict=False)
        if isinstance(size, str)
    }
    generator = np.random.default_rng(0)
    arrays: dict[str, Array] = {}
    defaulted: dict[str, int] = {}
    for port in wanted:
        if port.kind.startswith("optional"):
            continue
        if port.kind != "tensor" or port.shape is None or port.dtype is None or port.dtype == STRING:
            advice = f"give it as {port.name}=FILE.npy" + (", or give --shape" if port.shape is None else "")
            raise InputError(f"cannot make up input {port.name!r}, a {type_text(summarise_port(port))}: {advice}")
        for axis, size in enumerate(port.shape):
            if isinstance(size, str) and size not in extents:
                extents[size] = defaulted[size] = _DEFAULT_EXTENT if axis else _DEFAULT_BATCH
        shape = tuple(extents[size] if isinstance(size, str) else size for size in port.shape)
        try:
            arrays[port.name] = np.asarray(
                generator.random(shape) if is_float(port.dtype) else np.ones(shape), port.dtype
            )
        except ValueError as error:
            raise InputError(f"cannot make up input {port.name!r} of shape {shape}: {error}") from None
    return arrays, defaulted


def _as_fed(port: Port, fed: object) -> Port:
    return Port(port.name, port.dtype, fed.shape) if isinstance(fed, np.ndarray) else port


def _time(call: Callable[[], object], fewest: int, seconds: float) -> list[float]:
    """The milliseconds that each call takes."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < fewest or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def milliseconds_text(milliseconds: float) -> str:
    return f"{milliseconds:.3g} ms" if milliseconds < 100 else f"{milliseconds:,.0f} ms"


def input_rows(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [
        ("input", f"{item['name']}: {type_text(item)}" + ", made up" * item["made_up"]) for item in report["inputs"]
    ]
    if defaulted := report["default_dimensions"]:
        sizes = ", ".join(f"{name} = {extent}" for name, extent in defaulted.items())
        rows.append(("defaults", f"{sizes} (choose others with --shape)"))
    return rows


def _show_report(report: Mapping[str, Any]) -> None:
    def duration(key: str) -> str:
        return milliseconds_text(report[key])

    rows = [
        *input_rows(report),
        ("load", duration("load_ms")),
        ("first run", duration("first_run_ms")),
        ("median", f"{duration('median_ms')} over {report['runs']:,} runs"),
        ("spread", f"{duration('p10_ms')} to {duration('p90_ms')} (10th to 90th percentile)"),
        ("range", f"{duration('min_ms')} to {duration('max_ms')}"),
    ]
    if report["fallbacks"]:
        rows.append(("in NumPy", ", ".join(report["fallbacks"])))
    show_table(rows)

"""`tensorkiln verify`."""

import functools
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from tensorkiln.backends import Backend
from tensorkiln.cli import files
from tensorkiln.cli.bench import input_rows
from tensorkiln.cli.options import AsJson, ModelOptions
from tensorkiln.cli.picture_options import HeadName, LeastScore, with_picture_options
from tensorkiln.cli.terminal import progress, show_json, show_table
from tensorkiln.errors import Error, InputError, UnsupportedError
from tensorkiln.formats.source import locate
from tensorkiln.ir.graph import Origin
from tensorkiln.model.feeds import accept_feeds
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.reading import read_program
from tensorkiln.tasks.vision import THRESHOLD

if TYPE_CHECKING:
    from tensorkiln.tools.verify.reproducer import Reproducer
    from tensorkiln.tools.verify.trial import Trial
    from tensorkiln.tools.verify.witnesses import Witness

UNSHARED = ("trust_code",)
_STATUSES = {"same": 0, "different": 3, "non-finite": 4}
_REPRODUCER_FILES = ("model.kiln", "inputs.npz", "expected.npz")
_SAVED_SUFFIXES = (".npz", ".npy")
_UNATTRIBUTED = {
    "meaning": "not the compiler: the reference backend agrees with the compiled model",
    "code": "no rewrite, and no kernel on its own: rounding that the model amplifies, or kernels in combination",
}


@with_picture_options
def verify(
    options: ModelOptions,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT",
            help="A .npy file, pictures or a folder of them; NAME=FILE for one of several inputs; or FILE.npz.",
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="WHAT", help="Saved outputs (.npz or .npy), another model, onnxruntime or litert."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="T",
            help="For the largest difference, over the largest expected magnitude or a quantised tensor's range."
            " By default 0.001; 0.02 with 16-bit types, and 0.05 with 8-bit quantisation or bf16.",
        ),
    ] = None,
    reproducer: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the nodes at fault, and their inputs, in this folder.")
    ] = None,
    as_json: AsJson = False,
    *,
    head: HeadName = None,
    threshold: LeastScore = THRESHOLD,
    preprocessing: Preprocessing,
) -> None:
    """Compare a compiled model's answers with the reference backend's, and find where they part.

    Exits with 0 if they are the same, 3 if they differ, and 4 if they agree but hold a NaN or an infinity.
    Inputs that are not given are made up, as for bench. Pictures are tried in turn, until one does not pass.
    A detector's boxes are matched too.
    """
    from tensorkiln.cli.verify_inputs import Cases  # loads Pillow
    from tensorkiln.tools.verify.inquiry import investigate, lasting_engine_of, prepare  # loads the compiler

    if options.backend == "reference" and against is None:
        raise typer.BadParameter("the reference backend needs --against", param_hint="--backend")
    for name, number in (("--tolerance", tolerance), ("--threshold", threshold)):
        if number is not None and not math.isfinite(number):
            raise typer.BadParameter("it must be finite", param_hint=name)
    backend = options.choose_backend()
    cases = Cases(inputs or (), options, preprocessing, head, threshold)
    if len(cases) > 1 and Path(against or "").suffix in _SAVED_SUFFIXES:
        raise InputError(f"{against} holds the outputs for one picture, but {len(cases)} are given")
    if reproducer:
        _check_folder(reproducer, [options.model, against or "", *cases.paths])
    program, engine = options.read(), lasting_engine_of(backend)
    witness_of, passed = _witnesses(against, options, backend), []
    for case in cases.of(program):
        with progress(f"Verifying {options.model}" + "".join(f" on {each['file']}" for each in case.media)):
            try:
                trial = prepare(program, case.feeds, backend, tolerance)
                findings = investigate(trial, backend, engine, witness_of(trial), case.judge)
            except InputError as error:
                raise InputError(f"{error}{case.hint}") from None
        boxes = findings.boxes and asdict(findings.boxes)
        passed.append({"files": [each["file"] for each in case.media], "verdict": findings.verdict, "boxes": boxes})
        if findings.verdict != "same":
            break
    written = None
    if reproducer and findings.reproduce:
        is_compared_again = bool(findings.cause and findings.cause.kind == "meaning") or options.backend == "reference"
        with progress(f"Writing {reproducer}"):
            written = _write_reproducer(reproducer, findings.reproduce(), options, is_compared_again=is_compared_again)
    report = {
        "verdict": findings.verdict,
        **case.described,
        "media": case.media,
        "pictures": passed if case.media else [],
        "pictures_not_tried": len(cases) - len(passed),
        "against": against or "the reference backend",
        "tolerance": trial.measure.tolerance,
        "outputs": list(map(asdict, findings.outputs)),
        "boxes": boxes,
        "not_compared": findings.not_compared,
        "non_finite": list(map(asdict, findings.non_finite)),
        "divergence": findings.divergence and asdict(findings.divergence),
        "is_amplified": findings.is_amplified,
        "cause": findings.cause and asdict(findings.cause),
        "reproducer": written,
    }
    (show_json if as_json else _show_report)(report)
    raise typer.Exit(_STATUSES[findings.verdict])


def _witnesses(against: str | None, options: ModelOptions, backend: Backend) -> Callable[["Trial"], "Witness | None"]:
    """Another model is read and compiled once for all the trials."""
    from tensorkiln.tools.verify.inquiry import lasting_engine_of
    from tensorkiln.tools.verify.peers import PEERS
    from tensorkiln.tools.verify.witnesses import OtherModel

    if against is None:
        return lambda _: None
    if against in PEERS or Path(against).suffix in _SAVED_SUFFIXES:
        return functools.partial(_witness, against, options)
    other = read_program(against, operators=options.custom_operators)
    engines = functools.lru_cache(1)(lambda _: lasting_engine_of(backend))
    return lambda trial: OtherModel(trial, other, engines)


def _witness(against: str, options: ModelOptions, trial: "Trial") -> "Witness":
    from tensorkiln.tools.verify.peers import PEERS, Peer
    from tensorkiln.tools.verify.witnesses import Saved

    ports = trial.program.inputs
    if against in PEERS:
        if options.signature is not None:
            raise UnsupportedError(f"--signature cannot be passed to {against}")
        if options.input_tensor:
            raise UnsupportedError(f"--input-tensor cannot be passed to {against}")
        pairs = zip(ports, accept_feeds(ports, trial.feeds), strict=True)
        feeds = {port.name: fed for port, fed in pairs if fed is not None}
        return Peer(against, locate(options.model), feeds, () if options.output_tensor else trial.names)
    saved = files.read_inputs([against])
    if len(saved) == len(trial.names) == 1 and saved[0].name in (None, "arr_0"):
        return Saved({trial.names[0]: saved[0].array})
    return Saved({item.name: item.array for item in saved if item.name is not None})


def _check_folder(folder: Path, sources: Sequence[str]) -> None:
    if folder.is_dir():
        for name in _REPRODUCER_FILES:
            files.check_destination(folder / name, sources, [Path(name).suffix])
    elif folder.exists() or not folder.parent.is_dir():
        raise Error(f"cannot write in {folder}: {folder if folder.exists() else folder.parent} is not a folder")


def _write_reproducer(
    folder: Path, reproducer: "Reproducer", options: ModelOptions, *, is_compared_again: bool
) -> dict[str, Any]:
    from tensorkiln.model.saving import save_program

    trial = reproducer.trial
    if others := [name for name, fed in trial.feeds.items() if not isinstance(fed, np.ndarray)]:
        raise UnsupportedError(f"a reproducer cannot hold input {others[0]!r}, which is not a tensor")
    model, inputs, expected = (folder / name for name in _REPRODUCER_FILES)
    folder.mkdir(exist_ok=True)
    save_program(trial.program, model)
    files.write_outputs(inputs, trial.feeds)
    files.write_outputs(expected, reproducer.expected)
    words = ["tensorkiln", "verify", str(model), str(inputs), "--tolerance", str(trial.measure.tolerance)]
    words += ["--against", str(expected)] * is_compared_again
    for name in ("backend", "device", "threads", "target", "precision"):
        if (chosen := getattr(options, name)) != getattr(ModelOptions, name):
            words += [f"--{name}", str(chosen)]
    words += [word for name in options.operators or () for word in ("--operators", name)]
    origins = dict.fromkeys(origin for node in trial.program.graph for origin in node.origins)
    return {"nodes": list(map(asdict, origins)), "command": shlex.join(words)}


def _comparison_text(comparison: Mapping[str, Any]) -> str:
    if comparison["error"] is None:
        return str(comparison["detail"])
    steps = comparison["steps"]
    return f"error {comparison['error']:.3g}" + ("" if steps is None else f" ({steps:g} step{'s' * (steps != 1)})")


def _place_text(place: Mapping[str, Any]) -> str:
    source = Origin(**place["node"]) if place["node"] else "an input or a constant"
    return f"{source}, tensor {place['tensor']!r}"


def _cause_text(cause: Mapping[str, Any]) -> str:
    if cause["kind"] in _UNATTRIBUTED:
        return _UNATTRIBUTED[cause["kind"]]
    nodes = ", ".join(str(Origin(**node)) for node in cause["nodes"])
    if cause["kind"] == "rewrite":
        rule = f"the rewrite {cause['rule']} in " if cause["rule"] else ""
        return f"{rule}the pass {cause['in_pass']}" + f", at {nodes}" * bool(nodes)
    kernel = f"the kernel {' or '.join(cause['titles'])}" if cause["titles"] else "the code"
    return f"{kernel} for {cause['operator']}, from {nodes}; on its own, {_comparison_text(cause['comparison'])}"


def _boxes_text(boxes: Mapping[str, Any]) -> str:
    counts = [f"{boxes[kind]} {kind}" for kind in ("matched", "marginal", "changed", "lost", "added") if boxes[kind]]
    if not counts:
        return f"no box has a score of {boxes['threshold']:g} or more, so only the outputs are compared"
    error = f"; error {boxes['error']:.3g}" * bool(boxes["matched"] or boxes["changed"])
    tie = "; a near tie among candidates that agree" * boxes["is_near_tie"]
    outcome = {True: tie, False: ", different", None: "; too few match to judge by, so the outputs decide"}
    return f"{', '.join(counts)}, of scores from {boxes['threshold']:g}{error}{outcome[boxes['is_same']]}"


def _show_report(report: Mapping[str, Any]) -> None:
    from tensorkiln.cli.media_inputs import preparation_text

    rows, boxes = [], report["boxes"]
    for each in report["pictures"][:-1]:
        found = f"; {_boxes_text(each['boxes'])}" if each["boxes"] else ""
        rows.append(("picture", f"{', '.join(each['files'])}: {each['verdict']}{found}"))
    rows += [("picture", preparation_text(summary)) for summary in report["media"]]
    rows += [*input_rows(report), ("against", f"{report['against']}, with tolerance {report['tolerance']:g}")]
    for each in report["outputs"]:
        outcome = ", judged by its boxes" if boxes and each["name"] in boxes["excused"] else ", different"
        rows.append(("output", f"{each['name']}: {_comparison_text(each)}" + outcome * (not each["is_same"])))
    if boxes:
        rows.append(("boxes", f"as {boxes['head']}: {_boxes_text(boxes)}"))
        if boxes["is_same"] is False and all(each["is_same"] for each in report["outputs"]):
            rows.append(("note", "to find the node, give a --tolerance below the outputs' error"))
    rows += [("output", f"{name}: nothing to compare with") for name in report["not_compared"]]
    rows += [(f"first {each['kind'].replace('nan', 'NaN')}", _place_text(each)) for each in report["non_finite"]]
    if divergence := report["divergence"]:
        rows.append(("diverges at", f"{_place_text(divergence)}: {_comparison_text(divergence['comparison'])}"))
    if report["is_amplified"]:
        rows.append(("note", "that node only amplifies a difference within the tolerance: the cause may be rounding"))
    if report["cause"]:
        rows.append(("cause", _cause_text(report["cause"])))
    if written := report["reproducer"]:
        count = len(written["nodes"])
        rows.append(("reproducer", f"{count} node{'s' * (count != 1)}: {written['command']}"))
    if count := report["pictures_not_tried"]:
        rows.append(("not tried", f"{count} more picture{'s' * (count != 1)}"))
    show_table([*rows, ("verdict", report["verdict"])])

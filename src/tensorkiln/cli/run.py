"""`tensorkiln run`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tensorkiln.cli import files
from tensorkiln.cli.options import AsJson, ModelOptions
from tensorkiln.cli.picture_options import with_picture_options
from tensorkiln.cli.summaries import content_text, summarise_array, type_text
from tensorkiln.cli.terminal import progress, show, show_json, show_table
from tensorkiln.errors import Error, InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import Array
from tensorkiln.model.preprocessing.declared import SAMPLE_RATES
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.system.atomic import replacing

_DRAWING_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
_USUAL_TOP = 5


@with_picture_options
def run(
    options: ModelOptions,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT",
            help="A .npy, picture or sound file; NAME=FILE for one of several inputs; or FILE.npz with arrays by name.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Write the outputs here, by name.")
    ] = None,
    as_json: AsJson = False,
    *,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The classes' names, one on each line. Prints the top classes.")
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Print so many classes (by default 5) or boxes (all).")
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Write the picture with an SSD's or a YOLO's boxes.")
    ] = None,
    threshold: Annotated[float, typer.Option(min=0, max=1, metavar="S", help="The least score of a box.")] = 0.4,
    sample_rate: Annotated[
        int | None,
        typer.Option(
            min=SAMPLE_RATES[0], max=SAMPLE_RATES[-1], metavar="HZ", help="The model's rate, if it does not tell."
        ),
    ] = None,
    preprocessing: Preprocessing,
) -> None:
    """Run a model once, and print a summary of each output, the top classes or the boxes."""
    # These import Pillow, which the other commands do without.
    from tensorkiln.cli.media_inputs import MediaInputs, preparation_text
    from tensorkiln.model.preprocessing.detectors import possible_heads
    from tensorkiln.tasks.vision import classes
    from tensorkiln.tasks.vision.detector import Head
    from tensorkiln.tasks.vision.drawing import write_drawing
    from tensorkiln.tasks.vision.labels import read_labels
    from tensorkiln.tasks.vision.subject import Subject

    given, names = MediaInputs(inputs), read_labels(labels) if labels else None
    if not given.pictures and (draw or preprocessing != Preprocessing()):
        raise InputError(
            "--draw, --normalise, --resize, --channel-order, --mean and --scale need a picture among the inputs"
        )
    if draw and draw.suffix.lower() not in _DRAWING_SUFFIXES:
        raise Error(f"cannot write {draw}: its name must end in one of {', '.join(_DRAWING_SUFFIXES)}")
    if draw:
        files.check_destination(draw, [options.model, *given.paths], [draw.suffix])
    if output and output.suffix.lower() in _DRAWING_SUFFIXES and not output.exists():
        advice = f"name it {output.with_suffix('.npz')}, or use --draw {output} for a detector's boxes"
        raise Error(f"cannot write {output}: -o writes arrays, not a picture: {advice}")
    if output:
        files.check_destination(output, [options.model, *given.paths])
    model = options.load()
    if output and all(port.kind == "tensor" for port in model.outputs):
        files.check_room(output, len({port.name for port in model.outputs}))
    program = options.read() if given.pictures or given.sounds else None
    metadata = program.all_metadata() if program else {}
    with progress(f"Running {options.model}"):
        all_feeds = given.feeds(model.inputs, model.outputs, metadata, preprocessing, sample_rate)
        arrays = _stacked([_flattened(model.run(feeds), model.outputs) for feeds in all_feeds])
    report: dict[str, Any] = {"outputs": [summarise_array(*item) for item in arrays.items()]}
    subject = (
        Subject.open(options.model, None, options.keywords() | {"preprocessing": preprocessing})
        if given.fitted and (draw or names or top)
        else None
    )
    if subject and (draw or possible_heads(subject.outputs, subject.layout.size, subject.metadata)):
        found = Head(subject, names).decode(arrays, given.fitted[0][1], threshold)
        report["detections"] = [each.to_json() for each in found[:top]]
    elif names or top:
        scores = classes.class_scores(classes.real_outputs(arrays, model.outputs), names, over_time=bool(given.sounds))
        report["classes"] = classes.top_classes(scores, names, top or _USUAL_TOP)
    if output:
        files.write_outputs(output, arrays)
    if draw:
        with replacing(draw) as file:
            write_drawing(given.pictures[0][2], report["detections"], file, draw.suffix)
    if as_json:
        show_json(report | {"fallbacks": model.fallbacks} | ({"media": given.summaries} if given.summaries else {}))
        return
    for summary in given.summaries:
        show(preparation_text(summary))
    if report.get("detections") == []:
        show(f"no box has a score of {threshold:g} or more")
    elif rows := report.get("detections") or report.get("classes"):
        show_table(list(map(_found_row, rows)))
    else:
        show_table([(summary["name"], type_text(summary), content_text(summary)) for summary in report["outputs"]])


def _found_row(item: Mapping[str, Any]) -> list[str]:
    box = ["({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*item["box"])] if "box" in item else []
    return [f"{item['score']:.3f}", str(item["class"]), item["label"] or "", *box]


def _stacked(runs: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """The outputs of several runs get a new first axis."""
    try:
        return runs[0] if len(runs) == 1 else {name: np.stack([each[name] for each in runs]) for name in runs[0]}
    except (KeyError, ValueError):
        raise InputError("the outputs' shapes differ between the sound's windows: give a shorter sound") from None


def _flattened(results: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Array]:
    """A sequence becomes its elements, `name[0]`, `name[1]` and so on; an empty optional becomes nothing."""
    arrays = {name: result for name, result in results.items() if not isinstance(result, list | dict | None)}
    for name, port in {port.name: port for port in ports}.items():
        for position, element in _elements(results[name], port):
            if arrays.setdefault(f"{name}[{position}]", element) is not element:
                raise Error(f"an element of the sequence {name!r} and another output are both '{name}[{position}]'")
    return arrays


def _elements(result: Any, port: Port) -> Iterable[tuple[Any, Array]]:
    """Maps give an array for each key, with an element for each map."""
    maps: list[Any] = [result] if isinstance(result, dict) else result if isinstance(result, list) else []
    if not maps or not isinstance(maps[0], dict):
        return enumerate(maps)
    return [(key, np.array([item[key] for item in maps], port.dtype)) for key in maps[0]]

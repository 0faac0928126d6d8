"""`tensorkiln run` on arrays, pictures and sound."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tensorkiln.cli import files
from tensorkiln.cli.media_inputs import MediaInputs, preparation_text
from tensorkiln.cli.options import ModelOptions
from tensorkiln.cli.output_arrays import flattened, stacked
from tensorkiln.cli.summaries import content_text, summarise_array, type_text
from tensorkiln.cli.terminal import progress, show, show_json, show_table
from tensorkiln.errors import Error, InputError
from tensorkiln.ir.program import PROBABILITIES, Port
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.preprocessing.picture_input import picture_port
from tensorkiln.system.atomic import replacing
from tensorkiln.tasks.vision import answers
from tensorkiln.tasks.vision.answers import Question, Reader
from tensorkiln.tasks.vision.drawing import drawn
from tensorkiln.tasks.vision.frames import Frame
from tensorkiln.tasks.vision.painting import paint
from tensorkiln.tasks.vision.subject import Subject
from tensorkiln.tasks.vision.viewer import Viewer

_WRITTEN_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")


def run_once(
    options: ModelOptions,
    given: MediaInputs,
    preprocessing: Preprocessing,
    rate: int | None,
    question: Question,
    output: Path | None,
    draw: Path | None,
    *,
    as_json: bool,
) -> None:
    paints = output is not None and output.suffix.lower() in _WRITTEN_PICTURES
    _check_destinations(output, draw, [options.model, *given.paths], paints=paints)
    subject = _subject(options, given, preprocessing) if given.pictures else None
    reader = answers.picture_reader(subject, question) if subject else None
    if paints and isinstance(reader, answers.Boxes):
        raise Error(f"cannot write {output}: a detector's outputs are no picture. Use --draw {output} for its boxes")
    if subject and reader and len(given.paths) == 1 and answers.can_view(subject):
        with progress(f"Compiling {options.model}"):
            viewer = Viewer(subject, reader.head)
        model, [(_, path, picture)] = viewer.model("rgb"), given.pictures
        results, placement = viewer.run(Frame(np.asarray(picture), "rgb"))
        given.record(path, viewer.wanted, placement)
        arrays = flattened(results, model.outputs)
    else:
        model = (replace(options, model=str(subject.location)) if subject else options).load()
        _check_room(None if paints else output, model.outputs)
        metadata = subject.metadata if subject else {}
        is_tuned = [port.name for port in model.outputs] == [PROBABILITIES]
        if not subject and (given.sounds or question.is_asked or is_tuned):
            metadata = (program := options.read()).all_metadata()
            reader = answers.classes_reader(program, model.outputs, metadata, question, over_time=bool(given.sounds))
        with progress(f"Running {options.model}"):
            head = reader.head if reader else None
            runs = given.feeds(model.inputs, model.outputs, metadata, preprocessing, rate, head, avoids_cropping=paints)
            arrays = stacked([flattened(model.run(feeds), model.outputs) for feeds in runs])
    report: dict[str, Any] = {"outputs": [summarise_array(*item) for item in arrays.items()]}
    wanted, placed = given.fitted[0] if given.fitted else (None, None)
    found: list[Any] = []
    if reader:
        try:
            report[reader.key] = answers.records(found := reader.read(arrays, placed))
        except InputError as error:
            answers.pass_over(error, question)
    if output and paints:
        is_bgr = wanted is not None and wanted.normalisation.channel_order == "bgr"
        painted, name, legend = paint(arrays, model.outputs, placed, is_bgr=is_bgr)
        _write_picture(output, painted)
        report["picture"] = {"file": str(output), "output": name, "size": painted.size[::-1], "legend": legend}
    elif output:
        files.write_outputs(output, arrays)
    if draw:
        _write_picture(draw, drawn(given.pictures[0][2], found))
    if as_json:
        show_json(report | {"fallbacks": model.fallbacks} | ({"media": given.summaries} if given.summaries else {}))
    else:
        _show(report, given, reader)


def _check_destinations(output: Path | None, draw: Path | None, sources: Sequence[str], *, paints: bool) -> None:
    if draw and draw.suffix.lower() not in _WRITTEN_PICTURES:
        raise Error(f"cannot write {draw}: its name must end in one of {', '.join(_WRITTEN_PICTURES)}")
    if draw:
        files.check_destination(draw, sources, [draw.suffix])
    if output:
        files.check_destination(output, sources, *([_WRITTEN_PICTURES] if paints else []))


def _check_room(output: Path | None, ports: Sequence[Port]) -> None:
    if output and all(port.kind == "tensor" for port in ports):
        files.check_room(output, len({port.name for port in ports}))


def _subject(options: ModelOptions, given: MediaInputs, preprocessing: Preprocessing) -> Subject:
    """For the first picture."""
    name = given.pictures[0][0]
    if name is None and len(given.paths) > 1:
        name = picture_port(given.free_inputs(options.read().inputs), None)[0].name
    return options.subject(replace(preprocessing, input=name))


def _write_picture(path: Path, picture: Image.Image) -> None:
    with replacing(path) as file:
        picture.save(file, Image.registered_extensions()[path.suffix.lower()])


def _show(report: Mapping[str, Any], given: MediaInputs, reader: Reader | None) -> None:
    for summary in given.summaries:
        show(preparation_text(summary))
    if reader and (rows := report.get(reader.key)):
        show_table(list(map(found_row, rows)))
    elif reader and reader.threshold and reader.key in report:
        nothing = "box has a score" if isinstance(reader, answers.Boxes) else "class has a probability"
        show(f"no {nothing} of {reader.threshold:g} or more")
    else:
        show_table([(summary["name"], type_text(summary), content_text(summary)) for summary in report["outputs"]])
    if painted := report.get("picture"):
        show("{file}: {output} at {size[1]}x{size[0]}; {legend}".format(**painted))


def found_row(item: Mapping[str, Any]) -> list[str]:
    box = ["({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*item["box"])] if "box" in item else []
    return [f"{item['score']:.3f}", str(item["class"]), item["label"] or "", *box]

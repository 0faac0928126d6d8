"""`tensorkiln run` on a video: a line of JSON for each frame."""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tensorkiln.cli import files
from tensorkiln.cli.options import ModelOptions
from tensorkiln.cli.output_arrays import flattened
from tensorkiln.cli.summaries import summarise_array
from tensorkiln.cli.terminal import progress
from tensorkiln.errors import InputError
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.system.atomic import replacing
from tensorkiln.tasks.vision import answers
from tensorkiln.tasks.vision.drawing import drawn
from tensorkiln.tasks.vision.frames import Frame
from tensorkiln.tasks.vision.video import WRITTEN_FORMATS, open_video, writing_video
from tensorkiln.tasks.vision.viewer import Viewer


def run_video(
    options: ModelOptions,
    name: str | None,
    path: str,
    preprocessing: Preprocessing,
    question: answers.Question,
    output: Path | None,
    draw: Path | None,
) -> None:
    """Damage is an error only at the end, once all that could be decoded is written."""
    for destination, suffixes in ((output, (".jsonl", ".ndjson")), (draw, tuple(WRITTEN_FORMATS))):
        if destination:
            files.check_destination(destination, [options.model, path], suffixes)
    with open_video(path) as video, ExitStack() as stack:
        subject = options.subject(replace(preprocessing, input=name))
        reader = answers.picture_reader(subject, question)
        with progress(f"Compiling {options.model}"):
            viewer = Viewer(subject, reader.head if reader else None)
        lines = stack.enter_context(replacing(output)) if output else None
        write_frame = stack.enter_context(writing_video(draw, video.rate)) if draw else None
        if output or not sys.stdout.isatty():
            stack.enter_context(progress(f"Running {options.model} on {path}"))
        for frame in video.frames():
            results, placement = viewer.run(Frame(frame.pixels, "rgb"))
            record: dict[str, Any] = {"frame": frame.number, "time": round(frame.seconds, 6)}
            try:
                found: list[Any] = reader.read(results, placement) if reader else []
            except InputError as error:
                answers.pass_over(error, question)
                reader, found = None, []
            if reader:
                record[reader.key] = answers.records(found)
            else:
                record["outputs"] = [summarise_array(*item) for item in flattened(results, subject.outputs).items()]
            line = json.dumps(record | ({"damaged": True} if frame.is_damaged else {}), allow_nan=False)
            if lines:
                lines.write(f"{line}\n".encode())
            else:
                print(line, flush=True)
            if write_frame:
                write_frame(np.asarray(drawn(Image.fromarray(frame.pixels), found)), frame.seconds)
    if video.damage:
        raise InputError(f"{path}: {video.damage}. The {frame.number + 1} frames that could be decoded are written")

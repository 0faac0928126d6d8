"""`tensorkiln run`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli.options import AsJson, ModelOptions, expanded
from tensorkiln.cli.picture_options import AnswerOptions, with_picture_options
from tensorkiln.errors import InputError
from tensorkiln.model.preprocessing.declared import SAMPLE_RATES
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.system.packages import require_packages
from tensorkiln.tasks.kinds import classifies_texts


@with_picture_options
@functools.partial(expanded, parameter="answer", build=AnswerOptions)
def run(
    options: ModelOptions,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT",
            help="A .npy, picture, video or sound file; NAME=FILE for one of several; or FILE.npz with arrays by name.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the outputs by name to .npz, one that is a picture to .png, or a video's lines to .jsonl.",
        ),
    ] = None,
    as_json: AsJson = False,
    *,
    draw: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the picture or the video with a detector's boxes.")
    ] = None,
    sample_rate: Annotated[
        int | None,
        typer.Option(
            min=SAMPLE_RATES[0], max=SAMPLE_RATES[-1], metavar="HZ", help="The model's rate, if it does not tell."
        ),
    ] = None,
    answer: AnswerOptions,
    preprocessing: Preprocessing,
) -> None:
    """Run a model once, or on each frame of a video, and print the boxes, the top classes or each output's summary."""
    # These import Pillow, which the other commands do without.
    from tensorkiln.cli.media_inputs import MediaInputs
    from tensorkiln.cli.run_once import run_once
    from tensorkiln.cli.run_text import run_text

    question, inputs = answer.question(draws=bool(draw)), inputs or []
    if not any(each.lower().endswith((".npy", ".npz")) for each in inputs) and classifies_texts(options.model):
        if output or sample_rate or question.needs_boxes or preprocessing != Preprocessing():
            raise InputError("of the options for inputs and answers, a text takes --labels, --top and --threshold")
        run_text(options, inputs, question, as_json=as_json)
        return
    given = MediaInputs(inputs)
    if not given.pictures and not given.videos and (question.needs_boxes or preprocessing != Preprocessing()):
        names = "--draw, --head, --overlap, --normalise, --resize, --channel-order, --mean and --scale"
        raise InputError(f"{names} need a picture among the inputs")
    if given.videos:
        require_packages("a video", "tensorkiln[video]", "av")
        from tensorkiln.cli.run_video import run_video

        run_video(options, *given.videos[0], preprocessing, question, output, draw)
    else:
        run_once(options, given, preprocessing, sample_rate, question, output, draw, as_json=as_json)

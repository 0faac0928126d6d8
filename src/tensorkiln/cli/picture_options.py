"""The options of the commands that read pictures."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli.options import expanded
from tensorkiln.model.preprocessing.normalisations import PRESETS_TEXT
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.tasks.vision import THRESHOLD

if TYPE_CHECKING:
    from tensorkiln.tasks.vision.answers import Question

NORMALISE_HELP = f"For a model that does not tell: {PRESETS_TEXT}."
HeadName = Annotated[
    str | None, typer.Option(metavar="NAME", help="How a detector's outputs are read, such as yolov8 or detr.")
]
LeastScore = Annotated[float, typer.Option(min=0, max=1, metavar="S", help="The least score of a box.")]


@dataclass(frozen=True)
class AnswerOptions:
    """How outputs become boxes or classes."""

    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The classes' names, one on each line; by default, the model's.")
    ] = None
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="So many classes (by default 5) or boxes (all).")
    ] = None
    threshold: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, metavar="S", help=f"The least score of a box ({THRESHOLD}), or probability of a class (0)."
        ),
    ] = None
    head: HeadName = None
    overlap: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="S", help="Of a class's boxes that overlap by more, the best is kept."),
    ] = None

    def question(self, *, draws: bool = False) -> "Question":
        from tensorkiln.tasks.vision.answers import Question  # imports Pillow
        from tensorkiln.tasks.vision.labels import read_labels

        for name, share in (("--threshold", self.threshold), ("--overlap", self.overlap)):
            if share is not None and math.isnan(share):  # which passes typer's range
                raise typer.BadParameter("it must be from 0 to 1", param_hint=name)
        labels = read_labels(self.labels) if self.labels else None
        return Question(labels, self.top, self.threshold, self.head, self.overlap, draws)


def _preprocessing(
    normalise: Annotated[
        str | None, typer.Option("--normalise", "--normalize", metavar="NAME", help=NORMALISE_HELP)
    ] = None,
    resize: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="How pictures are fitted: crop, stretch, letterbox or letterbox-corner."),
    ] = None,
    channel_order: Annotated[
        str | None, typer.Option(metavar="NAME", help="rgb or bgr, as the model takes them.")
    ] = None,
    mean: Annotated[
        str | None, typer.Option(metavar="M[,M,M]", help="Pixels, from 0 to 255, become (pixel - mean) * scale.")
    ] = None,
    scale: Annotated[str | None, typer.Option(metavar="S[,S,S]", help="Such as 1/127.5.")] = None,
) -> Preprocessing:
    means, scales = _numbers(mean, "--mean"), _numbers(scale, "--scale")
    return Preprocessing(normalise=normalise, resize=resize, channel_order=channel_order, mean=means, scale=scales)


def _numbers(text: str | None, option: str) -> list[float] | None:
    if text is None:
        return None
    try:
        fractions = [item.partition("/") for item in text.split(",")]
        return [float(above) / float(below if bar else 1) for above, bar, below in fractions]
    except (ValueError, ZeroDivisionError):
        raise typer.BadParameter(f"{text!r} is not a number, or several with commas", param_hint=option) from None


def with_picture_options(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    """Replaces a command's parameter `preprocessing`, a `Preprocessing`, by the options that make one."""
    return expanded(command, "preprocessing", _preprocessing, without)

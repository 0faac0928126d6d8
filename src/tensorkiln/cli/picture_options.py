"""The options of the commands that read pictures."""

from collections.abc import Callable, Collection
from typing import Annotated

import typer

from tensorkiln.cli.options import expanded
from tensorkiln.model.preprocessing.normalisations import PRESETS_TEXT
from tensorkiln.model.preprocessing.options import Preprocessing

NORMALISE_HELP = f"For a model that does not tell: {PRESETS_TEXT}."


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

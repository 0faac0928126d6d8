"""`tensorkiln finetune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tensorkiln
from tensorkiln.cli.language_options import Pooling, Weights
from tensorkiln.cli.options import AsJson, ModelOptions
from tensorkiln.cli.picture_options import with_picture_options
from tensorkiln.cli.terminal import progress_bar, show, show_json, show_table
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.tools.finetune import AUGMENTATIONS, BATCH_SIZE, EPOCHS, HOLDOUT
from tensorkiln.tools.finetune.tables import WIDEST_CONFUSION, class_rows, confusion_rows, mistake_rows, summary_rows

UNSHARED = ("precision", "trust_code")
_MOST_MISTAKES = 20


@with_picture_options
def finetune(
    options: ModelOptions,
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA",
            help="A folder with a subfolder for each class; a table with the columns text and label; or an .npz file.",
        ),
    ],
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.kiln", help="Write the model here.")],
    layers: Annotated[str, typer.Option(metavar="N", help="Also train a float model's last N layers, or all.")] = "0",
    tensor: Annotated[
        str | None, typer.Option(metavar="NAME", help="What the head takes; by default the last dense layer's input.")
    ] = None,
    holdout: Annotated[float, typer.Option(metavar="S", help="The share of each class that is only tested.")] = HOLDOUT,
    augmentations: Annotated[int, typer.Option(metavar="N", help="Altered copies of each picture.")] = AUGMENTATIONS,
    flip: Annotated[bool, typer.Option("--flip", help="Let those be mirrored.")] = False,
    epochs: Annotated[int, typer.Option(metavar="N", help="The most, for --layers.")] = EPOCHS,
    batch_size: Annotated[int, typer.Option(metavar="N", help="For --layers.")] = BATCH_SIZE,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="R", help="For --layers; by default 1e-4, and less for many.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides what is held out, and all else that is drawn.")] = 0,
    size: Annotated[int | None, typer.Option(metavar="N", help="The pictures' side, if the model has none.")] = None,
    preprocessing: Preprocessing,
    weights: Weights = None,
    pooling: Pooling = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write the report as a page too.")] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a pretrained model to your own classes, and report how it does on examples that it has not seen."""
    if layers != "all" and not layers.isdecimal():
        raise typer.BadParameter(f"{layers!r} is neither a number nor all", param_hint="--layers")
    loading: dict[str, Any] = {name: value for name, value in options.keywords().items() if name not in UNSHARED}
    with progress_bar() as progress:
        result = tensorkiln.finetune(
            options.model,
            data,
            output,
            layers="all" if layers == "all" else int(layers),
            tensor=tensor,
            holdout=holdout,
            augmentations=augmentations,
            flip=flip,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
            size=size,
            report=report,
            progress=progress,
            weights=weights,
            pooling=pooling,
            **{name: value for name, value in vars(preprocessing).items() if name != "frames"},
            **loading,
        )
    if as_json:
        show_json(result)
        return
    show_table(class_rows(result), "classes")
    if len(result["classes"]) <= WIDEST_CONFUSION:
        show_table(confusion_rows(result), "\nconfusion")
    if count := len(result["mistakes"]):
        show_table(mistake_rows(result)[: 1 + _MOST_MISTAKES], "\nmistakes")
    if count > _MOST_MISTAKES:
        show(f"  and {count - _MOST_MISTAKES:,} more, which --json lists")
    show_table(summary_rows(result), "\nsummary")

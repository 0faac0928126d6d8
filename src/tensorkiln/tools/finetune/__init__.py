"""Fits a model to a user's own classes. Private but for `finetune`, which imports the other modules."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from tensorkiln.formats.source import Location

HOLDOUT, AUGMENTATIONS, EPOCHS, BATCH_SIZE = 0.2, 4, 30, 16


def finetune(
    source: Location,
    data: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    layers: int | Literal["all"] = 0,
    tensor: str | None = None,
    holdout: float = HOLDOUT,
    augmentations: int = AUGMENTATIONS,
    flip: bool = False,
    epochs: int = EPOCHS,
    batch_size: int = BATCH_SIZE,
    learning_rate: float | None = None,
    seed: int = 0,
    size: int | tuple[int, int] | None = None,
    report: str | os.PathLike[str] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Gives a pretrained model a new head for your classes, writes it as a .kiln file, and returns a report.

    Args:
        source: a model as for `load`, or an embedder as for `load_embedder`.
        data: a folder with a subfolder of pictures, .txt files or arrays for each class; an .npz file of arrays and
            their `labels`; or a table with the columns `text` and `label`.
        layers: also trains so many of a float model's last layers.
        tensor: what the head takes, by its name in the model; by default the input of the last dense layer.
        holdout: the share of each class that is kept from all training, for the report.
        augmentations: how many altered copies of each picture are learnt too.
        flip: whether those may be mirrored, which is wrong for writing or for left and right.
        epochs, batch_size: for `layers`. Training stops early when it no longer helps.
        learning_rate: for `layers`; by default 1e-4, and for more than five in proportion less.
        seed: decides what is held out, the augmentations and the order of training.
        size: the side, or the height and width, for a model that leaves them open; by default its own, or 224.
        report: also write the report here, as an HTML page.
        progress: called with an activity, how much of it is done, and its total.
        options: those of `Preprocessing`, such as `normalise=`; `weights` and `pooling` for an embedder; and those of
            `load` but for `precision`, `trust_code` and `cache`.
    """
    from tensorkiln.tools.finetune.job import run
    from tensorkiln.tools.finetune.settings import Settings

    training = augmentations, flip, epochs, batch_size, learning_rate, seed
    settings = Settings(layers, tensor, holdout, *training, size, progress or (lambda *_: None), options)
    return run(source, Path(os.fsdecode(data)), output, report, settings)

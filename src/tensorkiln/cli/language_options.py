"""The options of the commands that take a language model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli.options import ModelOptions
from tensorkiln.cli.terminal import progress
from tensorkiln.tasks.text import open_language_model

if TYPE_CHECKING:
    from tensorkiln.tasks.text.model import LanguageModel

Weights = Annotated[
    str | None, typer.Option(metavar="MODE", help="For a language model's checkpoint: f32 (the default), int8 or int4.")
]
Context = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="The most tokens of a prompt and its reply; by default, the language model's limit."
    ),
]
KvCacheBytes = Annotated[
    int | None, typer.Option(metavar="N", help="The most memory for the keys and values of a language model's texts.")
]


def load_visibly(
    options: ModelOptions, weights: str | None, context: int | None, kv_cache_bytes: int | None, contexts: int = 1
) -> LanguageModel:
    """Downloads come first: the hub's client draws its own progress bar, which a spinner would overwrite."""
    backend = options.choose_backend()
    opened = open_language_model(options.model, weights)
    from tensorkiln.tasks.text.model import LanguageModel

    with progress(f"Compiling {options.model}"):
        return LanguageModel(opened, backend, context, kv_cache_bytes, contexts)

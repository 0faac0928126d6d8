"""The options of the commands that take a language model, an embedder, a reranker or a transcriber."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli.options import ModelOptions
from tensorkiln.cli.terminal import progress
from tensorkiln.tasks.embedding import open_encoder
from tensorkiln.tasks.speech import open_transcriber
from tensorkiln.tasks.text import open_language_model

if TYPE_CHECKING:
    from tensorkiln.tasks.embedding.models import Embedder, Reranker
    from tensorkiln.tasks.speech.model import Transcriber
    from tensorkiln.tasks.text.model import LanguageModel

UNSHARED = ("precision", "shape", "input_tensor", "output_tensor", "signature", "trust_code", "operators")
"""The options of `load` that a task lacks."""
Weights = Annotated[
    str | None,
    typer.Option(metavar="MODE", help="For a checkpoint: f32 (the default), int8, or for a language model int4."),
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
MaxTokens = Annotated[
    int | None,
    typer.Option(metavar="N", help="Where an embedder or a reranker cuts a text; by default, its own limit."),
]
Pooling = Annotated[
    str | None, typer.Option(metavar="MODE", help="In place of an embedder's own: mean, cls, lasttoken or the like.")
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


def load_embedder_visibly(
    options: ModelOptions, weights: str | None, max_tokens: int | None, pooling: str | None
) -> Embedder:
    backend, opened = options.choose_backend(), open_encoder("embedder", options.model, weights, pooling)
    from tensorkiln.tasks.embedding.models import Embedder

    with progress(f"Compiling {options.model}"):
        return Embedder(opened, backend, max_tokens)


def load_reranker_visibly(options: ModelOptions, weights: str | None, max_tokens: int | None) -> Reranker:
    backend, opened = options.choose_backend(), open_encoder("reranker", options.model, weights)
    from tensorkiln.tasks.embedding.models import Reranker

    with progress(f"Compiling {options.model}"):
        return Reranker(opened, backend, max_tokens)


def load_transcriber_visibly(options: ModelOptions, weights: str | None) -> Transcriber:
    backend, opened = options.choose_backend(), open_transcriber(options.model, weights)
    from tensorkiln.tasks.speech.model import Transcriber

    with progress(f"Compiling {options.model}"):
        return Transcriber(opened, backend)

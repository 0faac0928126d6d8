"""Embeds and reranks texts. Private but for the `load_` functions, which import the other modules."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal

from tensorkiln.model.loading import choose_backend

if TYPE_CHECKING:
    from tensorkiln.tasks.embedding.classifier import TextClassifier
    from tensorkiln.tasks.embedding.description import Description
    from tensorkiln.tasks.embedding.models import Embedder, Reranker
    from tensorkiln.tasks.opened import Opened
    from tensorkiln.tasks.vision import Labels


def load_embedder(
    source: str | os.PathLike[str],
    weights: str | None = None,
    *,
    max_tokens: int | None = None,
    pooling: str | None = None,
    threads: int | None = None,
    backend: str = "cpu",
    target: str | None = None,
    device: str | None = None,
) -> Embedder:
    """Reads a text encoder with its tokenizer, and compiles it. `embed` on the result gives a vector for each text.

    Args:
        source: a hub name such as "sentence-transformers/all-MiniLM-L6-v2", the folder of a checkpoint or of an ONNX
            export, an .onnx file in one, or a .kiln file that was saved from any of these.
        weights: for a checkpoint, "f32" (the default, which rounds nothing) or "int8".
        max_tokens: where a text is cut; by default, where the model's files say.
        pooling: "mean", "cls", "lasttoken", "max", "weightedmean" or "mean_sqrt_len_tokens", in place of the model's.
        threads, backend, target, device: as for `load`.
    """
    chosen, opened = (
        choose_backend(backend, threads, "f32", target, device),
        open_encoder("embedder", source, weights, pooling),
    )
    from tensorkiln.tasks.embedding.models import Embedder

    return Embedder(opened, chosen, max_tokens)


def load_reranker(
    source: str | os.PathLike[str],
    weights: str | None = None,
    *,
    max_tokens: int | None = None,
    threads: int | None = None,
    backend: str = "cpu",
    target: str | None = None,
    device: str | None = None,
) -> Reranker:
    """Reads a cross-encoder, such as "cross-encoder/ms-marco-MiniLM-L6-v2", whose `score` rates texts for a query.

    The arguments are those of `load_embedder`. `max_tokens` is for a query and a text together.
    """
    chosen, opened = choose_backend(backend, threads, "f32", target, device), open_encoder("reranker", source, weights)
    from tensorkiln.tasks.embedding.models import Reranker

    return Reranker(opened, chosen, max_tokens)


def load_text_classifier(
    source: Any,
    labels: Labels | None,
    *,
    max_tokens: int | None = None,
    threads: int | None = None,
    backend: str = "cpu",
    target: str | None = None,
    device: str | None = None,
) -> TextClassifier:
    chosen, opened = choose_backend(backend, threads, "f32", target, device), open_encoder("embedder", source, None)
    from tensorkiln.tasks.embedding.classifier import TextClassifier

    return TextClassifier(opened, chosen, max_tokens, labels)


def open_encoder(
    kind: Literal["embedder", "reranker"],
    source: str | os.PathLike[str],
    weights: str | None,
    pooling: str | None = None,
) -> Opened[Description]:
    from tensorkiln.tasks.kinds import require_task_packages

    require_task_packages(kind)
    from tensorkiln.tasks.embedding.sources import open_model

    return open_model(kind, os.fsdecode(source), weights, pooling)

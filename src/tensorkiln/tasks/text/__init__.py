"""Generates text. Private but for `load_language_model`; this module imports no other until that is called."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tensorkiln.errors import InputError
from tensorkiln.model.loading import choose_backend

if TYPE_CHECKING:
    from tensorkiln.tasks.opened import Opened
    from tensorkiln.tasks.text.description import Description
    from tensorkiln.tasks.text.model import LanguageModel


class ContextError(InputError):
    """A prompt is too long."""


def load_language_model(
    source: str | os.PathLike[str],
    weights: str | None = None,
    *,
    context: int | None = None,
    kv_cache_bytes: int | None = None,
    threads: int | None = None,
    backend: str = "cpu",
    target: str | None = None,
    device: str | None = None,
) -> LanguageModel:
    """Reads a language model with its tokenizer, and compiles it. `generate` on the result streams text.

    Args:
        source: a hub name such as "HuggingFaceTB/SmolLM2-135M-Instruct", the folder of a checkpoint or of an ONNX
            export, an .onnx file in one, a GGUF file, or a .kiln file that was saved from any of these.
        weights: for a checkpoint, "f32" (the default, which rounds nothing), "int8" or "int4".
        context: the most tokens that a prompt and its reply may have together; by default, all that the model allows.
        kv_cache_bytes: the most memory for the keys and values of all conversations; by default, one full context's.
        threads, backend, target, device: as for `load`.
    """
    chosen, opened = choose_backend(backend, threads, "f32", target, device), open_language_model(source, weights)
    from tensorkiln.tasks.text.model import LanguageModel

    return LanguageModel(opened, chosen, context, kv_cache_bytes)


def open_language_model(source: str | os.PathLike[str], weights: str | None) -> Opened[Description]:
    from tensorkiln.tasks.kinds import require_task_packages

    require_task_packages("language_model")
    from tensorkiln.tasks.text.sources import open_model

    return open_model(os.fsdecode(source), weights)

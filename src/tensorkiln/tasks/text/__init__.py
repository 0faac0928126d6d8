"""Generates text. Private but for `load_language_model`; this module imports no other until that is called."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.model.loading import choose_backend
from tensorkiln.system.packages import require_packages

if TYPE_CHECKING:
    from tensorkiln.tasks.text.model import LanguageModel
    from tensorkiln.tasks.text.sources import Opened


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


def open_language_model(source: str | os.PathLike[str], weights: str | None) -> Opened:
    """The other modules may be imported once this has found the packages that they need."""
    require_packages("a language model", "tensorkiln[llm]", "jinja2", "safetensors", "tokenizers")
    if not (version := importlib.import_module("tokenizers").__version__).startswith("0."):
        raise UnsupportedError(f"language models need tokenizers before 1.0, not {version}: pip install 'tokenizers<1'")
    from tensorkiln.tasks.text.sources import open_model

    return open_model(os.fsdecode(source), weights)

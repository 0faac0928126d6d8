"""Sound as a model's input, and transcription. Private but for `load_transcriber`, which imports the other modules."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tensorkiln.model.loading import choose_backend

if TYPE_CHECKING:
    from tensorkiln.tasks.opened import Opened
    from tensorkiln.tasks.speech.description import Description
    from tensorkiln.tasks.speech.model import Transcriber


def load_transcriber(
    source: str | os.PathLike[str],
    weights: str | None = None,
    *,
    threads: int | None = None,
    backend: str = "cpu",
    target: str | None = None,
    device: str | None = None,
) -> Transcriber:
    """Reads a Whisper model with its tokenizer, and compiles it. `transcribe` on the result turns sound into text.

    Args:
        source: a hub name such as "openai/whisper-base", a checkpoint's folder, or a .kiln file saved from either.
        weights: for a checkpoint, "f32" (the default, which rounds nothing) or "int8".
        threads, backend, target, device: as for `load`.
    """
    chosen, opened = choose_backend(backend, threads, "f32", target, device), open_transcriber(source, weights)
    from tensorkiln.tasks.speech.model import Transcriber

    return Transcriber(opened, chosen)


def open_transcriber(source: str | os.PathLike[str], weights: str | None) -> Opened[Description]:
    from tensorkiln.tasks.kinds import require_task_packages

    require_task_packages("transcriber")
    from tensorkiln.tasks.speech.sources import open_model

    return open_model(os.fsdecode(source), weights)

"""The files in which transformers and timm say how a model's inputs are prepared, and what its classes are."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from tensorkiln.errors import ModelError
from tensorkiln.formats import hub
from tensorkiln.formats.source import Location
from tensorkiln.ir.program import Program
from tensorkiln.ir.types import is_float

PREPROCESSOR_CONFIG, MODEL_CONFIG, TIMM_KEY = "preprocessor_config.json", "config.json", "pretrained_cfg"
_EXPORT_FOLDERS = ("onnx", "tflite", "litert")
"""On a disk, the folder above any other may hold the files of an unrelated model."""


class Configs:
    """Those of one model. Where they would lie is settled at once; they are looked for only when they are needed."""

    def __init__(self, model: Location) -> None:
        name = os.fsdecode(model) if isinstance(model, str | os.PathLike) else ""
        self._folders = list(dict.fromkeys(_on_hub(name) if name.startswith(hub.SCHEME) else _on_disk(name)))

    def read(self) -> dict[str, str]:
        """The texts of the nearest ones, by their files' names."""
        found: dict[str, str] = {}
        for file, marks in ((PREPROCESSOR_CONFIG, [""]), (MODEL_CONFIG, [TIMM_KEY, "id2label"])):
            texts = (_text(posixpath.join(folder, file)) for folder in self._folders)
            if (
                text := next((each for each in texts if each is not None and any(map(each.__contains__, marks))), None)
            ) is not None:
                found[file] = text
        return found

    def attached(self, program: Program) -> Program:
        if any(port.scale or (port.dtype is not None and is_float(port.dtype)) for port in program.inputs):
            program.read_configs = self.read
        return program


def _on_hub(name: str) -> Iterator[str]:
    parts = name.removeprefix(hub.SCHEME).split("/")
    return (hub.SCHEME + "/".join(parts[:-up]) for up in (1, 2) if len(parts) - up >= 2)


def _on_disk(name: str) -> Iterator[str]:
    """Beside a link, and then beside its target."""
    if os.path.exists(name):
        for folder in (Path(name).absolute().parent.resolve(), Path(name).resolve().parent):
            yield str(folder)
            if folder.name.lower().startswith(_EXPORT_FOLDERS):
                yield str(folder.parent)


def _text(name: str) -> str | None:
    if not (path := hub.find(name) if name.startswith(hub.SCHEME) else Path(name)):
        return None
    try:
        return path.read_text("utf-8-sig", "replace") if os.path.isfile(path) else None
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from None

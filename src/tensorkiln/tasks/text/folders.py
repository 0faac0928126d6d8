"""The folder that a checkpoint comes in, on disk or on the Hugging Face hub."""

from __future__ import annotations

import json
import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.formats import hub
from tensorkiln.system.documents import typed

CONFIG, GENAI_CONFIG = "config.json", "genai_config.json"
TOKENIZER, TOKENIZER_CONFIG, WORD_PIECES = "tokenizer.json", "tokenizer_config.json", "vocab.txt"
MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
"""Of sentence-transformers."""
EXPORTS = ("onnx/model.onnx", "model.onnx")
_HUB_NAME = re.compile(r"(?:hf://|(?=[^/]+/[^/]+$))(\w[\w.-]*/\w[\w.-]*(?:@[^/]+)?)((?:/[^/]+)*)/?")
_SMALL_FILES: tuple[str, ...] = (
    "*config.json",
    "*.index.json",
    "special_tokens_map.json",
    "*.jinja",
    "0_*/*.json",
    "0_*/*.txt",
)
_SMALL_FILES += (TOKENIZER, WORD_PIECES, MODULES, SETTINGS)


@dataclass(frozen=True)
class Folder:
    name: str
    path: Path
    """For one on the hub, where its small files have been downloaded to."""

    def location(self, file: str) -> str:
        """What `Source` takes, which downloads a file of the hub."""
        return posixpath.join(self.name, file)

    def has(self, file: str) -> bool:
        return os.path.lexists(self.path / file)

    def offers(self, file: str) -> bool:
        """For a large one, which this downloads from the hub."""
        return hub.find(self.location(file)) is not None if self.name.startswith(hub.SCHEME) else self.has(file)

    def export(self) -> str | None:
        """The location of its ONNX file."""
        return next((self.location(file) for file in EXPORTS if self.offers(file)), None)

    def inner(self, path: str) -> Folder:
        if posixpath.isabs(path) or ".." in path or "\\" in path or ":" in path:
            raise ModelError(f"{self.name} names {path!r}, which is outside its folder")
        return Folder(self.location(path), self.path / path) if path else self

    def text(self, file: str) -> str | None:
        try:
            return (self.path / file).read_text("utf-8-sig") if self.has(file) else None
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self.location(file)}: {getattr(error, 'strerror', error)}") from None

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            return {} if (text := self.text(file)) is None else typed(json.loads(text), dict[str, Any])
        except ValueError as error:
            raise ModelError(f"{self.location(file)} is not a JSON object: {error}") from None


def names_folder(name: str) -> bool:
    """Whether it stands for a checkpoint's or an export's folder, as far as can be told without the network."""
    if os.path.lexists(name):
        return any(Path(name, file).is_file() for file in (CONFIG, GENAI_CONFIG, MODULES))
    match = _HUB_NAME.fullmatch(name)
    if match and name.startswith("hf://"):
        return not match[2] or name.endswith("/")
    return bool(match) and not name.endswith((".kiln", ".onnx", ".tflite", ".circle", ".pb", ".mnn", ".zip", ".gguf"))


def open_folder(name: str, *, waits: bool = False) -> Folder:
    if os.path.lexists(name) or not (match := _HUB_NAME.fullmatch(name)):
        return Folder(name, Path(name))
    name = f"{hub.SCHEME}{match[1]}{match[2]}"
    return Folder(name, hub.download_folder(name, _SMALL_FILES, waits=waits))


def folder_around(file: str) -> Folder:
    """An export's own folder, or the one above it, where the exports for transformers.js keep their tokenizer."""
    parent = posixpath.dirname(file) if file.startswith("hf://") else os.path.dirname(os.path.abspath(file))
    own = open_folder(parent)
    is_nested = not own.has(TOKENIZER) and os.path.basename(parent) == "onnx"
    return open_folder(os.path.dirname(parent)) if is_nested else own

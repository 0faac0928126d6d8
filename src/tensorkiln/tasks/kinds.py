"""Which task a name's model is for. This module needs none of the tasks' packages."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats import GGUF_MAGIC
from tensorkiln.formats.source import Source
from tensorkiln.ir.program import LABELS_KEY
from tensorkiln.storage.container import Container, is_container
from tensorkiln.system.packages import require_packages
from tensorkiln.tasks.text.folders import CONFIG, MODULES, SETTINGS, Folder, names_folder, open_folder

Kind: TypeAlias = Literal["language_model", "embedder", "reranker", "transcriber"]


class _Task(NamedTuple):
    noun: str
    command: str


_TASKS: dict[Kind, _Task] = {
    "language_model": _Task("a language model", "generate"),
    "embedder": _Task("an embedder", "embed"),
    "reranker": _Task("a reranker", "serve"),
    "transcriber": _Task("a transcriber", "transcribe"),
}
ENCODERS = {
    "bert": "bert:Bert",
    "distilbert": "distilbert:DistilBert",
    "roberta": "roberta:Roberta",
    "xlm-roberta": "roberta:Roberta",
    "camembert": "roberta:Roberta",
    "mpnet": "mpnet:MpNet",
    "modernbert": "modernbert:ModernBert",
}
"""The families of `tasks.embedding` that generate no text, by `model_type`."""


def kind_of(name: str) -> Kind | None:
    """None for a file that `load` is to read, as an ONNX file is even in a task's folder."""
    if names_folder(name):
        return folder_kind(open_folder(name))
    if is_gguf(source := Source(name)):
        return "language_model"
    return _saved_kind(saved_metadata(source)) if is_container(source.data) else None


def classifies_texts(source: object) -> bool:
    """Whether it names an embedder that was fine-tuned."""
    name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
    if not name.lower().endswith(".kiln") or os.path.isdir(name) or not is_container((file := Source(name)).data):
        return False
    return {LABELS_KEY, metadata_key("embedder")} <= saved_metadata(file).keys()


def folder_kind(folder: Folder) -> Kind:
    config = folder.json(CONFIG)
    is_scoring = "ForSequenceClassification" in str(config.get("architectures"))
    if config.get("model_type") == "whisper":
        return "transcriber"
    if folder.has(MODULES):
        return "reranker" if folder.json(SETTINGS).get("model_type") == "CrossEncoder" else "embedder"
    return "reranker" if is_scoring else "embedder" if str(config.get("model_type")) in ENCODERS else "language_model"


def noun_of(kind: Kind) -> str:
    return _TASKS[kind].noun


def wrong_kind(name: str, found: Kind, wanted: Kind) -> UnsupportedError:
    advice = f"use `tensorkiln.load_{found}` or `tensorkiln {_TASKS[found].command}`"
    return UnsupportedError(f"{name} is {_TASKS[found].noun}, not {_TASKS[wanted].noun}: {advice}")


def is_gguf(source: Source) -> bool:
    return source.data[: len(GGUF_MAGIC)] == GGUF_MAGIC or source.name.endswith(".gguf")


def metadata_key(kind: Kind) -> str:
    return f"tensorkiln.{kind}"


def saved_metadata(source: Source) -> dict[str, str]:
    container = Container(source.data, source.name)
    with container.decoding():
        return dict(container.index["program"]["metadata"])


def saved_description(metadata: Mapping[str, str], name: str, kind: Kind) -> str:
    if (found := _saved_kind(metadata)) is None:
        raise ModelError(f"{name} holds no tokenizer: save it with `tensorkiln convert` from the model's folder")
    if found != kind:
        raise wrong_kind(name, found, kind)
    return metadata[metadata_key(kind)]


def _saved_kind(metadata: Mapping[str, str]) -> Kind | None:
    return next((kind for kind in _TASKS if metadata_key(kind) in metadata), None)


def require_task_packages(kind: Kind) -> None:
    """A task's other modules may be imported once this has found the packages that they need."""
    require_packages(_TASKS[kind].noun, "tensorkiln[llm]", "jinja2", "safetensors", "tokenizers")
    if not (version := importlib.import_module("tokenizers").__version__).startswith("0."):
        raise UnsupportedError(
            f"{_TASKS[kind].noun} needs tokenizers before 1.0, not {version}: pip install 'tokenizers<1'"
        )

"""Opens a language model's checkpoint, or its GGUF, ONNX or .kiln file."""

from __future__ import annotations

import hashlib
import os
import posixpath

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.source import Source
from tensorkiln.ir.program import Program
from tensorkiln.model.reading import read_program
from tensorkiln.model.stores import compiler_fingerprint
from tensorkiln.storage.cache import Cache
from tensorkiln.storage.container import is_container
from tensorkiln.tasks import opened
from tensorkiln.tasks.kinds import folder_kind, is_gguf, saved_metadata, wrong_kind
from tensorkiln.tasks.opened import Opened, keep_weights, weight_format
from tensorkiln.tasks.text.checkpoint import INDEX, WEIGHTS, Checkpoint, Safetensors, open_shards
from tensorkiln.tasks.text.description import Description, interpreting
from tensorkiln.tasks.text.families import FAMILIES, Family, read_family
from tensorkiln.tasks.text.folders import CONFIG, GENAI_CONFIG, Folder, folder_around, names_folder, open_folder
from tensorkiln.tasks.text.gguf.checkpoint import GgufCheckpoint
from tensorkiln.tasks.text.gguf.file import GgufFile
from tensorkiln.tasks.text.gguf.settings import read_config
from tensorkiln.tasks.text.gguf.tokenizer import read_description
from tensorkiln.tasks.text.text import Vocabulary

WEIGHT_FORMATS = opened.WEIGHT_FORMATS | {"int4": "kiln4"}
_SAMPLE_TOKENS = 512


def open_model(name: str, weights: str | None) -> Opened[Description]:
    format = weight_format(weights, WEIGHT_FORMATS)
    if not names_folder(name):
        if os.path.isdir(name):
            raise _no_model(name)
        return _open_file(name, None, weights)
    folder = open_folder(name)
    if folder.has(GENAI_CONFIG):
        with interpreting(folder.location(GENAI_CONFIG)):
            file = folder.location(folder.json(GENAI_CONFIG)["model"]["decoder"]["filename"])
        return _open_file(file, folder, weights)
    if not folder.has(CONFIG):
        raise _no_model(folder.name)
    if not folder.has(WEIGHTS) and not folder.has(INDEX) and folder.has("model.onnx"):
        return _open_file(folder.location("model.onnx"), folder, weights)
    return _open_checkpoint(folder, format)


def _no_model(name: str) -> ModelError:
    advice = f"A GGUF file is named in full, as in {posixpath.join(name, 'FILE.gguf')}"
    return ModelError(f"{name} is not a language model's folder: it has neither {CONFIG} nor {GENAI_CONFIG}. {advice}")


def _open_file(name: str, folder: Folder | None, weights: str | None) -> Opened[Description]:
    if name.endswith((".safetensors", ".json")):
        raise UnsupportedError(f"{name} is not a GGUF, .kiln or ONNX file: name a checkpoint by its folder")
    if is_gguf(source := Source(name)):
        return _open_gguf(GgufFile(source), weights)
    keep_weights(name, weights)
    if is_container(source.data):
        description = Description.from_metadata(saved_metadata(source), name)
    else:
        description = Description.from_folder(folder or folder_around(name))
    return Opened(description, lambda: read_program(source), [source])


def _open_gguf(file: GgufFile, weights: str | None) -> Opened[Description]:
    with interpreting(name := file.name):
        family, description = read_family(read_config(file)), _described(file)
    file.check_tensors()
    sources, tensors, format = file.sources, file.tensors, WEIGHT_FORMATS[weights or "f32"]
    if any(tensor.stored().format for tensor in tensors.values()):
        keep_weights(name, weights)
    sources[0].release_pages()

    def read() -> Program:
        return _build(name, family, description, GgufCheckpoint(sources, tensors, family.gguf_names), format)

    return Opened(description, read, sources, format)


def _open_checkpoint(folder: Folder, format: str | None) -> Opened[Description]:
    config, name = folder.json(CONFIG), folder.location(CONFIG)
    with interpreting(name):
        if config.get("model_type") not in FAMILIES and (kind := folder_kind(folder)) != "language_model":
            raise wrong_kind(folder.name, kind, "language_model")
        family = read_family(config)
    description, shards = Description.from_folder(folder), open_shards(folder)
    return Opened(
        description,
        lambda: _build(name, family, description, Safetensors(shards, family.prefix), format),
        shards,
        (config, format),
    )


def _build(name: str, family: Family, description: Description, checkpoint: Checkpoint, format: str | None) -> Program:
    from tensorkiln.tasks.text.cached_blocks import build_program  # imports the compiler
    from tensorkiln.tasks.text.calibration import sample_text

    text = sample_text() if format == WEIGHT_FORMATS["int4"] else ""
    sample = (
        Vocabulary(description, len(text)).encode(text)[: min(description.context or 0, _SAMPLE_TOKENS)] if text else []
    )
    with interpreting(name):
        return build_program(family, checkpoint, format, sample)


def _described(file: GgufFile) -> Description:
    """Writing a large vocabulary as a tokenizer takes a second or more, so the cache keeps it."""
    cache, source = Cache.from_environment(), file.sources[0]
    if not cache.limit:
        return read_description(file.metadata)
    key = hashlib.sha256(f"{source.digest(None, cache)} {compiler_fingerprint()}".encode()).hexdigest()
    if not (description := cache.read(key, 0, lambda entry: Description.from_metadata(entry.index, file.name))):
        metadata = (description := read_description(file.metadata)).to_metadata()
        cache.write(key, 0, len(description.tokenizer), lambda writer: writer.index.update(metadata))
    return description

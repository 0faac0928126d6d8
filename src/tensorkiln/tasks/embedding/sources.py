"""Opens an embedder's or a reranker's checkpoint, ONNX export or .kiln file."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats import hub
from tensorkiln.formats.source import Source
from tensorkiln.ir.program import Program
from tensorkiln.model.reading import read_program
from tensorkiln.storage.container import is_container
from tensorkiln.system.documents import typed
from tensorkiln.tasks.embedding.description import Description, Kind
from tensorkiln.tasks.embedding.families import FAMILIES, Encoder, read_encoder
from tensorkiln.tasks.embedding.pipeline import Dense, LayerNorm, Modules, Normalize, Pooling, read_modules
from tensorkiln.tasks.embedding.tokenizers import cuts_start, has_types, read_tokenizing
from tensorkiln.tasks.kinds import folder_kind, saved_metadata, wrong_kind
from tensorkiln.tasks.opened import Opened, keep_weights, weight_format
from tensorkiln.tasks.text.checkpoint import INDEX, WEIGHTS, Safetensors, open_shards
from tensorkiln.tasks.text.description import interpreting
from tensorkiln.tasks.text.families import FAMILIES as DECODERS
from tensorkiln.tasks.text.families import refuse_unless
from tensorkiln.tasks.text.folders import (
    CONFIG,
    MODULES,
    SETTINGS,
    TOKENIZER_CONFIG,
    Folder,
    folder_around,
    names_folder,
    open_folder,
)


def open_model(kind: Kind, name: str, weights: str | None, pooling: str | None) -> Opened[Description]:
    format, export = weight_format(weights), None
    if names_folder(name) or os.path.isdir(name):
        root = open_folder(name)
    elif name.endswith((".safetensors", ".json", ".gguf")):
        raise UnsupportedError(f"{name} is not a .kiln or ONNX file: name a checkpoint by its folder")
    elif is_container((file := Source(name)).data):
        keep_weights(name, weights)
        refuse_unless(not pooling, "another pooling for a saved model")
        return Opened(Description.from_metadata(saved_metadata(file), name, kind), lambda: read_program(file), [file])
    else:
        root, export = folder_around(name), file
    if (above := _checkpoint_above(root)) is not None:
        root, export = above, export or Source(root.location("model.onnx"))
    if kind == "embedder" and not pooling and not root.has(MODULES):
        root = open_folder(root.name, waits=True)  # another program may have cached only the files that it needs
    _check_kind(root, kind)
    modules = read_modules(root, kind, pooling)
    folder, pipeline, config = modules.folder, modules.pipeline, modules.folder.json(CONFIG)
    if (
        pipeline.task == "sequence-classification"
        and (labels := len(config.get("id2label") or range(config.get("num_labels", 2)))) != 1
    ):
        raise UnsupportedError(f"{root.name} is a classifier of {labels} labels: a reranker gives one score")
    export = export or _choose_export(folder)
    paths = [step.path for step in pipeline.steps if isinstance(step, Dense | LayerNorm)]
    later = [shard for path in paths for shard in open_shards(root.inner(path))]
    if export:
        keep_weights(export.name, weights)

        def extend() -> Program:
            from tensorkiln.tasks.embedding.programs import extend_export  # imports the compiler

            return extend_export(read_program(export), pipeline, Safetensors(later, "", paths), config.get("head_dim"))

        with interpreting(folder.location(CONFIG)):
            limit = known.limit if (known := _known_family(folder)) else config.get("max_position_embeddings")
        return Opened(_describe(root, kind, modules, limit), extend, [export, *later], (config, pipeline))
    with interpreting(folder.location(CONFIG)):
        family = read_encoder(config)
    description, shards = _describe(root, kind, modules, family.limit), open_shards(folder) + later

    def build() -> Program:
        from tensorkiln.tasks.embedding.programs import build_checkpoint  # imports the compiler

        with interpreting(folder.location(CONFIG)):
            return build_checkpoint(family, pipeline, Safetensors(shards, family.prefix, paths), format)

    return Opened(description, build, shards, (config, pipeline, format))


def _checkpoint_above(folder: Folder) -> Folder | None:
    """A checkpoint's onnx folder may have copies of its tokenizer and config.json, which do not tell the pooling."""
    parent, own = os.path.split(
        folder.name.rstrip("/") if folder.name.startswith(hub.SCHEME) else os.path.abspath(folder.name)
    )
    if own == "onnx" and not folder.has(MODULES) and (above := open_folder(parent)).has(MODULES):
        return above
    return None


def _check_kind(root: Folder, kind: Kind) -> None:
    """Only its training tells Qwen3 as a language model from Qwen3 for these tasks."""
    if not root.has(CONFIG) and not root.has(MODULES):
        raise ModelError(f"{root.name} is not a checkpoint's folder: it has neither {CONFIG} nor {MODULES}")
    found, model_type = folder_kind(root), str(root.json(CONFIG).get("model_type"))
    if found != kind and (found != "language_model" or model_type in DECODERS.keys() - FAMILIES.keys()):
        raise wrong_kind(root.name, found, kind)


def _known_family(folder: Folder) -> Encoder | None:
    with interpreting(folder.location(CONFIG)), suppress(UnsupportedError):
        return read_encoder(folder.json(CONFIG))
    return None


def _choose_export(folder: Folder) -> Source | None:
    """Only where there is no checkpoint that would do."""
    if _known_family(folder) and (folder.has(INDEX) or folder.offers(WEIGHTS)):
        return None
    return Source(file) if (file := folder.export()) else None


def _describe(root: Folder, kind: Kind, modules: Modules, limit: int | None) -> Description:
    folder, transformer, steps = modules.folder, modules.transformer, modules.pipeline.steps
    tokenizing = read_tokenizing(folder, lowercases=transformer.do_lower_case)
    settings, own = root.json(SETTINGS), folder.json(TOKENIZER_CONFIG)
    if "message" not in transformer.modality_config:
        tokenizing = replace(tokenizing, chat_template=None)
    elif not tokenizing.chat_template:
        raise ModelError(f"{folder.name} lacks the chat template that its texts are to go through")
    with interpreting(f"the configuration in {root.name}"):
        lengths = [int(length) for length in (own.get("model_max_length"), limit) if length and 0 < length < 2**31]
        if not (longest := transformer.max_seq_length or min(lengths, default=0)):
            raise ValueError("it does not say how long a text may be")
        prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
        return Description(
            **vars(tokenizing),
            kind=kind,
            longest=min(longest, limit or longest),
            limit=limit or longest,
            cuts_start=cuts_start(folder, tokenizing),
            has_types=has_types(folder),
            template_variables={"add_generation_prompt": False}
            | transformer.processing_kwargs.get("chat_template", {}),
            prompts=typed(prompts, dict[str, str]),
            default_prompt=prompts[name] if (name := settings.get("default_prompt_name")) else "",
            pools_prompt=all(step.include_prompt for step in steps if isinstance(step, Pooling)),
            is_normalized=bool(steps) and isinstance(steps[-1], Normalize),
        )

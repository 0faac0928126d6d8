"""Opens a Whisper checkpoint, or a .kiln file that was saved from one."""

from __future__ import annotations

import json
import os
from typing import Literal

from msgspec import Struct

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.source import Source
from tensorkiln.ir.program import Program
from tensorkiln.model.reading import read_program
from tensorkiln.storage.container import is_container
from tensorkiln.system.documents import typed
from tensorkiln.tasks.kinds import folder_kind, saved_metadata, wrong_kind
from tensorkiln.tasks.opened import Opened, keep_weights, weight_format
from tensorkiln.tasks.speech import ports
from tensorkiln.tasks.speech.description import Description
from tensorkiln.tasks.text.checkpoint import Safetensors, open_shards
from tensorkiln.tasks.text.description import Tokenizing, interpreting
from tensorkiln.tasks.text.families import FAMILIES, Depth, Size, read_fields, refuse_quantized, refuse_unless
from tensorkiln.tasks.text.folders import CONFIG, TOKENIZER, Folder, names_folder, open_folder

_PIECES, _MERGES, _ADDED = "vocab.json", "merges.txt", "added_tokens.json"
_FEATURES, _PROCESSOR, _GENERATION = "preprocessor_config.json", "processor_config.json", "generation_config.json"
_MULTILINGUAL_TOKENS = 51_865


class Whisper(Struct, kw_only=True):
    vocab_size: Size = _MULTILINGUAL_TOKENS
    num_mel_bins: Size = 80
    d_model: Size = 384
    encoder_layers: Depth = 4
    encoder_attention_heads: Size = 6
    encoder_ffn_dim: Size = 1536
    decoder_layers: Depth = 4
    decoder_attention_heads: Size = 6
    decoder_ffn_dim: Size = 1536
    max_source_positions: Size = 1500
    max_target_positions: Size = 448
    activation_function: str = "gelu"
    tie_word_embeddings: bool = True
    scale_embedding: Literal[False] = False

    def __post_init__(self) -> None:
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError(f"the heads cannot share a width of {self.d_model}")


def open_model(name: str, weights: str | None) -> Opened[Description]:
    format = weight_format(weights)
    if not names_folder(name) and not os.path.isdir(name):
        if not is_container((file := Source(name)).data):
            raise UnsupportedError(f"{name} is not a .kiln file: name a Whisper checkpoint by its folder")
        keep_weights(name, weights)
        return Opened(Description.from_metadata(saved_metadata(file), name), lambda: read_program(file), [file])
    _check_kind(folder := open_folder(name))
    with interpreting(folder.location(CONFIG)):
        refuse_quantized(config := folder.json(CONFIG))
        whisper = read_fields(config, Whisper)
    _check_features(folder, whisper)
    description, shards = _describe(folder, whisper), open_shards(folder)

    def build() -> Program:
        from tensorkiln.tasks.speech.whisper import build_program  # imports the compiler

        with interpreting(folder.location(CONFIG)):
            return build_program(whisper, Safetensors(shards, "model."), format)

    return Opened(description, build, shards, (config, format))


def _check_kind(folder: Folder) -> None:
    kind, model_type = folder_kind(folder), folder.json(CONFIG).get("model_type")
    if kind in ("embedder", "reranker") or str(model_type) in FAMILIES:
        raise wrong_kind(folder.name, kind, "transcriber")
    if not folder.has(CONFIG):
        raise ModelError(f"{folder.name} is not a checkpoint's folder: it has no {CONFIG}")
    if kind != "transcriber":
        found = f"its model_type is {model_type!r}" if model_type else "it has no model_type, as after a conversion"
        raise UnsupportedError(f"{folder.name} is not a Whisper checkpoint of transformers: {found}")


def _check_features(folder: Folder, whisper: Whisper) -> None:
    usual = {
        "sampling_rate": ports.RATE,
        "n_fft": ports.FRAME,
        "hop_length": ports.HOP,
        "dither": 0,
        "padding_value": 0,
    }
    usual |= {"feature_size": whisper.num_mel_bins, "n_samples": whisper.max_source_positions * ports.TICK}
    with interpreting(folder.location(_PROCESSOR)):
        settings = folder.json(_FEATURES) | folder.json(_PROCESSOR).get("feature_extractor", {})
    for name, value in settings.items():
        refuse_unless(value == usual.get(name, value), f"the feature extractor's {name} {value} in {folder.name}")


def _from_merges(folder: Folder) -> str | None:
    """Most fine-tuned models were saved without tokenizer.json."""
    if folder.has(TOKENIZER) or not (folder.offers(_PIECES) and folder.offers(_MERGES)):
        return None
    pieces, added = folder.json(_PIECES), folder.json(_ADDED) if folder.offers(_ADDED) else {}
    merges = [line.split(" ") for line in (folder.text(_MERGES) or "").splitlines() if not line.startswith("#version")]
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": pieces | added, "merges": merges}
    return json.dumps({"model": model, "pre_tokenizer": bytewise, "decoder": bytewise})


def _describe(folder: Folder, whisper: Whisper) -> Description:
    """The tokens that config.json forces are those of English in models of every language, and do not count."""
    tokenizing, generation = Tokenizing.read(folder, _from_merges(folder)), folder.json(_GENERATION)
    with interpreting(folder.location(_GENERATION)):
        settings, forced = generation or folder.json(CONFIG), dict(generation.get("forced_decoder_ids") or ())
        is_multilingual = generation.get("is_multilingual", whisper.vocab_size >= _MULTILINGUAL_TOKENS)
        fields = {
            "context": whisper.max_target_positions,
            "is_multilingual": is_multilingual,
            "suppressed": settings.get("suppress_tokens") or [],
            "suppressed_first": settings.get("begin_suppress_tokens") or [],
            "latest_start": generation.get("max_initial_timestamp_index"),
            "language": (generation.get("language") or forced.get(1)) if is_multilingual else None,
            "task": (generation.get("task") or forced.get(2)) if is_multilingual else None,
        }
        return typed(vars(tokenizing) | fields, Description)

"""The steps from a transformer's states to the result, as the files of sentence-transformers list them.

Every setting that changes its answer is honoured or refused.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, get_args

from msgspec import Meta, Struct, structs

from tensorkiln.errors import UnsupportedError
from tensorkiln.system.documents import typed, without_nulls
from tensorkiln.tasks.embedding.description import Kind
from tensorkiln.tasks.text.description import interpreting
from tensorkiln.tasks.text.families import Kind as Fields
from tensorkiln.tasks.text.families import Size, refuse_unless
from tensorkiln.tasks.text.folders import CONFIG, MODULES, SETTINGS, TOKENIZER_CONFIG, Folder

Mode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Task: TypeAlias = Literal["feature-extraction", "sequence-classification", "text-generation"]
_Token = Annotated[int, Meta(ge=0, lt=2**31)]
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
"""Older files have one for each mode."""
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu", "Sigmoid": "sigmoid"}
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
]
_UNSET: tuple[object, ...] = (None, {}, {"trust_remote_code": True})  # sentence-transformers ignores the last too
_CUTTING = ("max_length", "padding", "truncation", "restore_suffix")
"""Among a chat template's variables, these are options of the tokenizer."""
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits", "text-generation": "logits"}


class Pooling(Struct, frozen=True):
    pooling_mode: Annotated[tuple[Mode, ...], Meta(min_length=1)]
    include_prompt: bool = True


class Dense(Struct, frozen=True):
    path: str
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] = "sentence_embedding"


class LayerNorm(Struct, frozen=True):
    path: str
    dimension: Size


class Normalize(Struct, frozen=True):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


class LogitScore(Struct, frozen=True):
    true_token_id: _Token
    false_token_id: _Token | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


class Transformer(Struct, frozen=True):
    transformer_task: Task = "feature-extraction"
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}


Step: TypeAlias = Pooling | Dense | LayerNorm | Normalize | LogitScore


@dataclass(frozen=True)
class Pipeline:
    """All that the program depends on, beside the transformer's own configuration and the weights."""

    task: Task
    steps: tuple[Step, ...]
    activation: str | None = None
    dimensions: int | None = None
    """The result is cut to so many, after any normalisation."""


@dataclass(frozen=True)
class Modules:
    folder: Folder
    """The transformer's."""
    transformer: Transformer
    pipeline: Pipeline


def activation_named(name: str) -> str | None:
    """By PyTorch's class."""
    refuse_unless(name.startswith("torch.") and name.rpartition(".")[2] in _ACTIVATIONS, f"the activation {name}")
    return _ACTIVATIONS[name.rpartition(".")[2]]


def read_modules(root: Folder, kind: Kind, pooling: str | None) -> Modules:
    if pooling not in (None, *get_args(Mode)):
        raise UnsupportedError(f"pooling={pooling!r}: it must be one of {', '.join(map(repr, get_args(Mode)))}")
    settings = root.json(SETTINGS)
    model_type = settings.get("model_type", "SentenceTransformer")
    refuse_unless(model_type in ("SentenceTransformer", "CrossEncoder"), f"a model of the type {model_type}")
    with interpreting(root.location(MODULES)):
        folder, transformer, steps = _listed(root) if root.has(MODULES) else _implied(root, kind, pooling)
        if pooling:
            steps = [
                structs.replace(each, pooling_mode=(pooling,)) if isinstance(each, Pooling) else each for each in steps
            ]
        _check_order(transformer.transformer_task, steps, kind)
    with interpreting(root.location(SETTINGS)):
        if kind == "embedder":
            dimensions = typed(settings.get("truncate_dim") or 0, int)
            return Modules(folder, transformer, Pipeline(transformer.transformer_task, tuple(steps), None, dimensions))
        config = folder.json(CONFIG)
        named = settings.get("activation_fn") or (config.get("sentence_transformers") or {}).get("activation_fn")
        activation = activation_named(named or config.get("sbert_ce_default_activation_function") or "torch.nn.Sigmoid")
        return Modules(folder, transformer, Pipeline(transformer.transformer_task, tuple(steps), activation))


def _implied(folder: Folder, kind: Kind, pooling: str | None) -> tuple[Folder, Transformer, list[Step]]:
    """As sentence-transformers takes a checkpoint that it did not write."""
    config, modalities = folder.json(CONFIG), {"message": dict[str, Any]()}
    if kind == "reranker" and "ForCausalLM" in str(config.get("architectures")):
        return folder, Transformer("text-generation", modality_config=modalities), [_yes_or_no(folder)]
    if not folder.has("chat_template.jinja") and not folder.json(TOKENIZER_CONFIG).get("chat_template"):
        modalities.clear()
    if kind == "reranker":
        return folder, Transformer("sequence-classification", modality_config=modalities), []
    if not pooling:
        problem = f"{folder.name} has no {MODULES} to tell how its tokens are pooled"
        if config.get("model_type") == "qwen3":
            raise UnsupportedError(f"{problem}. If it was trained to embed, give pooling='lasttoken'")
        warnings.warn(f"{problem}: a vector is their mean, and is not normalised. `pooling` chooses", stacklevel=1)
    return folder, Transformer(modality_config=modalities), [Pooling(("mean",))]


def _yes_or_no(folder: Folder) -> LogitScore:
    vocabulary = folder.json("tokenizer.json").get("model", {}).get("vocab", {})
    refuse_unless("yes" in vocabulary and "no" in vocabulary, "a reranker without the tokens 'yes' and 'no'")
    return LogitScore(vocabulary["yes"], vocabulary["no"])


def _listed(root: Folder) -> tuple[Folder, Transformer, list[Step]]:
    modules = [(str(item["type"]), str(item["path"])) for item in json.loads(root.text(MODULES) or "")]
    for name, _ in modules:
        refuse_unless(name.startswith("sentence_transformers."), f"the module {name}, which is the model's own code,")
    (first, path), *others = [(name.rpartition(".")[2], path) for name, path in modules]
    refuse_unless(first == "Transformer", f"a model that begins with the module {first}")
    steps = [_read_step(root.inner(path), name, path) for name, path in others if name != "Dropout"]
    return root.inner(path), _read_transformer(root.inner(path)), steps


def _read_transformer(folder: Folder) -> Transformer:
    file = next(filter(folder.has, _TRANSFORMER_FILES), _TRANSFORMER_FILES[0])
    given = {name: value for name, value in folder.json(file).items() if value not in _UNSET}
    transformer = _fields(given, Transformer, folder.location(file), "module_output_name", "unpad_inputs")
    for modality, use in transformer.modality_config.items():
        output = _OUTPUTS[transformer.transformer_task]
        is_plain = use.get("method") == "forward" and use.get("method_output_name") == output
        refuse_unless(is_plain and modality in ("text", "message"), f"the modality {modality} with {use}")
    for part, options in transformer.processing_kwargs.items():
        refuse_unless(part == "chat_template" or not options, f"processing_kwargs for {part}")
        for name in _CUTTING:
            refuse_unless(name not in options, f"{name} in processing_kwargs")
    return transformer


def _read_step(folder: Folder, name: str, path: str) -> Step:
    given, file = without_nulls(folder.json(CONFIG)), folder.location(CONFIG)
    match name:
        case "Pooling" if not given:
            raise ValueError(f"{file} is missing")
        case "Pooling":
            flags = [given.pop(f"pooling_mode_{flag}", False) for flag in _FLAGS]
            modes = given.get("pooling_mode") or [mode for mode, on in zip(get_args(Mode), flags, strict=True) if on]
            given["pooling_mode"] = [modes] if isinstance(modes, str) else modes or ["mean"]
            return _fields(given, Pooling, file, "word_embedding_dimension", "embedding_dimension")
        case "Dense":
            activation_named((dense := _fields(given | {"path": path}, Dense, file)).activation_function)
            return dense
        case "LayerNorm":
            return _fields(given | {"path": path}, LayerNorm, file)
        case "Normalize":
            return _fields(given, Normalize, file)
        case "LogitScore":
            return _fields(given, LogitScore, file)
    raise UnsupportedError(f"the module {name} is not supported")


def _fields(given: dict[str, Any], kind: type[Fields], file: str, *idle: str) -> Fields:
    if unknown := sorted(given.keys() - {*kind.__struct_fields__, *idle}):
        raise UnsupportedError(f"the setting {unknown[0]} in {file} is not supported")
    with interpreting(file):
        return typed(given, kind)


def _check_order(task: Task, steps: Sequence[Step], kind: Kind) -> None:
    kinds = [type(step) for step in steps]
    scoring = [step for step in steps if isinstance(step, Dense) and step.module_output_name == "scores"]
    if task == "feature-extraction":
        is_sound = kinds[:1] == [Pooling] and {Dense, LayerNorm, Normalize}.issuperset(kinds[1:])
        is_sound &= scoring == (list(steps[-1:]) if kind == "reranker" else [])
    else:
        is_sound = kind == "reranker" and kinds == ([LogitScore] if task == "text-generation" else [])
    listed = ", ".join(each.__name__ for each in kinds) or "nothing"
    refuse_unless(is_sound, f"as {kind}, a transformer for {task} followed by {listed}")

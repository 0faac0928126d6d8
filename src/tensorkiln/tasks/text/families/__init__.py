"""One class for each family of decoders: the fields of its config.json, and its network over the shared blocks.

Every field that changes transformers' answer is honoured or refused. These modules do not import the compiler.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, Struct

from tensorkiln.errors import UnsupportedError
from tensorkiln.system.documents import typed

if TYPE_CHECKING:
    from tensorkiln.ir.graph import Value
    from tensorkiln.tasks.text.blocks import Blocks
    from tensorkiln.tasks.text.gguf.settings import Settings

Size = Annotated[int, Meta(ge=1, lt=2**31)]
Depth = Annotated[int, Meta(ge=1, le=4096)]
Kind = TypeVar("Kind", bound=Struct)
FAMILIES = {
    "llama": "llama:Llama",
    "mistral": "mistral:Mistral",
    "qwen2": "qwen2:Qwen2",
    "qwen3": "qwen3:Qwen3",
    "qwen3_moe": "qwen3_moe:Qwen3Moe",
    "smollm3": "smollm3:SmolLm3",
    "gemma3_text": "gemma3:Gemma3",
    "phi3": "phi3:Phi3",
    "granite": "granite:Granite",
    "granitemoehybrid": "granite:DenseGranite4",
    "lfm2": "lfm2:Lfm2",
    "gpt2": "gpt2:Gpt2",
}
"""By `model_type`."""
GGUF_FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "smollm3", "phi3", "granite", "lfm2", "gpt2")}
GGUF_FAMILIES |= {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
"""The `model_type` of each `general.architecture`."""
_NULLABLE = {"sliding_window", "num_key_value_heads", "block_ffn_dim_multiplier"}
"""Elsewhere null means the default."""


class Family(Struct, kw_only=True):
    prefix: ClassVar[str] = "model."
    """Of its tensors' names, but for the head's."""
    gguf_names: ClassVar[Mapping[str, str]] = {}
    """Where a GGUF file does not name a module as it does in Llama."""

    @classmethod
    def from_gguf(cls, settings: Settings) -> dict[str, Any]:
        """The config.json that says the same. What it does not take of the settings is refused."""
        raise NotImplementedError

    def logits(self, net: Blocks) -> Value:
        raise NotImplementedError


def family_named(model_type: str) -> type[Family]:
    family: type[Family] = pkgutil.resolve_name(f"{__name__}.{FAMILIES[model_type]}")
    return family


def read_family(config: Mapping[str, Any]) -> Family:
    if (model_type := config.get("model_type")) not in FAMILIES:
        name = " ".join([*(config.get("architectures") or ()), f"(model_type {model_type!r})"])
        raise UnsupportedError(f"the architecture {name} is not supported; these are: {', '.join(FAMILIES)}")
    refuse_quantized(config)
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise UnsupportedError("the model attends in both directions (is_causal is false), so it cannot generate text")
    return read_fields(config, family_named(model_type))


def refuse_quantized(config: Mapping[str, Any]) -> None:
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "an unnamed method")
        raise UnsupportedError(f"the checkpoint is quantised by {method}: use the float one, and choose `weights`")


def read_fields(config: Mapping[str, Any], kind: type[Kind]) -> Kind:
    if config.get("per_layer_config"):
        raise UnsupportedError("settings for single layers (per_layer_config) are not supported")
    return typed({name: value for name, value in config.items() if value is not None or name in _NULLABLE}, kind)


def refuse_unless(is_supported: object, setting: str) -> None:
    if not is_supported:
        raise UnsupportedError(f"{setting} is not supported")

"""What a GGUF file says of its network, as the config.json that says the same."""

from __future__ import annotations

import re
from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.tasks.text.families import GGUF_FAMILIES, family_named
from tensorkiln.tasks.text.gguf.file import GgufFile

_REQUIRED: Any = object()
_NEUTRAL = {
    **dict.fromkeys(("expert_count", "expert_used_count", "attention.sliding_window"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attn_logit_softcapping"), 0),
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "expert_gating_func": 1,  # softmax
}
"""The values at which the keys that no family takes change nothing."""
_IDLE = r"vocab_size|pooling_type|tensor_data_layout|use_parallel_residual|attention\.layer_norm_epsilon"
"""Converters have written these for families that have no use for them."""
_MOST_FREQUENCIES = 2048
_ROPE_KEYS = {
    "factor": "factor",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
ROPE_TENSORS = {"divisors": "rope_freqs", "long_factor": "rope_factors_long", "short_factor": "rope_factors_short"}


def read_config(file: GgufFile) -> dict[str, Any]:
    if (architecture := file.metadata["general.architecture"]) not in GGUF_FAMILIES:
        raise UnsupportedError(
            f"the architecture {architecture!r} is not supported; these are: {', '.join(GGUF_FAMILIES)}"
        )
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise UnsupportedError(f"{file.name} is no model, but of the type {kind!r}")
    settings, model_type = Settings(file, architecture), GGUF_FAMILIES[architecture]
    config = family_named(model_type).from_gguf(settings)
    settings.ignore(_IDLE)
    for key in sorted(settings.untaken):
        settings.expect(key, _NEUTRAL.get(key))
    vocabulary = {"vocab_size": file.tensors["token_embd.weight"].shape[0], "tie_word_embeddings": True}
    return config | vocabulary | {"model_type": model_type}


class Settings:
    """The keys that begin with the architecture's name, without it."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self._prefix = file, f"{architecture}."
        self.untaken = {key.removeprefix(self._prefix) for key in file.metadata if key.startswith(self._prefix)}

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        self.untaken.discard(key)
        metadata = self.file.metadata
        return metadata[self._prefix + key] if default is _REQUIRED else metadata.get(self._prefix + key, default)

    def expect(self, key: str, value: Any) -> None:
        if (found := self.take(key, value)) != value:
            raise UnsupportedError(f"the setting {self._prefix}{key} = {found!r:.80} is not supported")

    def ignore(self, pattern: str) -> None:
        self.untaken -= {key for key in self.untaken if re.fullmatch(pattern, key)}

    def _uniform(self, key: str, default: Any = _REQUIRED) -> Any:
        """A file may list it for each layer."""
        if isinstance(value := self.take(key, default), list) and len(set(value)) != 1:
            raise UnsupportedError(f"the setting {self._prefix}{key} differs between layers, which is not supported")
        return value[0] if isinstance(value, list) else value

    def llama_config(self, key_heads: int | None = None) -> dict[str, Any]:
        width, heads = self.take("embedding_length"), self._uniform("attention.head_count")
        self.expect("attention.value_length", size := self.take("attention.key_length", width // heads))
        return {
            "hidden_size": width,
            "intermediate_size": self._uniform("feed_forward_length"),
            "num_hidden_layers": self.take("block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads or self._uniform("attention.head_count_kv", heads),
            "head_dim": size,
            "max_position_embeddings": self.take("context_length"),
            "original_max_position_embeddings": self.take("rope.scaling.original_context_length", None),
            "rms_norm_eps": self.take("attention.layer_norm_rms_epsilon"),
            "attention_bias": "blk.0.attn_output.bias" in self.file.tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in self.file.tensors,
            "rope_theta": self.take("rope.freq_base", 1e4),
            "partial_rotary_factor": self.take("rope.dimension_count", size) / size,
            "rope_scaling": self._rope_scaling(),
        }

    def _rope_scaling(self) -> dict[str, Any]:
        scaling = {name: self.take(f"rope.scaling.{key}", None) for name, key in _ROPE_KEYS.items()}
        scaling["factor"] = self.take("rope.scale_linear", scaling["factor"]) or None
        for name, tensor in ROPE_TENSORS.items():
            if found := self.file.tensors.get(f"{tensor}.weight"):
                if found.shape > (_MOST_FREQUENCIES,) or found.shape[1:]:
                    raise ValueError(f"{found.name} has the shape {found.shape}")
                scaling[name] = found.stored().floats().tolist()
        self.ignore(r"rope\.scaling\.finetuned")
        kind = self.take("rope.scaling.type", "linear")
        if "long_factor" in scaling:
            return scaling | {"rope_type": "longrope", "attention_factor": self.take("rope.scaling.attn_factor", 1.0)}
        is_plain = kind == "none" or (kind == "linear" and not scaling["factor"])
        return scaling | {"rope_type": "default" if is_plain else kind}

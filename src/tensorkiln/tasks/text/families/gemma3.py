"""Gemma 3: norms on both sides of each block, and five layers with a window to each without."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.text.families import Size, refuse_unless
from tensorkiln.tasks.text.families.llama import FULL, SLIDING, Llama, slides
from tensorkiln.tasks.text.rope import Rope, read_rope

if TYPE_CHECKING:
    from tensorkiln.tasks.text.blocks import Blocks
    from tensorkiln.tasks.text.gguf.settings import Settings


_LAYERS_OF_27B = 62  # GGUF files leave out the scale of attention, which only this size sets apart


class Gemma3(Llama, kw_only=True):
    vocab_size: Size = 262_208
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: float = 256
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[str] | None = None
    final_logit_softcapping: float | None = None
    attn_logit_softcapping: float | None = None

    permutes_gguf: ClassVar[bool] = False
    head_norms: ClassVar[tuple[str, ...]] = ("q_norm", "k_norm")
    gguf_names: ClassVar[Mapping[str, str]] = {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def __post_init__(self) -> None:
        refuse_unless(self.attn_logit_softcapping is None, "attn_logit_softcapping")
        self.hidden_act = self.hidden_activation
        super().__post_init__()

    @classmethod
    def from_gguf(cls, settings: Settings) -> dict[str, Any]:
        config, window = settings.llama_config(), settings.take("attention.sliding_window", 0)
        pattern = settings.take("attention.sliding_window_pattern", 6) if window else 1
        is_27b = config["num_hidden_layers"] == _LAYERS_OF_27B
        return config | {
            "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
            if is_27b
            else config["head_dim"],
            "rope_local_base_freq": settings.take("rope.freq_base_swa", None),
            "sliding_window": window or None,
            "layer_types": [SLIDING if each else FULL for each in pattern] if isinstance(pattern, list) else None,
            "sliding_window_pattern": None if isinstance(pattern, list) else pattern,
            "final_logit_softcapping": settings.take("final_logit_softcapping", 0) or None,
        }

    @property
    def attention_scale(self) -> float:
        return 1 / math.sqrt(self.query_pre_attn_scalar)

    def _slides(self, layer: int) -> bool:
        return slides(self.layer_types, layer, (layer + 1) % self.sliding_window_pattern)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self._slides(layer) else None

    def rope(self, layer: int) -> Rope:
        by_kind = self.rope_parameters or {}
        refuse_unless(by_kind.keys() <= {FULL, SLIDING}, "rope_parameters that do not name a kind of layer")
        if self._slides(layer):
            own = {"rope_theta": self.rope_local_base_freq} | (by_kind.get(SLIDING) or {})
        else:
            own = {"rope_theta": self.rope_theta} | (by_kind.get(FULL) or {}) | (self.rope_scaling or {})
        return read_rope(own, self.heads[2], self.max_position_embeddings)

    def logits(self, net: Blocks) -> Value:
        logits, cap = super().logits(net), self.final_logit_softcapping
        return logits if cap is None else net.build("tanh", logits / cap) * cap

    def layers(self, net: Blocks, x: Value) -> Value:
        return super().layers(net, x * math.sqrt(self.hidden_size))

    def layer(self, net: Blocks, x: Value, layer: int, module: str) -> Value:
        mixed = self.attention(net, self.norm(net, x, f"{module}.input_layernorm"), layer, f"{module}.self_attn")
        x = net.mixed(x + self.norm(net, mixed, f"{module}.post_attention_layernorm"))
        fed = self.feed_forward(net, self.norm(net, x, f"{module}.pre_feedforward_layernorm"), layer, module)
        return x + self.norm(net, fed, f"{module}.post_feedforward_layernorm")

    def norm(self, net: Blocks, x: Value, module: str, width: int = 0) -> Value:
        """Its scales are stored less 1, but not in a GGUF file."""
        return net.rms_norm(x, module, width or self.hidden_size, self.rms_norm_eps, float(not net.checkpoint.is_gguf))

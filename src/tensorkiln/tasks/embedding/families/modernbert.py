"""ModernBERT: rotary positions, gated layers, and attention that is mostly local."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from msgspec import Struct

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.text.families import Depth, Size, refuse_unless
from tensorkiln.tasks.text.families.llama import FULL, SLIDING, slides
from tensorkiln.tasks.text.rope import Rope, read_rope

if TYPE_CHECKING:
    from tensorkiln.tasks.embedding.packed import Packed


class ModernBert(Struct, kw_only=True):
    vocab_size: Size = 50_368
    hidden_size: Size = 768
    intermediate_size: Size = 1152
    num_hidden_layers: Depth = 22
    num_attention_heads: Size = 12
    hidden_activation: str = "gelu"
    max_position_embeddings: Size = 8192
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128
    global_attn_every_n_layers: Size = 3
    layer_types: list[str] | None = None
    global_rope_theta: float = 160_000
    local_rope_theta: float = 10_000
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, dict[str, Any] | None] = {}
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: str = "gelu"
    is_causal: bool = False

    prefix: ClassVar[str] = "model."

    def __post_init__(self) -> None:
        refuse_unless(not self.is_causal, "is_causal")
        for layer in range(self.num_hidden_layers):
            refuse_unless(not self._rope(self._slides(layer)).long_after, "LongRoPE in an encoder")

    @property
    def limit(self) -> int:
        return self.max_position_embeddings

    def _slides(self, layer: int) -> bool:
        return slides(self.layer_types, layer, layer % self.global_attn_every_n_layers)

    def _rope(self, is_local: bool) -> Rope:
        theta, kind = (self.local_rope_theta, SLIDING) if is_local else (self.global_rope_theta, FULL)
        settings = {"rope_theta": theta} | (self.rope_parameters.get(kind) or {}) | self.rope_scaling
        return read_rope(settings, self.hidden_size // self.num_attention_heads, self.limit)

    def _norm(self, net: Packed, x: Value, module: str) -> Value:
        return net.layer_norm(x, module, self.hidden_size, self.norm_eps, bias=self.norm_bias)

    def states(self, net: Packed) -> Value:
        width = self.hidden_size
        x = net.embedded(net.tokens, net.table("model.embeddings.tok_embeddings", self.vocab_size, width), width)
        x = self._norm(net, x, "model.embeddings.norm")
        for layer in range(self.num_hidden_layers):
            module = f"model.layers.{layer}"
            y = self._norm(net, x, f"{module}.attn_norm") if layer else x
            x = net.mixed(x + self._attention(net, y, f"{module}.attn", self._slides(layer)))
            y, modules = self._norm(net, x, f"{module}.mlp_norm"), (f"{module}.mlp.Wi", f"{module}.mlp.Wo")
            x = x + net.gated(y, modules, width, self.intermediate_size, self.hidden_activation, bias=self.mlp_bias)
        return self._norm(net, x, "model.final_norm")

    def _attention(self, net: Packed, x: Value, module: str, is_local: bool) -> Value:
        width, heads = self.hidden_size, self.num_attention_heads
        parts = net.split(net.linear(x, f"{module}.Wqkv", width, 3 * width, bias=self.attention_bias), *[width] * 3)
        for place in range(2):
            rotated = net.rotated(net.reshaped(parts[place], 2, heads, width // heads), self._rope(is_local))
            parts[place] = net.reshaped(rotated, 2, width)
        mixed = net.attend_around(parts, heads, reach=self.local_attention // 2 if is_local else None)
        return net.linear(mixed, f"{module}.Wo", width, width, bias=self.attention_bias)

    def classified(self, net: Packed, states: Value) -> Value:
        width = self.hidden_size
        x = net.dense(
            net.pooled(states, (self.classifier_pooling,)), "head.dense", width, width, bias=self.classifier_bias
        )
        return net.dense(
            self._norm(net, net.activated(x, self.classifier_activation), "head.norm"), "classifier", width, 1
        )

"""Qwen3 with a mixture of experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.text.families import Depth, Size
from tensorkiln.tasks.text.families.qwen3 import Qwen3

if TYPE_CHECKING:
    from tensorkiln.tasks.text.blocks import Blocks
    from tensorkiln.tasks.text.gguf.settings import Settings


class Qwen3Moe(Qwen3, kw_only=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = 4
    num_experts: int = 128
    num_local_experts: int | None = None
    num_experts_per_tok: Depth = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    @classmethod
    def from_gguf(cls, settings: Settings) -> dict[str, Any]:
        config, chosen = settings.llama_config(), settings.take("expert_used_count")
        settings.expect("expert_shared_feed_forward_length", 0)
        inner = settings.take("expert_feed_forward_length", config["intermediate_size"] // chosen)
        experts = {"num_experts": settings.take("expert_count"), "num_experts_per_tok": chosen}
        return config | experts | {"moe_intermediate_size": inner, "norm_topk_prob": True}

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def feed_forward(self, net: Blocks, x: Value, layer: int, module: str) -> Value:
        count = self.num_experts if self.num_local_experts is None else self.num_local_experts
        if layer in self.mlp_only_layers or count < 1 or (layer + 1) % self.decoder_sparse_step:
            return super().feed_forward(net, x, layer, module)
        build, chosen = net.build, self.num_experts_per_tok
        build.origin = f"{module}.mlp.gate"
        scores = net.product(x, net.checkpoint.take(f"{module}.mlp.gate.weight", count, self.hidden_size))
        shares, choices = build.add("top_k", build("softmax", scores, axis=-1), count=2, k=chosen)
        if self.norm_topk_prob:
            shares = shares / build("reduce", shares, combiner="add", axes=(-1,))
        sizes = (count, chosen, self.hidden_size, self.moe_intermediate_size)
        return net.experts(x, shares, choices, f"{module}.mlp.experts", sizes, self.hidden_act)

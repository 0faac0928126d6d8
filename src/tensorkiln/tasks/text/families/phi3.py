"""Phi-3, Phi-3.5 and Phi-4: projections that are stored as one, and LongRoPE on a part of each head."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.text.families import Size
from tensorkiln.tasks.text.families.llama import Llama
from tensorkiln.tasks.text.rope import Rope, read_rope

if TYPE_CHECKING:
    from tensorkiln.tasks.text.blocks import Blocks
    from tensorkiln.tasks.text.gguf.settings import Settings


class Phi3(Llama, kw_only=True):
    rms_norm_eps: float = 1e-5
    original_max_position_embeddings: int | None = 4096
    sliding_window: Size | None = None

    gguf_names: ClassVar[Mapping[str, str]] = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}

    @classmethod
    def from_gguf(cls, settings: Settings) -> dict[str, Any]:
        return settings.llama_config() | {"sliding_window": settings.take("attention.sliding_window", 0) or None}

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def rope(self, layer: int) -> Rope:
        settings = self.rope_settings()
        if settings.get("rope_type", settings.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names here
            settings["rope_type"] = "longrope"
        return read_rope(settings, self.heads[2], self.max_position_embeddings, may_be_partial=True)

    def project(self, net: Blocks, x: Value, module: str, *, bias: bool) -> list[Value]:
        heads, key_heads, size = self.heads
        widths = (heads * size, key_heads * size, key_heads * size)
        return net.split(net.linear(x, f"{module}.qkv_proj", self.hidden_size, sum(widths), bias=bias), *widths)

    def feed_forward(self, net: Blocks, x: Value, layer: int, module: str) -> Value:
        modules = [f"{module}.mlp.gate_up_proj", f"{module}.mlp.down_proj"]
        return net.gated(x, modules, self.hidden_size, self.intermediate_size, self.hidden_act)

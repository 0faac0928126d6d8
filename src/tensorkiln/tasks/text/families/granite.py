"""Granite: Llama with a factor on the embedding, on attention, on each block and on the logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.text.families import Size, refuse_unless
from tensorkiln.tasks.text.families.llama import FULL, Llama
from tensorkiln.tasks.text.rope import Rope

if TYPE_CHECKING:
    from tensorkiln.tasks.text.blocks import Blocks
    from tensorkiln.tasks.text.gguf.settings import Settings


class Granite(Llama, kw_only=True):
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @classmethod
    def from_gguf(cls, settings: Settings) -> dict[str, Any]:
        settings.expect("rope.scaling.finetuned", True)
        settings.ignore(r"expert_shared_feed_forward_length|ssm\..*")  # of layers that the file would have tensors for
        config = settings.llama_config()
        return config | {
            "embedding_multiplier": settings.take("embedding_scale", None),
            "attention_multiplier": settings.take("attention.scale", 0) or config["head_dim"] ** -0.5,
            "residual_multiplier": settings.take("residual_scale", None),
            "logits_scaling": settings.take("logit_scale"),
        }

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier

    def logits(self, net: Blocks) -> Value:
        return super().logits(net) / self.logits_scaling

    def layers(self, net: Blocks, x: Value) -> Value:
        return super().layers(net, x * self.embedding_multiplier)

    def attention(self, net: Blocks, x: Value, layer: int, module: str) -> Value:
        return super().attention(net, x, layer, module) * self.residual_multiplier

    def feed_forward(self, net: Blocks, x: Value, layer: int, module: str) -> Value:
        return super().feed_forward(net, x, layer, module) * self.residual_multiplier


class DenseGranite4(Granite, kw_only=True):
    """Those of Granite 4 that have neither experts nor Mamba layers."""

    shared_intermediate_size: Size = 1024
    num_local_experts: int = 8
    layer_types: tuple[str, ...] = ("mamba",)
    position_embedding_type: str | None = None

    def __post_init__(self) -> None:
        refuse_unless({"attention", FULL}.issuperset(self.layer_types), "a Granite with Mamba layers")
        refuse_unless(not self.num_local_experts, "a Granite with experts")
        super().__post_init__()

    def rope(self, layer: int) -> Rope | None:
        return super().rope(layer) if self.position_embedding_type == "rope" else None

    def feed_forward(self, net: Blocks, x: Value, layer: int, module: str) -> Value:
        modules = [f"{module}.shared_mlp.input_linear", f"{module}.shared_mlp.output_linear"]
        fed = net.gated(x, modules, self.hidden_size, self.shared_intermediate_size, self.hidden_act)
        return fed * self.residual_multiplier

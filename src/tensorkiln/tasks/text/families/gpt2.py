"""GPT-2: learned positions, layer norms and biases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.text.checkpoint import Stored
from tensorkiln.tasks.text.families import Depth, Family, Size, refuse_unless

if TYPE_CHECKING:
    from tensorkiln.tasks.text.blocks import Blocks
    from tensorkiln.tasks.text.gguf.settings import Settings


class Gpt2(Family, kw_only=True):
    vocab_size: Size = 50_257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Depth = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    tie_word_embeddings: bool = True

    prefix: ClassVar[str] = "transformer."
    gguf_names: ClassVar[Mapping[str, str]] = {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
        "ln_1": "attn_norm",
        "ln_2": "ffn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }

    def __post_init__(self) -> None:
        refuse_unless(not self.add_cross_attention, "add_cross_attention")
        if self.n_embd % self.n_head:
            raise ValueError(f"{self.n_head} heads cannot share a width of {self.n_embd}")

    @classmethod
    def from_gguf(cls, settings: Settings) -> dict[str, Any]:
        settings.expect("attention.head_count_kv", heads := settings.take("attention.head_count"))
        keys = {"n_positions": "context_length", "n_embd": "embedding_length", "n_layer": "block_count"}
        keys |= {"n_inner": "feed_forward_length", "layer_norm_epsilon": "attention.layer_norm_epsilon"}
        return {name: settings.take(key) for name, key in keys.items()} | {"n_head": heads}

    def logits(self, net: Blocks) -> Value:
        width, inner, heads, epsilon = (
            self.n_embd,
            self.n_inner or 4 * self.n_embd,
            self.n_head,
            self.layer_norm_epsilon,
        )
        net.checkpoint.skip(r".*\.attn\.(masked_)?bias")  # the causal mask
        x, head = net.vocabulary("transformer.wte", self.vocab_size, width, is_tied=self.tie_word_embeddings)
        x = x + net.looked_up(net.positions, "transformer.wpe", self.n_positions, width)
        for layer in range(self.n_layer):
            module, scale = f"transformer.h.{layer}", (heads / width) ** 0.5 if self.scale_attn_weights else 1.0
            scale /= layer + 1 if self.scale_attn_by_inverse_layer_idx else 1
            y = _linear(
                net, net.layer_norm(x, f"{module}.ln_1", width, epsilon), f"{module}.attn.c_attn", width, 3 * width
            )
            y = net.attend(net.split(y, *[width] * 3), layer, (heads, heads, width // heads), scale=scale)
            x = net.mixed(x + _linear(net, y, f"{module}.attn.c_proj", width, width))
            y = _linear(net, net.layer_norm(x, f"{module}.ln_2", width, epsilon), f"{module}.mlp.c_fc", width, inner)
            x = x + _linear(net, net.activated(y, self.activation_function), f"{module}.mlp.c_proj", inner, width)
        return net.head(net.layer_norm(x, "transformer.ln_f", width, epsilon), head)


def _linear(net: Blocks, x: Value, module: str, depth: int, width: int) -> Value:
    """transformers stores these transposed."""
    if net.checkpoint.is_gguf:
        return net.linear(x, module, depth, width, bias=True)
    matrix = Stored(net.checkpoint.take(f"{module}.weight", depth, width).array.T)
    return net.projections(x, {module: matrix}, [net.floats(f"{module}.bias", width)])[0]

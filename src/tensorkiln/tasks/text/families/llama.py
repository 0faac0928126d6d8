"""Llama, whose steps most other families change in a place or two."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.text.checkpoint import Stored
from tensorkiln.tasks.text.families import Depth, Family, Size, refuse_unless
from tensorkiln.tasks.text.rope import Rope, read_rope

if TYPE_CHECKING:
    from tensorkiln.tasks.text.blocks import Blocks
    from tensorkiln.tasks.text.gguf.settings import Settings


FULL, SLIDING = "full_attention", "sliding_attention"


class Llama(Family, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 1e4
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None

    permutes_gguf: ClassVar[bool] = True
    """Whether GGUF files reorder the queries' and keys' rows, so as to turn neighbours."""
    head_norms: ClassVar[tuple[str, ...]] = ()
    """The modules that normalise each head of the queries and of the keys."""
    output_projection: ClassVar[str] = "o_proj"

    def __post_init__(self) -> None:
        heads, key_heads, size = self.heads
        if heads % key_heads or not 0 < size <= 4096:
            raise ValueError(f"{heads} heads of size {size} cannot share {key_heads} key heads")
        for layer in range(self.num_hidden_layers):  # so that they are refused before the weights are downloaded
            self.window(layer)
            self.rope(layer)

    @classmethod
    def from_gguf(cls, settings: Settings) -> dict[str, Any]:
        return settings.llama_config()

    @property
    def heads(self) -> tuple[int, int, int]:
        count = self.num_attention_heads
        return count, self.num_key_value_heads or count, self.head_dim or self.hidden_size // count

    @property
    def attention_scale(self) -> float | None:
        return None

    def window(self, layer: int) -> int | None:
        """How many tokens each one attends to, itself included."""
        return None

    def rope_settings(self) -> dict[str, Any]:
        beside = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor}
        first = self.original_max_position_embeddings
        overriding = {"original_max_position_embeddings": first} if first else {}
        return beside | (self.rope_scaling or self.rope_parameters or {}) | overriding

    def rope(self, layer: int) -> Rope | None:
        return read_rope(self.rope_settings(), self.heads[2], self.max_position_embeddings)

    def logits(self, net: Blocks) -> Value:
        x, head = net.vocabulary(
            "model.embed_tokens", self.vocab_size, self.hidden_size, is_tied=self.tie_word_embeddings
        )
        return net.head(self.layers(net, x), head)

    def layers(self, net: Blocks, x: Value) -> Value:
        for layer in range(self.num_hidden_layers):
            x = self.layer(net, x, layer, f"model.layers.{layer}")
        return self.norm(net, x, "model.norm")

    def layer(self, net: Blocks, x: Value, layer: int, module: str) -> Value:
        x = net.mixed(
            x + self.attention(net, self.norm(net, x, f"{module}.input_layernorm"), layer, f"{module}.self_attn")
        )
        return x + self.feed_forward(net, self.norm(net, x, f"{module}.post_attention_layernorm"), layer, module)

    def norm(self, net: Blocks, x: Value, module: str, width: int = 0) -> Value:
        return net.rms_norm(x, module, width or self.hidden_size, self.rms_norm_eps)

    def project(self, net: Blocks, x: Value, module: str, *, bias: bool) -> list[Value]:
        """To the queries, keys and values."""
        heads, key_heads, size = self.heads
        widths = {
            f"{module}.{part}_proj": count * size
            for part, count in zip("qkv", (heads, key_heads, key_heads), strict=True)
        }
        matrices = {
            name: net.checkpoint.take(f"{name}.weight", width, self.hidden_size) for name, width in widths.items()
        }
        biases = [net.floats(f"{name}.bias", width) for name, width in widths.items() if bias]
        if net.checkpoint.is_gguf and self.permutes_gguf:
            for name in list(matrices)[:2]:
                rows = matrices[name].array.reshape(widths[name] // size, size // 2, 2, -1)
                matrices[name] = Stored(rows.swapaxes(1, 2), matrices[name].format)
            biases[:2] = [each.reshape(-1, size // 2, 2).swapaxes(1, 2).ravel() for each in biases[:2]]
        return net.projections(x, matrices, biases)

    def attention(self, net: Blocks, x: Value, layer: int, module: str) -> Value:
        projections, (heads, _, size) = self.project(net, x, module, bias=self.attention_bias), self.heads
        for place, count in enumerate(self.heads[:2]):
            each = net.reshaped(projections[place], 2, count, size)
            each = self.norm(net, each, f"{module}.{self.head_norms[place]}", size) if self.head_norms else each
            net.build.origin = module
            projections[place] = net.reshaped(
                net.rotated(each, rope) if (rope := self.rope(layer)) else each, 2, count * size
            )
        mixed = net.attend(projections, layer, self.heads, self.window(layer), self.attention_scale)
        return net.linear(
            mixed, f"{module}.{self.output_projection}", heads * size, self.hidden_size, bias=self.attention_bias
        )

    def feed_forward(self, net: Blocks, x: Value, layer: int, module: str) -> Value:
        modules = [f"{module}.mlp.{name}_proj" for name in ("gate", "up", "down")]
        return net.gated(x, modules, self.hidden_size, self.intermediate_size, self.hidden_act, bias=self.mlp_bias)


def slides(layer_types: list[str] | None, layer: int, otherwise: object) -> bool:
    if layer_types:
        refuse_unless(layer_types[layer] in (FULL, SLIDING), f"the layer type {layer_types[layer]!r}")
    return layer_types[layer] == SLIDING if layer_types else bool(otherwise)

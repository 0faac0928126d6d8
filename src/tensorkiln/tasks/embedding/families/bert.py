"""BERT, whose layers normalise after each sum."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.text.families import Depth, Size, refuse_unless

if TYPE_CHECKING:
    from tensorkiln.tasks.embedding.packed import Packed


class Bert(Struct, kw_only=True):
    vocab_size: Size = 30_522
    hidden_size: Size = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: float = 1e-12
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    add_cross_attention: bool = False

    prefix: ClassVar[str] = "bert."
    has_types: ClassVar[bool] = True
    layer_name: ClassVar[str] = "encoder.layer"
    attention_names: ClassVar[tuple[str, ...]] = (
        *(f"attention.self.{name}" for name in ("query", "key", "value")),
        "attention.output.dense",
        "attention.output.LayerNorm",
    )
    feed_forward_names: ClassVar[tuple[str, ...]] = ("intermediate.dense", "output.dense", "output.LayerNorm")
    head: ClassVar[tuple[str, str, str]] = ("bert.pooler.dense", "tanh", "classifier")
    """On the first token: a layer, its activation, and the layer that scores."""

    def __post_init__(self) -> None:
        refuse_unless(
            self.position_embedding_type == "absolute", f"position_embedding_type {self.position_embedding_type}"
        )
        refuse_unless(not self.is_decoder and not self.add_cross_attention, "an encoder that is set to decode")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"{self.num_attention_heads} heads cannot share a width of {self.hidden_size}")

    @property
    def limit(self) -> int:
        return self.max_position_embeddings

    def positions(self, net: Packed) -> Value:
        return net.positions

    def attention_bias(self, net: Packed) -> Value | None:
        return None

    def states(self, net: Packed) -> Value:
        width, module = self.hidden_size, f"{self.prefix}embeddings"
        net.checkpoint.skip(r"(.*\.)?(pooler\..*|embeddings\.(position|token_type)_ids)")
        x = net.embedded(net.tokens, net.table(f"{module}.word_embeddings", self.vocab_size, width), width)
        if self.has_types:
            x = x + net.looked_up(net.types, f"{module}.token_type_embeddings", self.type_vocab_size, width)
        x = x + net.looked_up(self.positions(net), f"{module}.position_embeddings", self.max_position_embeddings, width)
        x, bias = net.layer_norm(x, f"{module}.LayerNorm", width, self.layer_norm_eps), self.attention_bias(net)
        for layer in range(self.num_hidden_layers):
            x = self._layer(net, x, f"{self.prefix}{self.layer_name}.{layer}", bias)
        return x

    def _layer(self, net: Packed, x: Value, module: str, bias: Value | None) -> Value:
        width, inner, heads = self.hidden_size, self.intermediate_size, self.num_attention_heads
        *projections, out, norm = (f"{module}.{name}" for name in self.attention_names)
        y = net.attend_around(net.linears(x, width, dict.fromkeys(projections, width), bias=True), heads, bias=bias)
        x = net.layer_norm(net.mixed(x + net.linear(y, out, width, width, bias=True)), norm, width, self.layer_norm_eps)
        up, down, norm = (f"{module}.{name}" for name in self.feed_forward_names)
        y = net.activated(net.linear(x, up, width, inner, bias=True), self.hidden_act)
        return net.layer_norm(x + net.linear(y, down, inner, width, bias=True), norm, width, self.layer_norm_eps)

    def classified(self, net: Packed, states: Value) -> Value:
        (dense, activation, scoring), width = self.head, self.hidden_size
        x = net.activated(net.dense(net.pooled(states, ("cls",)), dense, width, width), activation)
        return net.dense(x, scoring, width, 1)

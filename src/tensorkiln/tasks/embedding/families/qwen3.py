"""Qwen3: the language model's layers, which see no later token."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import Array
from tensorkiln.tasks.text.checkpoint import Stored
from tensorkiln.tasks.text.families import refuse_unless
from tensorkiln.tasks.text.families.qwen3 import Qwen3

if TYPE_CHECKING:
    from tensorkiln.tasks.embedding.packed import Packed


class Qwen3Encoder(Qwen3, kw_only=True):
    pad_token_id: int | None = None
    is_causal: bool = True
    use_bidirectional_attention: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_unless(self.is_causal and not self.use_bidirectional_attention, "Qwen3 that attends in both directions")
        refuse_unless(not (rope := self.rope(0)) or not rope.long_after, "LongRoPE in an encoder")

    @property
    def limit(self) -> int:
        return self.max_position_embeddings

    def states(self, net: Packed) -> Value:
        table = net.table("model.embed_tokens", self.vocab_size, self.hidden_size)
        return self.layers(net, net.embedded(net.tokens, table, self.hidden_size))

    def classified(self, net: Packed, states: Value) -> Value:
        return net.dense(net.only(states, net.last_before(self.pad_token_id)), "score", self.hidden_size, 1, bias=False)

    def head_row(self, net: Packed, token: int) -> Array:
        """The weights of a token's logit."""
        is_tied = self.tie_word_embeddings and "lm_head.weight" not in net.checkpoint
        name = "model.embed_tokens.weight" if is_tied else "lm_head.weight"
        return Stored(net.checkpoint.take(name, self.vocab_size, self.hidden_size).array[token]).floats()

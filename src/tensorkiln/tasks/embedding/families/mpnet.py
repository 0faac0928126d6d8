"""MPNet: RoBERTa's positions, and in every layer one bias by the distance between two tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.embedding.families.roberta import Roberta
from tensorkiln.tasks.text.families import Size

if TYPE_CHECKING:
    from tensorkiln.tasks.embedding.packed import Packed

_BUCKETS, _EXACT = 32, 8  # transformers uses so many, whatever the table holds


class MpNet(Roberta, kw_only=True):
    vocab_size: Size = 30_527
    relative_attention_num_buckets: Size = _BUCKETS

    prefix: ClassVar[str] = "mpnet."
    has_types: ClassVar[bool] = False
    attention_names: ClassVar[tuple[str, ...]] = (*(f"attention.attn.{name}" for name in "qkvo"), "attention.LayerNorm")

    def __post_init__(self) -> None:
        self.pad_token_id = 1  # whatever the file says
        super().__post_init__()

    def attention_bias(self, net: Packed) -> Value:
        shape = self.relative_attention_num_buckets, self.num_attention_heads
        distances = np.arange(1 - self.limit, self.limit)
        far = _EXACT + np.floor(2 * np.log2(np.maximum(abs(distances), _EXACT) / _EXACT)).astype(int)
        buckets = np.where(abs(distances) < _EXACT, abs(distances), np.minimum(far, _BUCKETS // 2 - 1))
        table = net.floats("mpnet.encoder.relative_attention_bias.weight", *shape)
        return Value.of(table[buckets + (distances < 0) * (_BUCKETS // 2)].T.copy())

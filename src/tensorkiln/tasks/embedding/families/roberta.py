"""RoBERTa and XLM-RoBERTa: positions count from past the padding token's number, and leave that token out."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.embedding.families.bert import Bert

if TYPE_CHECKING:
    from tensorkiln.tasks.embedding.packed import Packed


class Roberta(Bert, kw_only=True):
    pad_token_id: int = 1

    prefix: ClassVar[str] = "roberta."
    head: ClassVar[tuple[str, str, str]] = ("classifier.dense", "tanh", "classifier.out_proj")

    @property
    def limit(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def positions(self, net: Packed) -> Value:
        build = net.build
        counts = build("cast", build("not", build("equal", net.tokens, self.pad_token_id)), dtype="int64")
        totals = build("cumulative", counts, combiner="add", axis=1)
        return (totals - build("gather", totals - counts, net.starts, axis=1)) * counts + self.pad_token_id

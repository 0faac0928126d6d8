"""DistilBERT: BERT under other names, without token types."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from msgspec import field

from tensorkiln.tasks.embedding.families.bert import Bert
from tensorkiln.tasks.text.families import Depth, Size

if TYPE_CHECKING:
    pass


class DistilBert(Bert, kw_only=True):
    hidden_size: Size = field(default=768, name="dim")
    num_hidden_layers: Depth = field(default=6, name="n_layers")
    num_attention_heads: Size = field(default=12, name="n_heads")
    intermediate_size: Size = field(default=3072, name="hidden_dim")
    hidden_act: str = field(default="gelu", name="activation")

    prefix: ClassVar[str] = "distilbert."
    has_types: ClassVar[bool] = False
    layer_name: ClassVar[str] = "transformer.layer"
    attention_names: ClassVar[tuple[str, ...]] = (
        *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
        "sa_layer_norm",
    )
    feed_forward_names: ClassVar[tuple[str, ...]] = ("ffn.lin1", "ffn.lin2", "output_layer_norm")
    head: ClassVar[tuple[str, str, str]] = ("pre_classifier", "relu", "classifier")

    def __post_init__(self) -> None:
        self.layer_norm_eps = 1e-12  # whatever the file says
        super().__post_init__()

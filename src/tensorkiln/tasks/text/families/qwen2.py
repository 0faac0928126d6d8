"""Qwen2 and Qwen2.5: the queries, keys and values have biases."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.text.families import Size
from tensorkiln.tasks.text.families.llama import Llama, slides

if TYPE_CHECKING:
    from tensorkiln.tasks.text.blocks import Blocks


class Qwen(Llama, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    permutes_gguf: ClassVar[bool] = False

    def window(self, layer: int) -> int | None:
        is_chosen = slides(self.layer_types, layer, layer >= self.max_window_layers)
        return self.sliding_window if self.use_sliding_window and is_chosen else None


class Qwen2(Qwen):
    def __post_init__(self) -> None:
        self.attention_bias = False  # some files say so of the first three projections, which always have one
        super().__post_init__()

    def project(self, net: Blocks, x: Value, module: str, *, bias: bool) -> list[Value]:
        return super().project(net, x, module, bias=True)

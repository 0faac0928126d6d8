"""Mistral: Llama with a sliding window."""

from __future__ import annotations

from tensorkiln.tasks.text.families import Size
from tensorkiln.tasks.text.families.llama import Llama, slides


class Mistral(Llama, kw_only=True):
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if slides(self.layer_types, layer, True) else None

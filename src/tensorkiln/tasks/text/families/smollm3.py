"""SmolLM3: some layers have no rotation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkiln.tasks.text.families import Size
from tensorkiln.tasks.text.families.llama import Llama, slides
from tensorkiln.tasks.text.rope import Rope

if TYPE_CHECKING:
    from tensorkiln.tasks.text.gguf.settings import Settings


class SmolLm3(Llama, kw_only=True):
    num_key_value_heads: Size | None = 4
    tie_word_embeddings: bool = True
    rope_theta: float = 2e6
    no_rope_layers: list[int] | None = None
    """Despite its name, it marks the layers that do rotate."""
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    layer_types: list[str] | None = None

    @classmethod
    def from_gguf(cls, settings: Settings) -> dict[str, Any]:
        rotating = settings.take("attention.rope_pattern", None)
        return settings.llama_config() | {"no_rope_layers": rotating and list(map(int, rotating))}

    def _rotates(self, layer: int) -> bool:
        return bool(self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval)

    def rope(self, layer: int) -> Rope | None:
        return super().rope(layer) if self._rotates(layer) else None

    def window(self, layer: int) -> int | None:
        is_chosen = self.use_sliding_window and not self._rotates(layer)
        return self.sliding_window if slides(self.layer_types, layer, is_chosen) else None

"""The tensors of a GGUF file, by the names that transformers gives them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tensorkiln.formats.source import Source
from tensorkiln.tasks.text.checkpoint import Checkpoint, Stored
from tensorkiln.tasks.text.gguf.file import Tensor
from tensorkiln.tasks.text.gguf.settings import ROPE_TENSORS

_NAME = re.compile(r"(?:\w+\.\w+\.(\d+)\.)?(.+?)(\.weight|\.bias|)")
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    **{f"mlp.experts.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down", "gate_up")},
}


class GgufCheckpoint(Checkpoint):
    is_gguf = True

    def __init__(self, shards: Sequence[Source], tensors: Mapping[str, Tensor], modules: Mapping[str, str]) -> None:
        """`modules` are the family's own names."""
        super().__init__(shards, tensors)
        self._tensors, self._modules = tensors, {**_MODULES, **modules}
        self.skip(rf"({'|'.join(ROPE_TENSORS.values())})\.weight")

    def _own_name(self, name: str) -> str:
        match = _NAME.fullmatch(name)
        assert match
        layer, module, suffix = match.groups()
        return (f"blk.{layer}." if layer else "") + self._modules.get(module, module) + (suffix or ".weight")

    def _read(self, name: str) -> tuple[Stored, tuple[int, ...]]:
        return self._tensors[name].stored(), self._tensors[name].shape

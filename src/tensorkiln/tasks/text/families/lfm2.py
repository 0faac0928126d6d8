"""LFM2: most layers have a short gated convolution in place of attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from tensorkiln.ir.graph import Value
from tensorkiln.tasks.text.families import Depth, Size, refuse_unless
from tensorkiln.tasks.text.families.llama import FULL, Llama

if TYPE_CHECKING:
    from tensorkiln.tasks.text.blocks import Blocks
    from tensorkiln.tasks.text.gguf.settings import Settings


_CONVOLUTION = "conv"


class Lfm2(Llama, kw_only=True):
    intermediate_size: Size = 12_288
    num_key_value_heads: Size | None = 8
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None
    norm_eps: float = 1e-5
    rope_theta: float = 1e6
    conv_bias: bool = False
    conv_L_cache: Depth = 3
    block_ff_dim: Size | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Size = 256
    full_attn_idxs: list[int] | None = None
    layer_types: list[str] | None = None

    permutes_gguf: ClassVar[bool] = False
    head_norms: ClassVar[tuple[str, ...]] = ("q_layernorm", "k_layernorm")
    output_projection: ClassVar[str] = "out_proj"
    gguf_names: ClassVar[Mapping[str, str]] = {
        "model.embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        **{f"conv.{name}": f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")},
        **{f"feed_forward.w{number}": f"ffn_{name}" for number, name in enumerate(("gate", "down", "up"), 1)},
    }

    def __post_init__(self) -> None:
        refuse_unless({FULL, _CONVOLUTION}.issuperset(self.layer_types or ()), f"layer_types {self.layer_types}")
        self.rms_norm_eps, inner = self.norm_eps, self.block_ff_dim or self.intermediate_size
        self.tie_word_embeddings = self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding
        if self.block_auto_adjust_ff_dim:
            inner = 2 * inner // 3
            if self.block_ffn_dim_multiplier is not None:
                inner = int(self.block_ffn_dim_multiplier * inner)
                inner += -inner % self.block_multiple_of
        self.intermediate_size = inner
        super().__post_init__()

    @classmethod
    def from_gguf(cls, settings: Settings) -> dict[str, Any]:
        key_heads = settings.take("attention.head_count_kv")
        config = settings.llama_config(key_heads=max(key_heads))
        return config | {
            "layer_types": [FULL if count else _CONVOLUTION for count in key_heads],
            "norm_eps": config["rms_norm_eps"],
            "conv_L_cache": settings.take("shortconv.l_cache"),
            "conv_bias": any(name.endswith("shortconv.conv.bias") for name in settings.file.tensors),
            "block_auto_adjust_ff_dim": False,
        }

    def layers(self, net: Blocks, x: Value) -> Value:
        for layer in range(self.num_hidden_layers):
            module, listed = f"model.layers.{layer}", self.full_attn_idxs
            attends = self.layer_types[layer] == FULL if self.layer_types else listed is None or layer in listed
            mix, name = (self.attention, "self_attn") if attends else (self._convolution, "conv")
            x = net.mixed(x + mix(net, self.norm(net, x, f"{module}.operator_norm"), layer, f"{module}.{name}"))
            modules = [f"{module}.feed_forward.w{number}" for number in (1, 3, 2)]
            x = x + net.gated(
                self.norm(net, x, f"{module}.ffn_norm"), modules, self.hidden_size, self.intermediate_size, "silu"
            )
        return self.norm(net, x, "model.embedding_norm")

    def _convolution(self, net: Blocks, x: Value, layer: int, module: str) -> Value:
        width, taps, bias = self.hidden_size, self.conv_L_cache, self.conv_bias
        before, after, x = net.split(net.linear(x, f"{module}.in_proj", width, 3 * width, bias=bias), *[width] * 3)
        shape = (width, taps) if net.checkpoint.is_gguf else (width, 1, taps)
        weights, x = net.floats(f"{module}.conv.weight", *shape).reshape(width, taps).T[::-1].copy(), before * x
        terms = [each * tap for each, tap in zip([x, *net.recall(x, layer, width, taps - 1)], weights, strict=True)]
        mixed = sum(terms[1:], terms[0] + net.floats(f"{module}.conv.bias", width) if bias else terms[0])
        return net.linear(after * mixed, f"{module}.out_proj", width, width, bias=bias)

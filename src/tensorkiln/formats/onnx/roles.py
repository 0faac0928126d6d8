"""The roles of ONNX's operators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkiln.formats.onnx.table import MICROSOFT
from tensorkiln.ops.roles import Role, Weighted

_QUANTIZED_WORDS = (
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantize"),
    *("QLinear", "Integer", "NBits", "Bnb4", "QGemm", "QMoE"),
)
_SELECTING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "MaxPool", "GlobalMaxPool")
_ROLES: dict[tuple[str, str], Role] = {
    ("", "Conv"): Weighted("convolution", 0, 1, data_axis=1, takes_bias=True),
    ("", "ConvTranspose"): Weighted("stored", 1, 0),
    ("", "Gather"): Weighted("stored", 0, -1, weights_at=0),
    ("", "MatMul"): Weighted("product", -1, -2),
    ("", "Pad"): "pads",
    (MICROSOFT, "GroupQueryAttention"): "extends cache",
    **{("", name): "selects" for name in _SELECTING},
}


def role_of(domain: str, name: str, attributes: Mapping[str, Any]) -> Role | None:
    if (domain, name) == ("", "Gemm"):
        is_plain = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1 and not attributes.get("transA")
        axes = (-2, -1) if attributes.get("transB") else (-1, -2)
        return Weighted("product" if is_plain else "stored", *axes, takes_bias=True)
    return "quantized" if any(word in name for word in _QUANTIZED_WORDS) else _ROLES.get((domain, name))

"""The roles of TFLite's operators."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tensorkiln.formats.tflite.ggml import GGML_TYPES
from tensorkiln.formats.tflite.tensors import MICROSCALED_TYPES, Tensor
from tensorkiln.ops.roles import UNCLAMPED, Role, Weighted

_BLOCK_TYPES = (*GGML_TYPES, *MICROSCALED_TYPES)
_CLAMPS = {"NONE": UNCLAMPED, "RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_ROLES: dict[str, Role] = {
    "CONV_2D": Weighted("convolution", 0, -1, takes_bias=True),
    "DEPTHWISE_CONV_2D": Weighted("convolution", -1, 0, takes_bias=True),
    "TRANSPOSE_CONV": Weighted("stored", 0, -1),
    "Convolution2DTransposeBias": Weighted("stored", 0, -1),
    "GATHER": Weighted("stored", 0, -1, weights_at=0),
    "EMBEDDING_LOOKUP": Weighted("stored", 0, -1),
    "PADV2": "pads",
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "MAX_POOL_2D", "PAD"), "selects"),
}


def role_of(name: str, options: Mapping[str, Any], tensors: Iterable[Tensor | None]) -> Role | None:
    if any(tensor and (tensor.is_quantized or tensor.blocks or tensor.type_name in _BLOCK_TYPES) for tensor in tensors):
        return "quantized"
    role, clamp = _ROLES.get(name), _CLAMPS.get(options.get("fused_activation_function", "NONE"))
    if name == "FULLY_CONNECTED":
        role = Weighted("product", 0, 1, takes_bias=True, flattens=not options.get("keep_num_dims"))
    elif name == "BATCH_MATMUL":
        axes = (-2, -1) if options.get("adjoint_rhs") else (-1, -2)
        role = Weighted("stored" if options.get("adjoint_lhs") else "product", *axes)
    return replace(role, clamp=clamp) if isinstance(role, Weighted) else role if clamp == UNCLAMPED else None

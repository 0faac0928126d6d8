"""In a newer int8 file, operators are on floats, and tensors say to which codes they may be rounded.

MNN rounds only around the operators that it runs in integers, and its quantiser's scales for other tensors can be
far off.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.mnn.flatbuffer import Table
from tensorkiln.formats.mnn.scope import Scope, Tensor
from tensorkiln.formats.mnn.table import importers

_CONVOLUTIONS = ("Convolution", "ConvolutionDepthwise")
_ON_CODES = ("BinaryOp", "Softmax")
_WITHIN_THE_RANGE = ("ReLU", "ReLU6", "Pooling", "Interp", "Identity")


def only_moves(node: Table) -> bool:
    return getattr(importers().get(node["type"]), "role", None) == "selects"


def described_tensors(graph: Table) -> dict[int, Table]:
    """A scale of 0 means that MNN's quantiser has met only zeros."""
    pairs = ((each["index"], each["quantization"]) for each in graph["descriptions"])
    return {index: codes for index, codes in pairs if codes and codes["scale"] != 0}


def rounded_tensors(graph: Table) -> dict[int, Table]:
    """With their descriptions. A tensor that has none takes that of the tensor within whose range it stays."""
    described, wanted = described_tensors(graph), set[int]()
    for node in graph["nodes"]:
        inputs, outputs, table = node["inputs"].tolist(), node["outputs"].tolist(), node["parameters"] or {}
        if inputs and inputs[0] in described and (only_moves(node) or node["type"] in _WITHIN_THE_RANGE):
            described |= {index: described[inputs[0]] for index in outputs if index not in described}
        has_codes = node["type"] in _CONVOLUTIONS and table.get("compressed")
        needed = inputs if has_codes else inputs + outputs
        if (has_codes or node["type"] in _ON_CODES) and described.keys() >= set(needed):
            wanted.update(inputs, outputs)
        elif node["type"] == "Input" and table.get("dtype") == "INT8":
            wanted.update(outputs)
    return {index: described[index] for index in wanted & described.keys()}


def rounded(scope: Scope, x: Tensor, described: Table) -> Tensor:
    scale, *codes = (described[key] for key in ("scale", "zero", "min", "max"))
    if not 0 < scale < math.inf or not all(-128 <= code <= 127 for code in codes):
        raise UnsupportedError(f"a tensor with the scale {scale}, and the zero point and range {codes}")
    if described["type"] not in ("INT8", "INVALID"):
        raise UnsupportedError(f"a tensor that is quantised to {described['type']}")
    zero, lowest, highest = map(round, codes)
    rounding = scale, zero, lowest, highest
    if x.rounding == rounding:
        return x
    value = scope("round", x.value, scale=scale, zero_point=zero, lowest=lowest, highest=highest)
    return replace(x, value=value, rounding=rounding)

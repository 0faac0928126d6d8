"""One class for each family of encoders: the fields of its config.json, and its network over the shared blocks.

Every field that changes transformers' answer is honoured or refused. These modules do not import the compiler.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from tensorkiln.errors import UnsupportedError
from tensorkiln.tasks.kinds import ENCODERS
from tensorkiln.tasks.text.families import read_fields, refuse_quantized, refuse_unless

if TYPE_CHECKING:
    from tensorkiln.ir.graph import Value
    from tensorkiln.tasks.embedding.packed import Packed

FAMILIES = ENCODERS | {"qwen3": "qwen3:Qwen3Encoder"}


class Encoder(Protocol):
    @property
    def prefix(self) -> str:
        """Of its tensors' names, but for a head's."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def limit(self) -> int:
        """The most tokens of a text."""

    def states(self, net: Packed) -> Value:
        """[1, tokens, width]."""

    def classified(self, net: Packed, states: Value) -> Value:
        """[texts, 1]: the logit of transformers' head for sequence classification."""


def read_encoder(config: Mapping[str, Any]) -> Encoder:
    if (model_type := config.get("model_type")) not in FAMILIES:
        name = " ".join([*(config.get("architectures") or ()), f"(model_type {model_type!r})"])
        advice = f"these are: {', '.join(FAMILIES)}. An ONNX export of any other is taken too"
        raise UnsupportedError(f"the architecture {name} is not supported; {advice}")
    refuse_quantized(config)
    refuse_unless(not config.get("auto_map"), "a model that comes with its own code (auto_map)")
    encoder: Encoder = read_fields(config, pkgutil.resolve_name(f"{__name__}.{FAMILIES[model_type]}"))
    return encoder

"""All that embedding and reranking need beside the network. A .kiln file keeps it in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeAlias

from tensorkiln.system.documents import typed
from tensorkiln.tasks.kinds import metadata_key, saved_description
from tensorkiln.tasks.text.description import Tokenizing, interpreting

Kind: TypeAlias = Literal["embedder", "reranker"]


@dataclass(frozen=True, kw_only=True)
class Description(Tokenizing):
    """A text goes through the chat template, if there is one."""

    kind: Kind
    longest: int
    """The tokens at which a text is cut by default."""
    limit: int
    """The most that the network has positions for."""
    cuts_start: bool
    has_types: bool
    """Whether the network is told which text of a pair a token is of."""
    template_variables: dict[str, Any]
    prompts: dict[str, str]
    default_prompt: str
    pools_prompt: bool
    is_normalized: bool

    def to_metadata(self) -> dict[str, str]:
        return {metadata_key(self.kind): json.dumps(asdict(self), ensure_ascii=False)}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str], name: str, kind: Kind) -> Description:
        with interpreting(name):
            return replace(typed(json.loads(saved_description(metadata, name, kind)), Description), kind=kind)

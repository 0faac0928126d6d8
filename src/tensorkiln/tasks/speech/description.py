"""All that transcribing needs beside the network. A .kiln file keeps it in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from tensorkiln.system.documents import typed
from tensorkiln.tasks.kinds import metadata_key, saved_description
from tensorkiln.tasks.text.description import Tokenizing, interpreting


@dataclass(frozen=True, kw_only=True)
class Description(Tokenizing):
    context: int
    """The most tokens of a window, with its prompt."""
    is_multilingual: bool
    suppressed: list[int]
    suppressed_first: list[int]
    latest_start: int | None
    """The latest timestamp that a window's text may begin with."""
    language: str | int | None
    task: str | int | None
    """What a fine-tuned model is set to, by name or by token."""

    def to_metadata(self) -> dict[str, str]:
        return {metadata_key("transcriber"): json.dumps(asdict(self), ensure_ascii=False)}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str], name: str) -> Description:
        with interpreting(name):
            return typed(json.loads(saved_description(metadata, name, "transcriber")), Description)

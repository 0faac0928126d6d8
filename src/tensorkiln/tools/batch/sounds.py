"""The work of a transcriber: a sound file in, and what is said in it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from tensorkiln.system.deadlines import Deadline
from tensorkiln.tasks.speech.model import Transcriber
from tensorkiln.tools.batch.columns import Columns
from tensorkiln.tools.batch.items import Item
from tensorkiln.tools.batch.listing import InputFile
from tensorkiln.tools.batch.models import Loaded
from tensorkiln.tools.batch.rows import PlainColumn
from tensorkiln.tools.batch.work import Answer, Pending, Plan, Unsettled, Work, attempt

_SEGMENT = pa.struct([("start", pa.float64()), ("end", pa.float64()), ("text", pa.string())])
_COLUMNS = (
    PlainColumn("text", pa.string()),
    PlainColumn("language", pa.string()),
    PlainColumn("duration", pa.float64()),
    PlainColumn("segments", pa.list_(_SEGMENT)),
)


class Transcribing(Work, Unsettled):
    def __init__(self, loaded: Loaded[Transcriber], language: str | None, task: str | None, prompt: str | None) -> None:
        self._loaded, self._request, self._prompt = loaded, loaded.model.request(language, task, prompt), prompt or ""

    def settle(
        self, files: Sequence[InputFile], columns: Columns | None, earlier: Mapping[str, Any] | None, folder: Path
    ) -> tuple[Work, dict[str, Any]]:
        return self, {"--language": self._request.language, "--task": self._request.task, "--prompt": self._prompt}

    def plan(self, pending: Pending, recorded: Sequence[Mapping[str, Any]] | None) -> Plan:
        """Any recording may be hours long, so each is a task, and none is tried beforehand."""
        return Plan(_COLUMNS, items_a_task=1)

    def run(self, items: Sequence[Item], deadline: Deadline | None) -> Iterable[Answer | Exception]:
        return (attempt(self._answer, item, deadline) for item in items)

    def _answer(self, item: Item, deadline: Deadline | None) -> Answer:
        said = self._loaded.model.start(item.regular_path(), None, replace(self._request, deadline=deadline)).finish()
        segments = [(segment.start, segment.end, segment.text) for segment in said.segments]
        return Answer({"text": said.text, "language": said.language, "duration": said.duration, "segments": segments})

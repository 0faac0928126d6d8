"""An embedder that fine-tuning has given a head."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensorkiln.backends import Backend
from tensorkiln.ir.program import PROBABILITIES, Program
from tensorkiln.ir.types import Array
from tensorkiln.model.cutting import choose_outputs
from tensorkiln.model.variants import Variants
from tensorkiln.tasks.embedding.description import Description
from tensorkiln.tasks.embedding.models import Encoder
from tensorkiln.tasks.kinds import saved_metadata
from tensorkiln.tasks.opened import Opened
from tensorkiln.tasks.progress import Progress
from tensorkiln.tasks.vision import Labels
from tensorkiln.tasks.vision.classes import Classification, check_top, ranked
from tensorkiln.tasks.vision.labels import aligned_labels, choose_labels


class TextClassifier(Encoder):
    """`tensorkiln.load_classifier` makes one."""

    def __init__(
        self, opened: Opened[Description], backend: Backend, max_tokens: int | None = None, labels: Labels | None = None
    ) -> None:
        names = choose_labels(labels, saved_metadata(opened.sources[0]))
        super().__init__(opened, backend, max_tokens)
        self.labels: Mapping[int, str] = aligned_labels(names, self.passes.width)
        """By the class's number."""

    def classify(self, texts: str | Iterable[str], top: int | None = 5, *, progress: Progress = None) -> Any:
        """The `top` classes of a text, best first, or with None all. Several texts get such a list each."""
        check_top(top)
        results = self._results([texts] if isinstance(texts, str) else texts, self.choose_prompt(), None, progress)
        answers = [self.decode(row, top) for rows in results for row in rows]
        return answers[0] if isinstance(texts, str) else answers

    def decode(self, probabilities: Array, top: int | None) -> list[Classification]:
        return ranked(probabilities, probabilities, self.labels, top)

    def _compile(self, backend: Backend) -> Variants:
        return self._opened.compile(backend, "classifier", _with_only_probabilities)


def _with_only_probabilities(program: Program) -> Program:
    choose_outputs(program, [PROBABILITIES])
    return program

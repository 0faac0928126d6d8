"""The work of the encoders: columns of text in, and a vector, classes or a score for each row."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import STRING, Array
from tensorkiln.system.deadlines import Deadline
from tensorkiln.tasks.embedding.classifier import TextClassifier
from tensorkiln.tasks.embedding.models import Embedder, Encoder, Reranker
from tensorkiln.tasks.embedding.texts import Encoded, check_text
from tensorkiln.tasks.vision.answers import USUAL_TOP, Classes, Question, records
from tensorkiln.tools.batch.columns import Columns
from tensorkiln.tools.batch.items import Item
from tensorkiln.tools.batch.lines import TEXT
from tensorkiln.tools.batch.listing import InputFile
from tensorkiln.tools.batch.models import Loaded, labels_digest
from tensorkiln.tools.batch.rows import Column, PlainColumn, VectorColumn
from tensorkiln.tools.batch.vision import ANSWER_TYPES
from tensorkiln.tools.batch.work import FEWEST_TASKS, Answer, Pending, Plan, Unsettled, Work, attempt

QUERY = "query"
_SAMPLES, _MOST_TEXTS = 32, 256
_FEWEST_CHARACTERS, _MOST_CHARACTERS = 1 << 11, 1 << 14
"""Of a task: from about one full pass to eight."""

_Encoder = TypeVar("_Encoder", bound=Encoder)


class _Texts(Work, Unsettled, Generic[_Encoder]):
    """The texts of a task are packed together."""

    takes_texts = True

    def __init__(
        self, loaded: Loaded[_Encoder], prompt: str, output: Column, names: Sequence[str], settings: Mapping[str, Any]
    ) -> None:
        self._loaded, self._prompt, self._output, self._names = loaded, prompt, output, names
        self._settings = {"--max-tokens": loaded.model.max_tokens, "the prompt": prompt, **settings}

    @property
    def inputs(self) -> Sequence[Port]:
        return [Port(name, STRING, ()) for name in self._names]

    def settle(
        self, files: Sequence[InputFile], columns: Columns | None, earlier: Mapping[str, Any] | None, folder: Path
    ) -> tuple[Work, dict[str, Any]]:
        return self, self._settings

    def plan(self, pending: Pending, recorded: Sequence[Mapping[str, Any]] | None) -> Plan:
        samples = [attempt(_text, item, TEXT) for item in itertools.islice(pending.items, _SAMPLES)]
        lengths = [len(text) for text in samples if isinstance(text, str)]
        length = 1 + sum(lengths) / max(len(lengths), 1)
        characters = min(max(pending.count * length / FEWEST_TASKS, _FEWEST_CHARACTERS), _MOST_CHARACTERS)
        return Plan([self._output], min(1 + int(characters / length), _MOST_TEXTS))

    def run(self, items: Sequence[Item], deadline: Deadline | None) -> Iterable[Answer | Exception]:
        texts = [attempt(self._encode, item) for item in items]
        answers = iter(self._answers([text for text in texts if not isinstance(text, Exception)], deadline))
        return [text if isinstance(text, Exception) else next(answers) for text in texts]

    def _answers(self, texts: Sequence[Encoded], deadline: Deadline | None) -> list[Answer | Exception]:
        """Texts that fail together run again alone, so that only those at fault fail."""
        model = self._loaded.model
        if isinstance(results := attempt(model.passes.run, texts, deadline), Exception):
            return [results] if len(texts) == 1 else [self._answers([text], deadline)[0] for text in texts]
        remark = f"texts were cut at {model.max_tokens} tokens"
        return [
            Answer({self._output.name: cell}, remark if text.is_cut else None)
            for text, cell in zip(texts, self._cells(results), strict=True)
        ]

    def _encode(self, item: Item) -> Encoded:
        return self._loaded.model.tokenize([_text(item, TEXT)], self._prompt, self._query_of(item))[0]

    def _query_of(self, item: Item) -> str | None:
        return None

    @abstractmethod
    def _cells(self, results: Array) -> Iterable[Any]:
        """One for each row."""


class Embedding(_Texts[Embedder]):
    def __init__(self, loaded: Loaded[Embedder], prompt: str, dimensions: int | None, normalize: bool) -> None:
        loaded.model.check_dimensions(dimensions)
        self._width, self._normalize = dimensions or loaded.model.width, normalize
        settings = {"--dimensions": self._width, "--normalize": normalize}
        super().__init__(loaded, prompt, VectorColumn("embedding", self._width), [TEXT], settings)

    def _cells(self, results: Array) -> Iterable[Any]:
        return self._loaded.model.fitted(results, self._width, self._normalize)


class Classifying(_Texts[TextClassifier]):
    def __init__(self, loaded: Loaded[TextClassifier], question: Question) -> None:
        self._top, self._threshold, model = question.top or USUAL_TOP, question.threshold or 0.0, loaded.model
        settings = {
            "the labels' digest": labels_digest(model.labels),
            "--top": self._top,
            "--threshold": self._threshold,
        }
        column = PlainColumn(Classes.key, pa.list_(ANSWER_TYPES[Classes.key]))
        super().__init__(loaded, model.choose_prompt(), column, [TEXT], settings)

    def _cells(self, results: Array) -> Iterable[Any]:
        for row in results:
            yield records([each for each in self._loaded.model.decode(row, self._top) if each.score >= self._threshold])


class Reranking(_Texts[Reranker]):
    """Without one `query` for all, each row has its own."""

    def __init__(self, loaded: Loaded[Reranker], prompt: str, query: str | None) -> None:
        self._query = None if query is None else check_text(query, "--query")
        names = [QUERY, TEXT] if query is None else [TEXT]
        super().__init__(loaded, prompt, PlainColumn("score", pa.float32()), names, {"--query": query})

    def _query_of(self, item: Item) -> str:
        return _text(item, QUERY) if self._query is None else self._query

    def _cells(self, results: Array) -> Iterable[Any]:
        return map(float, results[:, 0])


def _text(item: Item, name: str) -> str:
    assert item.piece.fed
    [column] = item.piece.fed[name]
    cell = item.piece.rows.cells[column][item.position]
    if (value := cell.as_py() if isinstance(cell, pa.Scalar) else cell) is None:
        raise InputError(f"column {column!r}: it is null, or missing")
    return check_text(value, f"the cell of column {column!r}")

"""Texts as examples, and a head on an embedder's vectors."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tensorkiln.errors import InputError
from tensorkiln.ir.types import Array
from tensorkiln.tables import delimited, json_lines
from tensorkiln.tables.records import CSV_SUFFIXES, JSON_SUFFIXES, Record, open_text, storable
from tensorkiln.tasks.embedding import open_encoder
from tensorkiln.tools.finetune import surgery
from tensorkiln.tools.finetune.examples import Example, sort_out
from tensorkiln.tools.finetune.heads import fit_head
from tensorkiln.tools.finetune.report import Tuned, classified
from tensorkiln.tools.finetune.settings import COMPILING, EMBEDDING, Settings

TEXT_SUFFIXES, TABLE_SUFFIXES = (".txt", ".md"), (*CSV_SUFFIXES, *JSON_SUFFIXES, ".json")
_COLUMNS = ("text", "label")


def list_table(path: Path) -> list[Example]:
    """A row that cannot be used holds the error that says why."""
    reader = delimited if path.suffix.lower() in CSV_SUFFIXES else json_lines
    try:
        records = list(reader.read_records(str(path)))
    except (InputError, OSError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    names = list(dict.fromkeys(name for record in records if isinstance(record, dict) for name in record))
    if not names:
        raise InputError(f"cannot read {path}: {records[0] if records else 'it has no rows'}")
    columns = [[name for name in names if name.strip().casefold() == wanted] for wanted in _COLUMNS]
    if list(map(len, columns)) != [1, 1]:
        raise InputError(f"{path} needs one column 'text' and one 'label', but has {', '.join(map(repr, names))}")
    return [_row(f"row {at} of {path}", record, columns[0][0], columns[1][0]) for at, record in enumerate(records, 1)]


def _row(name: str, record: Record, text_column: str, label_column: str) -> Example:
    if isinstance(record, str):
        return Example(name, "", InputError(record))
    text, label = record.get(text_column), record.get(label_column)
    label = int(label) if isinstance(label, float) and label.is_integer() else label
    if not isinstance(label, str | int) or not (label := " ".join(storable(str(label)).split())):
        return Example(name, "", InputError(f"{name} needs a name or a whole number as its label"))
    return Example(name, label, storable(text) if isinstance(text, str) else "")


def read_text(example: Example) -> str:
    text = example.content
    if isinstance(text, Path):
        try:
            with open_text(str(text)) as file:
                text = file.read()
        except (InputError, OSError) as error:
            raise InputError(f"cannot read {example.name}: {getattr(error, 'strerror', error)}") from None
    if not text.strip() or "\0" in text:
        raise InputError(f"{example.name} has no text")
    return str(text).replace("\r\n", "\n").strip()


def tune_embedder(name: str, examples: Sequence[Example], settings: Settings) -> Tuned:
    settings.refuse_all_but(EMBEDDING, "texts, which get a head on an embedder's vectors")
    backend, opened = settings.backend(), open_encoder("embedder", name, *map(settings.options.get, EMBEDDING))
    from tensorkiln.tasks.embedding.models import Embedder  # needs the packages that opening has looked for

    data = sort_out(examples, lambda example: hashlib.sha256(read_text(example).encode()).digest(), settings)
    settings.progress("Compiling", 0, 0)
    vectors = Embedder(opened, backend, None).embed(
        map(read_text, data.examples), progress=lambda done: settings.progress("Embedding", done, len(data.examples))
    )
    head, program = fit_head(vectors[:, None], data, backend, settings), opened.read()
    logits, _ = surgery.add_head(program, program.graph.outputs[0], head.standard, head.weights)
    program = replace(surgery.end_with(program, logits, 1), metadata=opened.description.to_metadata())

    def answer(saved: Path, held_out: Sequence[Example]) -> Array:
        return classified(saved, map(read_text, held_out), settings.chosen(COMPILING))

    return Tuned(program, data, answer, program.outputs[0].name, head.stopped)

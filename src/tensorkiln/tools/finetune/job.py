"""From a model and labelled examples to a saved classifier and its report."""

from __future__ import annotations

import os
import time
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.formats.source import Location
from tensorkiln.ir.program import LABELS_KEY
from tensorkiln.model.saving import checked_destination, save_program
from tensorkiln.system.atomic import replacing
from tensorkiln.tasks.kinds import kind_of, noun_of
from tensorkiln.tasks.text.folders import names_folder
from tensorkiln.tasks.vision.decoding import PICTURE_SUFFIXES
from tensorkiln.tools.finetune.arrays import ARRAY_SUFFIXES, Arrays, list_arrays
from tensorkiln.tools.finetune.examples import list_folder
from tensorkiln.tools.finetune.networks import tune_network
from tensorkiln.tools.finetune.page import render_page
from tensorkiln.tools.finetune.pictures import Pictures
from tensorkiln.tools.finetune.report import Tuned, report_on
from tensorkiln.tools.finetune.settings import Settings
from tensorkiln.tools.finetune.texts import TABLE_SUFFIXES, TEXT_SUFFIXES, list_table, tune_embedder

FileName = str | os.PathLike[str]
_KINDS: list[tuple[str, ...]] = [PICTURE_SUFFIXES, ARRAY_SUFFIXES, TEXT_SUFFIXES]


def run(source: Location, data: Path, output: FileName, page: FileName | None, settings: Settings) -> dict[str, Any]:
    began, name = time.monotonic(), os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
    own = [Path(path) for path in (name, data) if path and os.path.isfile(path)]
    destination = checked_destination(output, own, (".kiln",))
    page = None if page is None else checked_destination(page, [*own, destination], (".html", ".htm"))
    tuned = _tune(source, name, data, settings)
    settings.progress("Saving", 0, 0)
    metadata = {**tuned.program.metadata, LABELS_KEY: "\n".join(tuned.data.labels)}
    save_program(replace(tuned.program, metadata=metadata), destination)
    settings.progress("Testing the saved model", 0, 0)
    report = {"source": name, "output": os.fsdecode(output), **report_on(tuned, destination)}
    report["seconds"] = time.monotonic() - began
    if page:
        with replacing(page) as file:
            file.write(render_page(report, tuned.data.examples))
    for message in report["warnings"]:
        warnings.warn(message, stacklevel=3)
    return report


def _tune(source: Location, name: str | None, data: Path, settings: Settings) -> Tuned:
    """A folder's files are of the kind that most are, as notes may lie beside them."""
    if data.is_dir():
        examples = list_folder(data)
        counts = Counter(example.content.suffix.lower() for example in examples if example.label)
        suffixes = max(_KINDS, key=lambda kind: sum(counts[suffix] for suffix in kind))
    elif not data.exists():
        raise InputError(f"cannot read {data}: there is no such folder or file")
    elif data.suffix.lower() in TABLE_SUFFIXES:
        examples, suffixes = list_table(data), TEXT_SUFFIXES
    elif data.suffix.lower() == ".npz":
        examples, suffixes = list_arrays(data), ARRAY_SUFFIXES
    else:
        raise InputError(f"{data} is neither a folder of classes, an .npz file, nor a .csv, .tsv or .jsonl table")
    kind = kind_of(name) if name else None
    if suffixes is TEXT_SUFFIXES or (kind == "embedder" and data.is_dir()):
        if name is None or not (kind or name.lower().endswith(".onnx")):
            raise UnsupportedError("texts need an embedder with its tokenizer, by its hub name, folder or file")
        return tune_embedder(name, examples, settings)
    if name and kind and not (kind == "language_model" and names_folder(name)):  # as any unknown checkpoint seems
        raise UnsupportedError(f"{name} is {noun_of(kind)}, which takes no pictures or arrays")
    return tune_network((Pictures if suffixes is PICTURE_SUFFIXES else Arrays)(source, settings), examples, settings)

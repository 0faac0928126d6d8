"""`tensorkiln run` on a text, for an embedder that was fine-tuned."""

import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import tensorkiln
from tensorkiln.cli.options import ModelOptions
from tensorkiln.cli.run_once import found_row
from tensorkiln.cli.terminal import progress, show, show_json, show_table
from tensorkiln.cli.texts import open_texts
from tensorkiln.errors import Error, InputError
from tensorkiln.tasks.vision.answers import USUAL_TOP, Question, records
from tensorkiln.tasks.vision.decoding import PICTURE_SUFFIXES

_COMPILING = ("backend", "threads", "target", "device")


def run_text(options: ModelOptions, inputs: Sequence[str], question: Question, *, as_json: bool) -> None:
    for field in fields(options):
        if field.name not in ("model", *_COMPILING) and getattr(options, field.name) not in (field.default, []):
            raise Error(f"--{field.name.replace('_', '-')} does not apply to a text")
    if len(inputs) != 1:
        raise InputError(
            f"{options.model} takes one text in quotes, a file of it, or -. For many, use `tensorkiln batch`"
        )
    if Path(text := inputs[0]).suffix.lower() in PICTURE_SUFFIXES and os.path.isfile(text):
        raise InputError(f"{options.model} classifies texts, not pictures")
    if text == "-" or os.path.isfile(text) or (text.endswith(".txt") and " " not in text):
        with open_texts(text, None) as (lines, _):
            text = "\n".join(lines).strip()
    with progress(f"Compiling {options.model}"):
        compiling = {name: getattr(options, name) for name in _COMPILING}
        classifier = tensorkiln.load_classifier(options.model, labels=question.labels, **compiling)
    found = classifier.classify(text, question.top or USUAL_TOP)
    rows = records([each for each in found if each.score >= (question.threshold or 0)])
    if as_json:
        show_json({"classes": rows})
    elif rows:
        show_table(list(map(found_row, rows)))
    else:
        show(f"no class has a probability of {question.threshold:g} or more")

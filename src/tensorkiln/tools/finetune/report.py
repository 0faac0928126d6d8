"""How a fine-tuned model does on the examples that were held out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.ir.program import Program
from tensorkiln.ir.types import Array
from tensorkiln.tasks.vision import load_classifier
from tensorkiln.tools.finetune.examples import Example, Sorted
from tensorkiln.tools.finetune.fitting import Stop

_Z = 1.959964  # for 95%
_STOPS = {
    "interrupted": "training was interrupted: the model has the best weights up to then",
    "diverged": "the loss stopped being finite (try a lower learning rate): the model has the best weights up to then",
}


@dataclass(frozen=True)
class Tuned:
    program: Program
    data: Sorted
    answer: Callable[[Path, Sequence[Example]], Array]
    """The probabilities that the saved file gives for examples, by the way that a user would take."""
    features: str
    stopped: Stop | None
    layers: Sequence[str] = ()
    epochs: int | None = None
    """For which the layers were trained. None if that was not tried."""


def classified(saved: Path, contents: Iterable[Any], options: Mapping[str, Any]) -> Array:
    """The probabilities for pictures or texts."""
    classifier = load_classifier(saved, **options)
    rows = [{each.index: each.score for each in found} for found in classifier.classify(contents, None)]
    return np.array([[row.get(at, 0.0) for at in classifier.labels] for row in rows])


def wilson_interval(right: int, count: int) -> list[float]:
    centre, spread = right + _Z**2 / 2, _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return [min(max((centre + sign * spread) / (count + _Z**2), 0.0), 1.0) for sign in (-1, 1)]


def report_on(tuned: Tuned, saved: Path) -> dict[str, Any]:
    """A row of the confusion table is a true class."""
    data = tuned.data
    held, classes, labels = data.held_out, np.array(data.classes), data.labels
    answers = np.nan_to_num(tuned.answer(saved, [data.examples[at] for at in held]))
    guesses, confusion = answers.argmax(1), np.zeros((len(labels),) * 2, int)
    np.add.at(confusion, (classes[held], guesses), 1)
    scores, right = answers.max(1), int(confusion.trace())
    mistakes = [
        {"name": data.examples[at].name, "label": labels[classes[at]], "predicted": labels[guess], "score": score}
        for at, guess, score in zip(held.tolist(), guesses.tolist(), scores.tolist(), strict=True)
        if guess != classes[at]
    ]
    counts = zip(
        labels, np.bincount(classes).tolist(), confusion.sum(1).tolist(), confusion.diagonal().tolist(), strict=True
    )
    return {
        "accuracy": right / len(held),
        "interval": wilson_interval(right, len(held)),
        "held_out": len(held),
        "classes": [
            {"label": label, "learnt": count - out, "held_out": out, "right": hits}
            for label, count, out, hits in counts
        ],
        "confusion": confusion.tolist(),
        "mistakes": sorted(mistakes, key=lambda mistake: -mistake["score"]),
        "skipped": list(data.skipped),
        "duplicates": data.duplicates,
        "features": tuned.features,
        "layers": list(tuned.layers),
        "epochs": tuned.epochs,
        "stopped": tuned.stopped,
        "warnings": _warnings(tuned),
    }


def _warnings(tuned: Tuned) -> list[str]:
    messages, skipped = [], tuned.data.skipped
    if skipped:
        count = len(tuned.data.examples) + len(skipped) + tuned.data.duplicates
        messages.append(f"{len(skipped):,} of {count:,} examples were skipped: {skipped[0]['reason']}")
    if tuned.stopped:
        messages.append(_STOPS[tuned.stopped])
    elif tuned.epochs == 0:
        messages.append("training the layers did not improve on the head alone, so they stay as they were")
    return messages

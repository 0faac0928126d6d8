"""How a fine-tuned model does on the examples that were held out."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkiln.ir.types import Array
from tensorkiln.tools.finetune.examples import HELD_OUT, Sorted

_Z = 1.959964  # for 95%


def wilson_interval(right: int, count: int) -> list[float]:
    centre, spread = right + _Z**2 / 2, _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return [min(max((centre + sign * spread) / (count + _Z**2), 0.0), 1.0) for sign in (-1, 1)]


def judged(data: Sorted, logits: Array) -> dict[str, Any]:
    """The logits are those of the held-out examples. A row of the confusion table is a true class."""
    held, classes, labels = np.flatnonzero(np.equal(data.folds, HELD_OUT)), np.array(data.classes), data.labels
    guesses, confusion = logits.argmax(1), np.zeros((len(labels),) * 2, int)
    np.add.at(confusion, (classes[held], guesses), 1)
    scores, right = np.exp(logits.max(1) - np.logaddexp.reduce(logits, 1)), int(confusion.trace())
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
    }

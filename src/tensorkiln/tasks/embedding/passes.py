"""Runs tokenised texts in passes with no padding."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.model.state import State
from tensorkiln.model.variants import Variants
from tensorkiln.system.deadlines import Deadline
from tensorkiln.tasks.embedding import ports
from tensorkiln.tasks.embedding.texts import Encoded

PASS_TOKENS = 512  # enough to use each weight many times, and few enough for the activations to stay in the cache


class Passes:
    def __init__(self, model: Variants) -> None:
        self._model, self._state = model, State(b"")
        rows, length = model.inputs[0].shape or ()
        self.is_packed, self._is_alone = length == "tokens", rows == 1
        """Otherwise it is an export, whose texts share a pass only with those of their length."""
        self.width: int = self._run([Encoded([0], [0], 0, False)], None).shape[1]

    def run(self, texts: Sequence[Encoded], deadline: Deadline | None = None) -> Array:
        results = np.empty((len(texts), self.width), FLOAT32)
        for places in self._grouped(texts):
            results[places] = self._run([texts[place] for place in places], deadline)
        return results

    def _grouped(self, texts: Sequence[Encoded]) -> Iterator[list[int]]:
        lengths = [len(text.tokens) for text in texts]
        if self.is_packed:
            yield from _filled(range(len(texts)), lengths, PASS_TOKENS)
            return
        for _, places in itertools.groupby(sorted(range(len(texts)), key=lengths.__getitem__), lengths.__getitem__):
            yield from _filled(places, lengths, 0 if self._is_alone else PASS_TOKENS)

    def _run(self, texts: Sequence[Encoded], deadline: Deadline | None) -> Array:
        arrays = ports.feeds([(text.tokens, text.types, text.unpooled) for text in texts], is_packed=self.is_packed)
        return np.asarray(self._model.run([arrays[port.name] for port in self._model.inputs], self._state, deadline)[0])


def _filled(places: Iterable[int], lengths: Sequence[int], room: int) -> Iterator[list[int]]:
    """Each group ends with the text that fills it."""
    group, count = [], 0
    for place in places:
        group.append(place)
        if (count := count + lengths[place]) >= room:
            yield group
            group, count = [], 0
    if group:
        yield group

"""Runs an exported decoder, which takes one sequence at a time, with its keys and values in arrays of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.backends import BoundRun
from tensorkiln.errors import Error, UnsupportedError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, INT64, Array
from tensorkiln.model.state import State
from tensorkiln.model.variants import Variants
from tensorkiln.system.deadlines import Deadline
from tensorkiln.system.pages import allocate_pages
from tensorkiln.tasks.text.decoder import MOST_KEPT, PIECE_TOKENS, Cached, Decoder, Feed, Prompt
from tensorkiln.tasks.text.ports import CAPACITY, LENGTH, MASK, POSITIONS, TOKENS

_STEP_INPUTS: dict[str, Callable[[Sequence[int], int], Any]] = {
    TOKENS: lambda tokens, start: [tokens],
    MASK: lambda tokens, start: np.ones((1, start + len(tokens))),
    POSITIONS: lambda tokens, start: [range(start, start + len(tokens))],
    LENGTH: lambda tokens, start: [start + len(tokens)],
}
"""The inputs beside the pasts, from the new tokens and the number of those before them."""


class DenseDecoder(Decoder["DenseSequence"]):
    batches = False

    def __init__(self, model: Variants, context: int, room: int) -> None:
        self._model, self._context, self.room = model, context, room
        self._kept: list[DenseSequence] = []
        self._open: list[DenseSequence] = []

    @staticmethod
    def bytes_for(model: Variants, tokens: int) -> int:
        pasts = [_empty(port) for port in model.inputs if port.name not in _STEP_INPUTS]
        return tokens * sum(past.shape[1] * past.shape[3] * past.itemsize for past in pasts)

    def open(self, prompt: Prompt) -> DenseSequence:
        self._open.append(sequence := DenseSequence(prompt, self._model, self._context))
        if shared := {other: prompt.shared_with(other.prompt, other.length) for other in reversed(self._kept)}:
            best = max(shared, key=shared.__getitem__)
            is_outgrown = shared[best] == best.length
            sequence.begin_as(best, shared[best], copies=not is_outgrown)
            self._kept.remove(best)
            self._kept += [] if is_outgrown else [best]
        return sequence

    def close(self, sequence: DenseSequence) -> None:
        self._open.remove(sequence)
        self._kept = [*self._kept, sequence][-MOST_KEPT:]

    def reserve(self, sequence: DenseSequence, count: int) -> bool:
        while count + sum(each.length for each in (*self._open, *self._kept)) > self.room:
            if not self._kept:
                return False
            del self._kept[0]
        return True

    def run(self, feeds: Sequence[Feed[DenseSequence]], deadline: Deadline | None = None) -> Array:
        rows = []
        for sequence, tokens, wanted in feeds:
            together = len(tokens) - max(wanted - 1, 0)
            for part in (tokens[:together], *([token] for token in tokens[together:])):
                logits = sequence.step(part[0]) if len(part) == 1 else sequence.extend(part, deadline)
                rows.append(logits.copy()[: bool(wanted)] if wanted != 1 else logits)
        return rows[0] if len(rows) == 1 else np.concatenate(rows)


class DenseSequence(Cached):
    def __init__(self, prompt: Prompt, model: Variants, context: int) -> None:
        super().__init__(prompt)
        self._model, self._state = model, State(b"")
        self._steps = [port for port in model.inputs if port.name in _STEP_INPUTS]
        pasts = model.inputs[len(self._steps) :]
        self._is_in_place = CAPACITY in (pasts[0].shape or ())
        self._pasts, self._capacity, self._context = list(map(_empty, pasts)), 0, context
        self._rerun: BoundRun | None = None
        singles = {port.name: np.zeros(np.shape(_STEP_INPUTS[port.name]([0], 0)), port.dtype) for port in self._steps}
        self._singles = list(singles.values())
        self._token, self._position, self._total = (  # views are quicker to write through than arrays
            singles.get(name, np.zeros(1, INT64)).reshape(1).data for name in (TOKENS, POSITIONS, LENGTH)
        )

    def begin_as(self, other: DenseSequence, length: int, *, copies: bool) -> None:
        self._pasts, self._capacity, self.length = list(other._pasts), 0 if copies else other._capacity, length
        self._make_room(length + 1)

    def extend(self, tokens: Sequence[int], deadline: Deadline | None = None) -> Array:
        """The logits for the token after them, as one row. `Model.run` would check every past again."""
        self._make_room((start := self.length) + len(tokens))
        pasts = self._pasts if self._is_in_place else [past[:, :, :start] for past in self._pasts]
        arrays = [np.array(_STEP_INPUTS[port.name](tokens, start), port.dtype) for port in self._steps]
        logits, *presents = self._model.run(arrays + pasts, self._state, deadline)[: 1 + len(pasts)]
        if not self._is_in_place:
            for past, present in zip(pasts, presents, strict=True):
                shape = (*past.shape[:2], start + len(tokens), past.shape[3])
                if (present.dtype, present.shape) != (past.dtype, shape):
                    came = f"{present.dtype} {present.shape}"
                    raise UnsupportedError(f"the model returns a cache of {came}, not of {past.dtype} {shape}")
        self._pasts = presents
        self.length += len(tokens)
        return np.asarray(logits[0], FLOAT32)

    def step(self, token: int) -> Array:
        """As `extend`, for one token. The next step overwrites the logits."""
        if (start := self.length) >= self._capacity:
            self._make_room(start + 1)
        if self._rerun is None and self._is_in_place:
            self._rerun = self._model.bind(self._singles + self._pasts)
        self._token[0], self._position[0], self._total[0] = token, start, start + 1
        if self._rerun is None or (logits := self._rerun()) is None:
            self._rerun = None
            return self.extend([token])
        self.length += 1
        return np.asarray(logits, FLOAT32).reshape(1, -1)

    def _make_room(self, length: int) -> None:
        """Windows counts all of a buffer as taken, and a GPU copies all of it, so none is much longer than the text."""
        wanted = min(max(1 << length.bit_length(), PIECE_TOKENS), self._context)
        if not self._is_in_place or min(length, wanted) <= self._capacity <= 2 * wanted:
            return
        self._rerun, self._capacity = None, 0
        for place, past in enumerate(self._pasts):  # one at a time, so that there are never two whole caches
            self._pasts[place] = _resized(past, wanted, self.length)
        self._capacity = wanted


def _empty(port: Port) -> Array:
    assert port.shape is not None
    return np.empty([size if isinstance(size, int) else 0 for size in port.shape], port.dtype)


def _resized(past: Array, capacity: int, used: int) -> Array:
    """Takes memory as it is written. In huge pages, the first token would take 2 MB for each head."""
    shape = (*past.shape[:2], capacity, past.shape[3])
    try:
        pages = allocate_pages(math.prod(shape) * past.itemsize, huge=False)
    except Error:
        raise Error(f"there is no memory to remember {capacity} tokens: ask for a shorter context") from None
    resized: Array = np.ndarray(shape, past.dtype, pages)
    resized[:, :, :used] = past[:, :, :used]
    return resized

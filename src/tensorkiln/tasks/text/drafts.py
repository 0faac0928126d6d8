"""Speculation by prompt lookup: guesses that a text goes on as it did the last time that it ended so."""

from __future__ import annotations

_MATCHED = 3
_SHORT_DRAFT, _LONG_DRAFT = 3, 7  # with the token before them, they fill the kernels' tiles of four rows
_LONGEST_REST = 16


class Drafter:
    def __init__(self) -> None:
        self._following: dict[tuple[int, ...], int] = {}
        self._indexed, self._length, self._rest, self._resting = 0, _SHORT_DRAFT, 0, 0

    def draft(self, tokens: list[int], most: int) -> list[int]:
        """The tokens only ever grow."""
        runs = zip(*(tokens[self._indexed + offset : -1] for offset in range(_MATCHED)), strict=False)
        self._following.update(zip(runs, range(self._indexed + _MATCHED, len(tokens)), strict=False))
        self._indexed = max(len(tokens) - _MATCHED, 0)
        if (start := self._following.get(tuple(tokens[-_MATCHED:]))) is None:
            return []
        if self._resting:
            self._resting -= 1
            return []
        return (tokens[start : start + self._length] * self._length)[: min(self._length, most)]

    def note(self, drafted: int, accepted: int) -> None:
        """A wrong guess costs time, so after several it lets more and more chances pass."""
        self._length = _LONG_DRAFT if accepted == drafted else _SHORT_DRAFT
        self._rest = 0 if accepted else min(2 * self._rest or 1, _LONGEST_REST)
        self._resting = self._rest // 2

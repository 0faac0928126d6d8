"""Takes a reply's text apart as it comes: reasoning, the answer, and tool calls. It also steers the grammar."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from tensorkiln.ir.types import Array

if TYPE_CHECKING:
    from tensorkiln.tasks.text.grammars import Matcher

THINK, END_THINK = "<think>", "</think>"
_CALL_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "\w+": ')
_JSON_PIECE = re.compile(r'"(?:[^"\\]|\\.)*("?)|[{}]', re.DOTALL)


@dataclass
class ToolCall:
    """The arguments are JSON text."""

    id: str
    name: str
    arguments: str = ""


@dataclass
class Sections:
    """What some text adds to each."""

    text: str = ""
    reasoning: str = ""
    calls: list[tuple[int, ToolCall]] = field(default_factory=list)
    """By their number in the reply, with the part of the arguments that is new."""

    def extend(self, more: Sections) -> None:
        self.text, self.reasoning = self.text + more.text, self.reasoning + more.reasoning
        self.calls += more.calls


@dataclass(frozen=True)
class Rules:
    start: Literal["answer", "may reason", "reasoning"] = "answer"
    think_token: int | None = None
    stops: Sequence[str] = ()
    openers: Sequence[str] = ()
    """The texts that begin calls."""
    opens_anywhere: bool = False
    """Otherwise only a whole answer can be calls."""
    matcher: Matcher | None = None
    is_bound: bool = False
    """Whether the matcher holds all of the answer, and not only calls from their opener on."""


def _held_back(text: str, markers: Sequence[str]) -> int:
    """Where the end begins that may become one of them."""
    first = max(len(text) - max(map(len, markers), default=0), 0)
    ends = (end for end in range(first, len(text)) if any(marker.startswith(text[end:]) for marker in markers))
    return next(ends, len(text))


class Splitter:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._matcher = rules, rules.matcher and rules.matcher.copy()
        self._state: str = rules.start
        self._held, self._is_fresh, self._strips = "", True, rules.start == "reasoning"
        self._call: ToolCall | None = None
        self._depth, self._is_in_string = 0, False
        """Within a call's arguments."""
        self.call_count, self.is_stopped = 0, False

    @property
    def _is_matching(self) -> bool:
        return self._state == "calls" or (self._rules.is_bound and self._state != "reasoning")

    def banned(self, size: int, stop_tokens: Sequence[int]) -> Array | None:
        """Of the next token."""
        if not self._matcher or not (self._is_matching or self._rules.is_bound):
            return None
        banned = self._matcher.banned(size) if self._is_matching else np.zeros(size, bool)
        banned[stop_tokens] = not (self._is_matching and self._matcher.may_end)
        if self._state == "may reason" and not self._held and self._rules.think_token is not None:
            banned[self._rules.think_token] = False
        return banned

    def add(self, token: int, text: str) -> Sections:
        if self._matcher and self._is_matching and (self._state, token) != ("may reason", self._rules.think_token):
            self._matcher.add(token)
            self.is_stopped = self._matcher.has_ended
        return self._split(text, is_last=self.is_stopped)

    def finish(self, text: str) -> Sections:
        return self._split(text, is_last=True)

    def _split(self, text: str, *, is_last: bool) -> Sections:
        found, self._held, state = Sections(), self._held + text, ""
        while state != (state := self._state):
            _READERS[state](self, found, is_last)
        return found

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self._is_fresh &= not text
        return text

    def _begin(self, state: str, marker: str) -> None:
        self._state, self._held, self._is_fresh, self._strips = state, self._held.partition(marker)[2], True, True

    def _read_opening(self, found: Sections, is_last: bool) -> None:
        if (text := self._held.lstrip()).startswith(THINK):
            self._begin("reasoning", THINK)
        elif is_last or not THINK.startswith(text):
            self._state = "answer"

    def _read_reasoning(self, found: Sections, is_last: bool) -> None:
        text = self._held = self._held.lstrip() if self._is_fresh else self._held
        end = text.find(END_THINK) if END_THINK in text else len(text) if is_last else _held_back(text, [END_THINK])
        found.reasoning += self._release(len(text[:end].rstrip()))
        if END_THINK in text:
            self._begin("answer", END_THINK)
            if self._matcher and self._rules.is_bound and not self._matcher.add_text(self._held):
                self._held = ""

    def _read_answer(self, found: Sections, is_last: bool) -> None:
        rules = self._rules
        text = self._held = self._held.lstrip() if self._is_fresh and self._strips else self._held
        if not rules.stops and not rules.openers:
            found.text += self._release(len(text))
            return
        is_open = rules.opens_anywhere or self._is_fresh
        openers = [
            each
            for each in rules.openers
            if rules.opens_anywhere or (is_open and each.startswith(text.lstrip()[: len(each)]))
        ]
        starts = [(start, marker) for marker in (*openers, *rules.stops) if (start := text.find(marker)) >= 0]
        if not starts:
            end = len(text) if is_last else _held_back(text, [*openers, *rules.stops])
            found.text += self._release(len(text[:end].rstrip()) if openers and not is_last else end)
            return
        start, marker = min(starts, key=lambda pair: pair[0])
        if marker not in openers:
            found.text, self._held, self.is_stopped = found.text + text[:start], "", True
            return
        found.text, self._held, self._state = found.text + text[:start].rstrip(), text[start:], "calls"
        if self._matcher and not rules.is_bound and not self._matcher.add_text(self._held):
            self._matcher.add_text(marker)
            self._held = marker

    def _read_calls(self, found: Sections, is_last: bool) -> None:
        """The grammar vouches for their form."""
        while self._call or (head := _CALL_HEAD.search(self._held)):
            is_new = not self._call
            if not self._call:
                assert head
                self._call = ToolCall(f"call_{secrets.token_hex(12)}", json.loads(head[1]))
                self._held, self.call_count = self._held[head.end() :], self.call_count + 1
            part = ToolCall(self._call.id, self._call.name, self._arguments())
            found.calls += [(self.call_count - 1, part)] if is_new or part.arguments else []
            if self._call:
                return

    def _arguments(self) -> str:
        """As far as they have come, but for the first half of an escape. At their end the call is closed."""
        opened = '"' * self._is_in_string
        text = opened + self._held
        end = len(text) - (len(text) - len(text.rstrip("\\"))) % 2
        self._is_in_string = False
        for piece in _JSON_PIECE.finditer(text, 0, end):
            self._is_in_string, self._depth = piece[1] == "", self._depth + {"{": 1, "}": -1}.get(piece[0], 0)
            if not self._depth:
                end, self._call = piece.end(), None
                break
        return self._release(end - len(opened))


_READERS: Mapping[str, Callable[[Splitter, Sections, bool], None]] = {
    "may reason": Splitter._read_opening,
    "reasoning": Splitter._read_reasoning,
    "answer": Splitter._read_answer,
    "calls": Splitter._read_calls,
}

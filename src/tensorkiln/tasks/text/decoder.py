"""What runs a decoder over sequences and keeps their keys and values, and the rule for reusing those."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from tensorkiln.backends import Backend
from tensorkiln.ir.program import Program
from tensorkiln.ir.types import Array
from tensorkiln.model.variants import Variants
from tensorkiln.system.deadlines import Deadline
from tensorkiln.tasks.opened import Opened
from tensorkiln.tasks.text.description import Description

PIECE_TOKENS = 256  # enough to use each weight many times, and few enough to bound the activations' memory
MOST_RUNNING, MOST_KEPT = 16, 32
"""The sequences in one pass, and the finished ones that are remembered."""
_COMPARED_TOKENS = 64


def compile_decoder(opened: Opened[Description], backend: Backend) -> Variants:
    def fit(program: Program) -> Program:
        from tensorkiln.tasks.text.interface import for_decoding  # imports the compiler

        return for_decoding(program, opened.description.head_size)

    return opened.compile(backend, ("decoder", opened.description.head_size), fit)


@dataclass(eq=False)
class Prompt:
    """What is asked of a decoder. The tokens go on with the reply."""

    tokens: list[int]
    length: int
    """Without the reply."""
    boundaries: Container[int] | None
    """The only tokens after which a part of another's text may be reused. No message can hold one."""
    reusable: int
    """So many of its first tokens need no logits."""
    is_finished: bool = False
    """Its reply grows no more."""

    def is_like(self, other: Prompt) -> bool:
        """Whatever their replies."""
        return self.length == other.length and self.tokens[: self.length] == other.tokens[: self.length]

    def shared_with(self, other: Prompt, computed: int) -> int:
        """How many tokens it may take over from another, of which so many have been computed.

        With boundaries, a text that is merely the beginning of the other is treated as any wrong guess at it. That
        holds whichever came first, since reuse also decides what the cache keeps.
        """
        most = min(computed, self.reusable)
        if other is self:
            return most
        count = _common_length(self.tokens, other.tokens)
        if self.boundaries is None:
            return min(count, most)
        if self.length == other.length <= count:
            return min(self.length, most)
        is_closed = count < len(self.tokens) and self.tokens[count] in self.boundaries
        if not (is_closed and other.is_finished and count == len(other.tokens) > other.length):
            while count and self.tokens[count - 1] not in self.boundaries:
                count -= 1
        return min(count, most)


def _common_length(first: list[int], second: list[int]) -> int:
    most, count = min(len(first), len(second)), 0
    while count < most and first[count : (end := count + _COMPARED_TOKENS)] == second[count:end]:
        count = end
    while count < most and first[count] == second[count]:
        count += 1
    return min(count, most)


@dataclass(eq=False)
class Cached:
    """The keys and values of a prompt's first tokens."""

    prompt: Prompt
    length: int = field(default=0, kw_only=True)


Kind = TypeVar("Kind", bound=Cached)


class Feed(NamedTuple, Generic[Kind]):
    sequence: Kind
    tokens: Sequence[int]
    wanted: int
    """So many of the last have their logits computed."""


class Decoder(ABC, Generic[Kind]):
    """For one thread at a time."""

    room: int
    """The tokens that its budget holds."""
    batches: bool
    """Whether a pass over several tokens costs little more than one over one."""
    long_after: int = 0
    """If not 0, a text that grows past so many tokens is computed again."""

    @abstractmethod
    def open(self, prompt: Prompt) -> Kind:
        """With the longest prefix that it may reuse."""

    @abstractmethod
    def close(self, sequence: Kind) -> None:
        """It is remembered until its memory is needed."""

    def note_prompt_end(self, sequence: Kind) -> None:
        """Its prompt has just been computed."""

    def reserve(self, sequence: Kind, count: int) -> bool:
        """Whether there is room for so many more tokens, without taking it from an open sequence."""
        return True

    @abstractmethod
    def run(self, feeds: Sequence[Feed[Kind]], deadline: Deadline | None = None) -> Array:
        """The wanted logits, a row each, which the next call may overwrite. A sequence may be shortened afterwards."""

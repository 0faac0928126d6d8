"""Takes a sound of any length through Whisper's windows.

A window ends in a pause, so that no word is cut and no timestamp has to be exact. No window is told what the last one
said, since a mistake would then repeat itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np

from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.system.deadlines import Deadline, check_deadline
from tensorkiln.tasks.speech.activity import TICKS_A_SECOND, Activity
from tensorkiln.tasks.speech.decoding import Attempt, Impression, Rules
from tensorkiln.tasks.speech.ports import RATE, TICK
from tensorkiln.tasks.speech.session import Session

_LEAD, _SLACK, _OMISSION = 15, 25, 50
"""In ticks: the quiet that is left before speech, how far off a timestamp may be, and the activity after the last one
that shows that Whisper has stopped early."""
_SHORTEST_SPLIT = 8 * TICKS_A_SECOND
_FALLBACK = (0.2, 0.4, 0.6, 0.8, 1.0)
_PHRASE, _MOST_TOKENS_A_SECOND = 4, 8


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    """In seconds."""
    text: str
    tokens: tuple[int, ...] = field(repr=False)
    logprob: float = field(repr=False)
    """The mean log-probability of its window's tokens."""
    no_speech: float = field(repr=False)
    """The model's chance that its window has no speech."""
    temperature: float = field(repr=False)


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str | None
    """As "en". None if none was given and nothing is said."""
    segments: list[Segment]
    duration: float
    """In seconds."""


@dataclass(frozen=True)
class Request:
    language: str | None
    task: str
    prompt: Sequence[int]
    is_timed: bool
    temperature: float
    deadline: Deadline | None = None


@dataclass
class _Span:
    start: int
    tokens: list[int]
    end: int | None = None


class Transcription:
    """Gives its segments as they are made."""

    def __init__(
        self,
        blocks: Iterator[Array],
        request: Request,
        rules: Rules,
        window: int,
        session: Callable[[], AbstractContextManager[Session]],
    ) -> None:
        """The blocks are at Whisper's rate, and the `window` is in ticks."""
        self._request, self._rules, self._window, self._session = request, rules, window, session
        self.language: str | None = request.language
        """Known from the first segment on."""
        self.seconds: float = 0.0
        """How far it has come."""
        self.is_over = False
        """Whether its last window is known to have been given."""
        self.windows = self._transcribe(blocks)
        """For the project's tools, in place of the segments one by one: those of each window, which may be none."""
        self._segments = itertools.chain.from_iterable(self.windows)

    def __iter__(self) -> Transcription:
        return self

    def __next__(self) -> Segment:
        return next(self._segments)

    def finish(self, earlier: Sequence[Segment] = ()) -> Transcript:
        """With the rest of the segments, after the `earlier` ones that have been taken."""
        segments = [*earlier, *self]
        return Transcript(self.text(segments).strip(), self.language, segments, self.seconds)

    def text(self, segments: Sequence[Segment]) -> str:
        """With the space that parts them from the text before, in a language that has one."""
        return self._rules.text([token for segment in segments for token in segment.tokens])

    def _transcribe(self, blocks: Iterator[Array]) -> Iterator[list[Segment]]:
        ahead, done = np.empty(0, FLOAT32), 0
        while True:
            while len(ahead) <= self._window * TICK and (block := next(blocks, None)) is not None:
                ahead = np.concatenate([ahead, block])
            if not len(ahead):
                return
            check_deadline(self._request.deadline)
            is_last, window = len(ahead) <= self._window * TICK, ahead[: self._window * TICK]
            segments, ticks = self._advance(window, done, is_last=is_last)
            done, ahead = done + min(ticks * TICK, len(ahead)), ahead[ticks * TICK :]
            self.seconds, self.is_over = done / RATE, is_last and not len(ahead)
            yield segments

    def _advance(self, samples: Array, done: int, *, is_last: bool) -> tuple[list[Segment], int]:
        """The segments at the beginning of these samples, and the ticks that are then dealt with."""
        activity = Activity(samples)
        if (first := activity.first(0, activity.length)) is None:
            return [], activity.length if is_last else activity.length - activity.length // 8
        if first > 2 * TICKS_A_SECOND + _LEAD and (done or not is_last):
            return [], first - _LEAD
        length = activity.length if is_last else activity.quietest(3 * activity.length // 4, activity.length)
        with self._session() as session:
            session.listen(samples[: length * TICK], self._request.deadline)
            impression = self._rules.judge(session, self._request.deadline)
            attempt = self._best_attempt(session, self.language or impression.language, length)
        spans, ticks = self._spans(attempt, activity, length)
        words, seconds_active = sum(len(span.tokens) for span in spans), activity.count(0, length) / TICKS_A_SECOND
        has_looped = attempt.temperature > self._request.temperature or attempt.is_cut
        if not spans or _is_invented(impression, attempt.logprob, words, seconds_active, has_looped=has_looped):
            return [], length
        if (attempt.is_cut or not attempt.is_complete) and ticks == length > _SHORTEST_SPLIT:
            shorter = activity.quietest(length // 3, 2 * length // 3)  # or the rest of the window would be lost
            return self._advance(samples[: shorter * TICK], done, is_last=True)
        self.language = self.language or impression.language

        def seconds(tick: int) -> float:
            return round((done + min(tick * TICK, len(samples))) / RATE, 3)

        facts = attempt.logprob, impression.no_speech, attempt.temperature
        return [
            Segment(seconds(span.start), seconds(span.end or ticks), text, tuple(span.tokens), *facts)
            for span in spans
            if (text := self._rules.text(span.tokens).strip())
        ], ticks

    def _best_attempt(self, session: Session, language: str, ticks: int) -> Attempt:
        request, failed = self._request, list[Attempt]()
        preamble = self._rules.preamble(request.prompt, language, request.task, is_timed=request.is_timed)
        for temperature in (request.temperature, *(each for each in _FALLBACK if each > request.temperature)):
            attempt = self._rules.decode(session, preamble, temperature, request.deadline)
            words = [token for token in attempt.tokens if token < self._rules.end]
            phrases = [tuple(words[start : start + _PHRASE]) for start in range(len(words) - _PHRASE + 1)]
            is_dense = not attempt.is_complete or len(words) > _MOST_TOKENS_A_SECOND * ticks / TICKS_A_SECOND
            if not is_dense or 2 * len(set(phrases)) >= len(phrases):  # people repeat themselves too, at their own pace
                return attempt
            failed.append(attempt)
        return _before_repeats(failed[0], self._rules.end)

    def _spans(self, attempt: Attempt, activity: Activity, length: int) -> tuple[list[_Span], int]:
        """Those that are kept, and the ticks that they deal with."""
        spans = [_Span(0, [])]
        for token in attempt.tokens:
            time = min(token - self._rules.first_time, length)
            if time < 0:
                spans[-1].tokens.append(token)
            elif spans[-1].tokens:
                spans[-1].end = time
                spans.append(_Span(time, []))
            else:
                spans[-1].start = time
        if not spans[-1].tokens or (spans[1:] and not attempt.is_complete):
            spans.pop()
        ticks, reached = length, spans[-1].end if spans else None
        if reached and reached > 2 * _SLACK and activity.count(reached + _SLACK, length) > _OMISSION:
            spans[-1].end = ticks = activity.quietest(reached - _SLACK, reached + _SLACK, 7)
        kept = []
        for span in spans:
            end = span.end or ticks
            if span.start < ticks and activity.count(span.start - _SLACK, end + _SLACK):
                first = activity.first(span.start, end) or 0
                span.start = first - _LEAD if first > span.start + TICKS_A_SECOND else span.start
                kept.append(span)
        return kept, ticks


def _is_invented(impression: Impression, logprob: float, tokens: int, seconds: float, *, has_looped: bool) -> bool:
    """Whether the text is of clicks, gusts or music. No one sign will do: hard speech shows each of them too."""
    no_speech, _, certainty = impression
    if no_speech > 0.6 and (logprob < -1 or tokens < 8 or (certainty or 1) < 0.5):
        return True
    is_poor = logprob < -1.25 or has_looped or (logprob < -0.8 and tokens < 2 * seconds)
    return is_poor and no_speech > 0.15 and (certainty or 0) < 0.8


def _before_repeats(attempt: Attempt, end: int) -> Attempt:
    """Up to where it begins a phrase for the second time."""
    places, seen = [place for place, token in enumerate(attempt.tokens) if token < end], set[tuple[int, ...]]()
    for start, place in enumerate(places):
        if (phrase := tuple(attempt.tokens[each] for each in places[start : start + _PHRASE])) in seen:
            return replace(attempt, tokens=attempt.tokens[:place], is_complete=True, is_cut=True)
        seen.add(phrase)
    return attempt

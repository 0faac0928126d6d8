"""Continuous batching: the replies under way share each pass, and prompts are read in pieces between their steps.

There is no thread of its own. Whoever needs a token runs the next pass, for every reply that is not too far ahead of
its reader.
"""

from __future__ import annotations

import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from tensorkiln.errors import CancelledError, Error
from tensorkiln.ir.types import Array
from tensorkiln.ops.paged import PAGE
from tensorkiln.system.deadlines import Deadline
from tensorkiln.tasks.text.decoder import MOST_RUNNING, PIECE_TOKENS, Cached, Decoder, Feed, Prompt
from tensorkiln.tasks.text.drafts import Drafter

_MOST_UNREAD = 16
_SHORT_PIECE_TOKENS = 64  # while other replies wait for the pass, or where each token has logits


class Job(ABC):
    """One reply, as the scheduler sees it."""

    def __init__(self, prompt: Prompt, longest: int, *, speculates: bool) -> None:
        """`longest` counts the prompt too."""
        self.prompt, self.longest, self.drafter = prompt, longest, Drafter() if speculates else None
        self.sequence: Cached | None = None
        self.unread: deque[Any] = deque()
        self.is_over = False
        """Any thread may set it, to give the rest up."""
        self.cached_tokens, self.prompt_seconds, self.decode_seconds = 0, 0.0, 0.0

    @abstractmethod
    def take(self, logits: Array) -> None:
        """Those that follow its `reusable` tokens and one more. It counts that one, and may add the next."""

    def fail(self, error: BaseException) -> None:
        self.unread.append(error)
        self.is_over = True


class Scheduler:
    def __init__(self, make_decoder: Callable[[], Decoder[Any]]) -> None:
        self._make_decoder, self.decoder = make_decoder, make_decoder()
        self._jobs: list[Job] = []
        """The oldest first."""
        self._arrivals: deque[Job] = deque()
        self._changed, self._is_busy, self._process = threading.Condition(), False, os.getpid()

    def submit(self, job: Job) -> None:
        self._arrivals.append(job)

    def advance(self, unless: Callable[[], object] = bool) -> None:
        """Runs one pass, or waits until another thread's has ended."""
        if self._process != os.getpid():
            self._start_after_fork()
        with self._changed:
            if self._is_busy or unless():
                self._changed.wait(None if self._is_busy and not unless() else 0)
                return
            self._is_busy = True
        try:
            self._pass()
        except BaseException:  # as by Ctrl-C, at any line
            self._forget_cache()
            raise
        finally:
            with self._changed:
                self._is_busy = False
                self._changed.notify_all()

    def _start_after_fork(self) -> None:
        if self._is_busy:
            self._forget_cache()
        self._changed, self._is_busy, self._process = threading.Condition(), False, os.getpid()

    def _forget_cache(self) -> None:
        self.decoder = self._make_decoder()
        for job in self._jobs:
            job.sequence = None

    def _suspend(self, job: Job) -> None:
        if sequence := job.sequence:
            job.sequence = None
            self.decoder.close(sequence)

    def _pass(self) -> None:
        while self._arrivals:
            self._jobs.append(self._arrivals.popleft())
        for job in [job for job in self._jobs if job.is_over]:
            self._suspend(job)
            self._jobs.remove(job)
        if feeds := self._plan(self._admitted([job for job in self._jobs if len(job.unread) < _MOST_UNREAD])):
            self._run(feeds)

    def _admitted(self, jobs: list[Job]) -> list[Job]:
        """Those that have a sequence. Others get one in the order of their arrival, as far as there is room."""
        running = [job for job in jobs if job.sequence]
        for job in jobs if len(running) < len(jobs) else ():
            prompt = job.prompt
            if job.sequence or any(self._will_share(prompt, other) for other in running):
                continue
            needed = sum(len(each.prompt.tokens) + 2 * PAGE for each in (*running, job))
            if running and (len(running) >= MOST_RUNNING or needed > self.decoder.room):
                break
            job.sequence = self.decoder.open(prompt)
            job.cached_tokens = job.cached_tokens if job.prompt_seconds else job.sequence.length
            running.append(job)
        return running

    def _will_share(self, prompt: Prompt, other: Job) -> bool:
        """Whether it is worth waiting for the other's prompt to be read."""
        assert other.sequence
        length = other.prompt.length
        return self.decoder.batches and prompt.shared_with(other.prompt, length) > other.sequence.length + PAGE // 4

    def _plan(self, running: list[Job]) -> dict[Job, Feed[Any]]:
        """Those with the fewest tokens to read come first."""

        def left(job: Job) -> int:
            return len(job.prompt.tokens) - (job.sequence.length if job.sequence else 0)

        feeds: dict[Job, Feed[Any]] = {}
        room = _SHORT_PIECE_TOKENS if len(running) > 1 and 1 in map(left, running) else PIECE_TOKENS
        for job in sorted(running, key=left):
            if not (sequence := job.sequence) or (left(job) > 1 and room < 1):
                continue
            prompt, start = job.prompt, sequence.length
            stop = min(start + max(room, 1), len(prompt.tokens), max(prompt.reusable, start) + _SHORT_PIECE_TOKENS)
            tokens = prompt.tokens[start:stop] + (self._draft(job) if len(running) == left(job) == 1 else [])
            room -= len(tokens) if left(job) > 1 else 0
            while not (has_room := self.decoder.reserve(sequence, len(tokens))) and (
                victim := self._victim(job, feeds)
            ):
                self._suspend(victim)
            if has_room:
                feeds[job] = Feed(sequence, tokens, min(max(start + len(tokens) - prompt.reusable, 0), len(tokens)))
            else:
                self._suspend(job)
        return feeds

    def _draft(self, job: Job) -> list[int]:
        length, long_after = len(job.prompt.tokens), self.decoder.long_after
        most = (min(job.longest - 1, long_after) if length <= long_after else job.longest - 1) - length
        may_draft = self.decoder.batches and length > job.prompt.length
        return job.drafter.draft(job.prompt.tokens, most) if job.drafter and may_draft else []

    def _victim(self, job: Job, planned: dict[Job, Feed[Any]]) -> Job | None:
        """One whose reader is behind, or else the youngest. What it loses is computed again, with the same bits."""
        others = [
            other for other in reversed(self._jobs) if other.sequence and other is not job and other not in planned
        ]
        return max(others, key=lambda other: len(other.unread) >= _MOST_UNREAD, default=None)

    def _run(self, feeds: dict[Job, Feed[Any]]) -> None:
        began, starts = time.perf_counter(), [feed.sequence.length for feed in feeds.values()]
        try:
            deadline = Deadline(is_cancelled=lambda: all(job.is_over for job in feeds))
            rows = iter(self.decoder.run(list(feeds.values()), deadline))
        except Error as error:
            for (job, feed), start in zip(feeds.items(), starts, strict=True):
                feed.sequence.length = start
                if len(feeds) > 1:  # one reply's fault is not to be the others'
                    self._run({job: feed})
                elif not isinstance(error, CancelledError):
                    job.fail(error)
            return
        for job, feed in feeds.items():
            self._deliver(job, feed, [next(rows) for _ in range(feed.wanted)], began)

    def _deliver(self, job: Job, feed: Feed[Any], rows: list[Array], began: float) -> None:
        """Each token is chosen as it would be without a draft, so speculation changes no reply."""
        prompt, sequence = job.prompt, feed.sequence
        known, start = len(prompt.tokens), sequence.length - len(feed.tokens)
        if start < prompt.length == sequence.length:
            self.decoder.note_prompt_end(sequence)
        for position, row in enumerate(rows, sequence.length - len(rows)):
            if job.is_over or prompt.tokens[position] != feed.tokens[position - start]:
                break
            try:
                job.take(row)
            except Error as error:
                job.fail(error)
        if job.drafter and sequence.length > known:
            job.drafter.note(sequence.length - known, len(prompt.tokens) - known - 1)
        sequence.length = min(sequence.length, max(len(prompt.tokens) - 1, 0))
        if known == prompt.length:
            job.prompt_seconds += time.perf_counter() - began
        else:
            job.decode_seconds += time.perf_counter() - began
        if job.is_over or known <= self.decoder.long_after < len(prompt.tokens):
            self._suspend(job)

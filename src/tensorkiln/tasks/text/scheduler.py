"""Continuous batching: the replies under way share each pass, and prompts are read in pieces between their steps.

There is no thread of its own. Whoever needs a token runs the next pass, for every reply that is not too far ahead of
its reader.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import Any

from tensorkiln.errors import CancelledError, Error
from tensorkiln.ir.types import Array
from tensorkiln.ops.paged import PAGE
from tensorkiln.system.deadlines import Deadline
from tensorkiln.tasks.text.decoder import MOST_RUNNING, PIECE_TOKENS, Cached, Decoder, Feed, Prompt
from tensorkiln.tasks.text.drafts import Drafter

_MOST_UNREAD = 16
_LEAST_PIECE_TOKENS = 16  # for the oldest prompt, or shorter ones could pass it for ever
_MOST_WAITED_SECONDS = 0.1  # Ctrl-C may keep the end of a pass from being announced
_SHORT_PIECE_TOKENS = 64  # while other replies wait for the pass, or where each token has logits


class Job(ABC):
    """One reply, as the scheduler sees it."""

    def __init__(self, prompt: Prompt, longest: int, *, speculates: bool, is_paced: bool) -> None:
        """`longest` counts the prompt too. One that `is_paced` waits for its reader."""
        self.prompt, self.longest, self.drafter = prompt, longest, Drafter() if speculates else None
        self._is_paced = is_paced
        self.sequence: Cached | None = None
        self.unread: deque[Any] = deque()
        self.is_over = False
        """Any thread may set it, to give the rest up."""
        self.cached_tokens, self.prompt_seconds, self.decode_seconds = 0, 0.0, 0.0

    @property
    def is_ahead(self) -> bool:
        return self._is_paced and len(self.unread) >= _MOST_UNREAD

    @property
    def tokens_left(self) -> int:
        """To be computed before it gets its next token."""
        return len(self.prompt.tokens) - (self.sequence.length if self.sequence else 0)

    @abstractmethod
    def take(self, logits: Array) -> None:
        """Those that follow its `reusable` tokens and one more. It counts that one, and may add the next."""

    def fail(self, error: BaseException) -> None:
        self.unread.append(error)
        self.is_over = True


class Scheduler:
    def __init__(self, make_decoder: Callable[[], Decoder[Any]]) -> None:
        self._make_decoder, self.decoder = make_decoder, make_decoder()
        self._jobs: dict[Job, None] = {}
        """The oldest first. Any thread may add to them."""
        self._passing, self._passed, self._process = threading.Lock(), threading.Condition(), os.getpid()
        self._is_torn = False
        """A pass may be cut off at any line, by Ctrl-C or in the child of a fork. The next one mends that."""
        self._taking: Job | None = None

    def submit(self, jobs: Iterable[Job]) -> None:
        """One that it has already keeps its place."""
        self._jobs.update(dict.fromkeys(jobs))

    def advance(self, unless: Callable[[], object] = lambda: False) -> None:
        """Runs one pass, or waits for another thread's. Waiting for the lock could last for many, as it is not fair."""
        if self._process != os.getpid():
            self._passing, self._passed, self._process = threading.Lock(), threading.Condition(), os.getpid()
        with self._passed:
            if unless():
                return
            if self._passing.locked():
                self._passed.wait(_MOST_WAITED_SECONDS)
                return
        with self._passing:
            if self._is_torn:
                self._mend()
            self._is_torn = True
            self._pass()
            self._is_torn = False
        with self._passed:
            self._passed.notify_all()

    def _mend(self) -> None:
        if self._taking:
            self._taking.fail(Error("the reply was interrupted while a token was being chosen"))
        self.decoder, self._taking = self._make_decoder(), None
        for job in self._jobs.copy():
            job.sequence = None

    def _suspend(self, job: Job) -> None:
        if sequence := job.sequence:
            job.sequence, job.prompt.is_finished = None, job.is_over
            self.decoder.close(sequence)

    def _pass(self) -> None:
        jobs = []
        for job in self._jobs.copy():
            if job.is_over:
                self._suspend(job)
                del self._jobs[job]
            elif not job.is_ahead:
                jobs.append(job)
        if feeds := self._plan(self._admitted(jobs)):
            self._run(feeds)

    def _admitted(self, jobs: list[Job]) -> list[Job]:
        """Those that have a sequence. Others get one in the order of their arrival, as far as there is room."""
        running = [job for job in jobs if job.sequence]
        for job in [job for job in jobs if not job.sequence]:
            if len(running) >= MOST_RUNNING:
                break
            if any(self._will_share(job.prompt, other) for other in running):
                continue
            if running and not self._has_room_for([each.prompt for each in (*running, job)]):
                break
            job.sequence = self.decoder.open(job.prompt)
            job.cached_tokens = job.cached_tokens if job.prompt_seconds else job.sequence.length
            running.append(job)
        return running

    def _has_room_for(self, prompts: list[Prompt]) -> bool:
        """An estimate, in which only neighbours share, as the replies to one prompt do."""
        pairs = itertools.pairwise(prompts) if self.decoder.batches else ()
        shared = sum(second.shared_with(first, first.length) for first, second in pairs)
        return sum(len(prompt.tokens) + 2 * PAGE for prompt in prompts) - shared <= self.decoder.room

    def _will_share(self, prompt: Prompt, other: Job) -> bool:
        """Whether it is worth waiting for the other's prompt to be read."""
        assert other.sequence
        length = other.prompt.length
        return self.decoder.batches and prompt.shared_with(other.prompt, length) > other.sequence.length + PAGE // 4

    def _plan(self, running: list[Job]) -> dict[Job, Feed[Any]]:
        """Those with the fewest tokens to read come first."""
        feeds: dict[Job, Feed[Any]] = {}
        room = _SHORT_PIECE_TOKENS if any(job.tokens_left == 1 for job in running) else PIECE_TOKENS
        oldest = next((job for job in running if job.tokens_left > 1), None)
        for job in sorted(running, key=lambda job: job.tokens_left):
            is_step = job.tokens_left == 1
            most = 1 if is_step else max(room, _LEAST_PIECE_TOKENS if job is oldest else 0)
            if not (sequence := job.sequence) or not most:
                continue
            prompt, start = job.prompt, sequence.length
            tokens = prompt.tokens[start : min(start + most, prompt.reusable + _SHORT_PIECE_TOKENS)]
            tokens += self._draft(job) if is_step and len(running) == 1 else []
            room -= 0 if is_step else len(tokens)
            if self._make_room(job, len(tokens), feeds):
                feeds[job] = Feed(sequence, tokens, max(start + len(tokens) - prompt.reusable, 0))
        return feeds

    def _draft(self, job: Job) -> list[int]:
        length, long_after = len(job.prompt.tokens), self.decoder.long_after
        most = (min(job.longest - 1, long_after) if length <= long_after else job.longest - 1) - length
        may_draft = self.decoder.batches and length > job.prompt.length
        return job.drafter.draft(job.prompt.tokens, most) if job.drafter and may_draft else []

    def _make_room(self, job: Job, count: int, planned: Container[Job]) -> bool:
        """Suspends those whose readers are behind, then the youngest, and at last this one.

        What they lose is computed again, with the same bits.
        """
        while job.sequence and not self.decoder.reserve(job.sequence, count):
            others = [each for each in reversed(self._jobs.copy()) if each.sequence and each not in planned]
            self._suspend(max(others, key=lambda each: (each is not job, each.is_ahead)))
        return job.sequence is not None

    def _run(self, feeds: dict[Job, Feed[Any]]) -> None:
        began, starts = time.perf_counter(), [feed.sequence.length for feed in feeds.values()]
        try:
            deadline = Deadline(is_cancelled=lambda: all(job.is_over for job in feeds))
            rows = iter(self.decoder.run(list(feeds.values()), deadline))
        except (Error, KeyboardInterrupt) as error:
            for feed, start in zip(feeds.values(), starts, strict=True):
                feed.sequence.length = start
            if isinstance(error, KeyboardInterrupt):  # nearly all come here, and a chat is to keep its cache
                self._is_torn = False
                raise
            for job, feed in feeds.items():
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
            self._taking = job
            try:
                job.take(row)
            except Exception as error:  # for its own reader, whoever runs the pass
                job.fail(error)
            self._taking = None
        if job.drafter and sequence.length > known:
            job.drafter.note(sequence.length - known, len(prompt.tokens) - known - 1)
        sequence.length = min(sequence.length, len(prompt.tokens) - 1)
        if known == prompt.length:
            job.prompt_seconds += time.perf_counter() - began
        else:
            job.decode_seconds += time.perf_counter() - began
        if job.is_over or known <= self.decoder.long_after < len(prompt.tokens):
            self._suspend(job)

"""Runs the texts of an embedder's or a reranker's requests in shared passes, on a thread of its own."""

from __future__ import annotations

import asyncio
import functools
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.system.deadlines import Deadline, check_deadline
from tensorkiln.tasks.embedding.models import Encoder
from tensorkiln.tasks.embedding.passes import PASS_TOKENS
from tensorkiln.tasks.embedding.texts import Encoded
from tensorkiln.tools.serve.metrics import Metrics
from tensorkiln.tools.serve.outcomes import deliver, outcome_of

_CHUNK_TEXTS, _CHUNK_CHARACTERS = 64, 1 << 14
_PASS_CHARACTERS = 1 << 17  # a text of few tokens can still be long to read
_EXPORT_PASSES = 4  # an export needs more at a time, to find texts of one length


class Results(NamedTuple):
    rows: Array
    tokens: int
    are_cut: list[bool]


@dataclass(eq=False)
class _Request:
    texts: Sequence[str]
    prompt: str
    query: str | None
    answer: asyncio.Future[Results]
    rows: Array
    ready: deque[Encoded] = field(default_factory=deque)
    """Tokenised, and in no pass yet."""
    are_cut: list[bool] = field(default_factory=list)
    """Of those that have been tokenised."""
    tokens: int = 0
    done: int = 0


_Shares = dict[_Request, list[Encoded]]


class EncoderRunner:
    """No request waits for company. They give a pass a text each in turn, so a large one holds up no small one."""

    def __init__(self, name: str, encoder: Encoder, metrics: Metrics, most_requests: int, timeout: float) -> None:
        """`most_requests` and `timeout`, in seconds, are for each pass."""
        self._encoder, self._most_requests, self._timeout = encoder, most_requests, timeout
        self._room = PASS_TOKENS * (1 if encoder.passes.is_packed else _EXPORT_PASSES)
        self._run_seconds, self._batch_requests = metrics.run_seconds.labels(name), metrics.batch_requests.labels(name)
        self._cut_texts = metrics.cut_texts.labels(name)
        self._waiting, self._changed, self._is_closed = deque[_Request](), threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="tensorkiln", daemon=True)
        self._thread.start()

    async def run(self, texts: Sequence[str], prompt: str, query: str | None) -> Results:
        """Cancelling it drops the texts that are left."""
        rows = np.empty((len(texts), self._encoder.passes.width), FLOAT32)
        if not texts:
            return Results(rows, 0, [])
        self._enqueue(request := _Request(texts, prompt, query, asyncio.Future(), rows))
        try:
            return await request.answer
        finally:
            with self._changed:
                if request in self._waiting:
                    self._waiting.remove(request)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _enqueue(self, request: _Request) -> None:
        with self._changed:
            self._waiting.append(request)
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed:
                return
            self._run_pass()

    def _run_pass(self) -> None:
        """A failure cannot be laid to one request until each has run alone."""
        shares = self._take()
        is_done = len(shares) > 1 and outcome_of(functools.partial(self._run, shares)) is None
        for request, texts in shares.items():
            error = None if is_done else outcome_of(functools.partial(self._run, {request: texts}))
            if error or request.done == len(request.rows):
                self._end(request, error)
            else:
                self._enqueue(request)  # behind those that came during the pass

    def _take(self) -> _Shares:
        shares: _Shares = {}
        turns, tokens, characters = deque[_Request](), 0, 0
        while tokens < self._room and characters < _PASS_CHARACTERS:
            with self._changed:
                if self._waiting and len(shares) < self._most_requests:
                    turns.appendleft(self._waiting.popleft())
            if not turns:
                break
            if (request := turns.popleft()).answer.cancelled():
                continue
            if not request.ready:
                if isinstance(read := outcome_of(functools.partial(self._tokenize, request)), Exception):
                    shares.pop(request, None)
                    self._end(request, read)
                    continue
                characters += read
            shares.setdefault(request, []).append(text := request.ready.popleft())
            tokens += len(text.tokens)
            if request.ready or len(request.are_cut) < len(request.rows):
                turns.append(request)
        return shares

    def _tokenize(self, request: _Request) -> int:
        """The next few texts. Gives their characters."""
        first, chunk, characters = len(request.are_cut), [], 0
        for text in request.texts[first : first + _CHUNK_TEXTS]:
            chunk.append(text)
            characters += len(request.prompt) + len(request.query or "") + len(text)
            if characters > _CHUNK_CHARACTERS:
                break
        request.ready += self._encoder.tokenize(chunk, request.prompt, request.query, first)
        request.are_cut += [text.is_cut for text in request.ready]
        request.tokens += sum(len(text.tokens) for text in request.ready)
        return characters

    def _run(self, shares: _Shares) -> None:
        def is_unwanted() -> bool:
            return self._is_closed or all(request.answer.cancelled() for request in shares)

        with self._run_seconds.time():
            deadline = Deadline(time.monotonic() + self._timeout, is_unwanted)
            check_deadline(deadline)
            rows = self._encoder.passes.run([text for texts in shares.values() for text in texts], deadline)
        self._batch_requests.observe(len(shares))
        if not np.isfinite(rows).all():
            raise ModelError("the model's results are not finite: its weights are damaged")
        for request, texts in shares.items():
            request.rows[request.done : request.done + len(texts)], rows = rows[: len(texts)], rows[len(texts) :]
            request.done += len(texts)

    def _end(self, request: _Request, error: Exception | None) -> None:
        self._cut_texts.inc(sum(request.are_cut))
        deliver([request.answer], [error or Results(request.rows, request.tokens, request.are_cut)])

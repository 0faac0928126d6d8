"""Runs one model's requests in the order of their arrival, off the event loop."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tensorkiln.ir.program import ENTROPY_STATE, fresh_entropy
from tensorkiln.model.feeds import FeedChecker
from tensorkiln.model.model import Model
from tensorkiln.model.state import State, arrays_of
from tensorkiln.tools.serve.batching import Arrays, Batching
from tensorkiln.tools.serve.metrics import Metrics
from tensorkiln.tools.serve.outcomes import deliver, outcome_of


@dataclass(eq=False)
class _Request:
    feeds: Arrays
    state: State | None
    answer: asyncio.Future[Arrays]
    kind: Hashable
    rows: int
    """0 for a request that runs alone."""


class Runner:
    """No request waits for company: a batch is made of those that arrived during the run before it."""

    def __init__(
        self,
        name: str,
        model: Model,
        batching: Batching | None,
        metrics: Metrics,
        workers: int,
        timeout: float = math.inf,
    ) -> None:
        """`timeout` is in seconds, for each run."""
        self._timeout, self._is_closed = timeout, False
        self.name, self.model, self._batching = name, model, batching
        self._feeds = FeedChecker(model.inputs)
        self._run_seconds, self._batch_requests = metrics.run_seconds.labels(name), metrics.batch_requests.labels(name)
        self._waiting: list[_Request] = []
        self._lock = threading.Lock()
        self._workers, self._idle = ThreadPoolExecutor(workers, "tensorkiln"), workers

    def new_state(self) -> State:
        """With random numbers of its own, where the model has no seed."""
        state = self.model.new_state()
        arrays_of(state)[ENTROPY_STATE] = fresh_entropy()
        return state

    def run(self, feeds: Arrays, state: State | None = None) -> asyncio.Future[Arrays]:
        """Without a `state`, the run starts from a new one. Cancelling the future drops the request or ends its run."""
        self._feeds.accept(feeds)
        kind, rows = self._batching.classify(feeds) if self._batching else (None, 0)
        request = _Request(feeds, state, asyncio.get_running_loop().create_future(), kind, rows)
        with self._lock:
            self._waiting.append(request)
            if self._idle:
                self._idle -= 1
                self._workers.submit(self._work)
        request.answer.add_done_callback(self._forget_if_cancelled)
        return request.answer

    def _forget_if_cancelled(self, answer: asyncio.Future[Arrays]) -> None:
        if answer.cancelled():
            with self._lock:
                self._waiting = [request for request in self._waiting if request.answer is not answer]

    def close(self) -> None:
        """Drops what is waiting, and ends what is running."""
        self._is_closed = True
        with self._lock:
            self._waiting.clear()
        self._workers.shutdown()

    def _work(self) -> None:
        while requests := self._take():
            if len(requests) == 1 or not self._run_together(requests):
                for request in requests:
                    self._run_alone(request)

    def _take(self) -> list[_Request]:
        with self._lock:
            if not self._waiting:
                self._idle += 1
                return []
            first = self._waiting.pop(0)
            taken, rows = [first], first.rows
            if self._batching and rows:
                for request in self._waiting:
                    if request.kind == first.kind and self._batching.allows(first.kind, rows + request.rows):
                        taken.append(request)
                        rows += request.rows
                for request in taken[1:]:
                    self._waiting.remove(request)
            return taken

    def _run_together(self, requests: Sequence[_Request]) -> bool:
        """Whether they were answered. A failure cannot be laid to one of them until each has run alone."""
        assert self._batching
        try:
            results = self._run(self._batching.join([request.feeds for request in requests]), None, requests)
            answers = self._batching.split(results, [request.rows for request in requests])
        except Exception:
            return False
        deliver([request.answer for request in requests], answers)
        return True

    def _run_alone(self, request: _Request) -> None:
        deliver([request.answer], [outcome_of(lambda: self._run(request.feeds, request.state, [request]))])

    def _run(self, feeds: Arrays, state: State | None, requests: Sequence[_Request]) -> Arrays:
        if state is None and not self._batching:  # a model that is batched has no state
            state = self.new_state()

        def is_unwanted() -> bool:
            return self._is_closed or all(request.answer.cancelled() for request in requests)

        with self._run_seconds.time():
            results = self.model.run(feeds, state, timeout=self._timeout, cancelled=is_unwanted)
        self._batch_requests.observe(len(requests))
        return results

"""Computes one language model's replies together, on a thread of its own."""

from __future__ import annotations

import asyncio
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tensorkiln.tools.serve.chat_messages import Asked
from tensorkiln.tools.serve.metrics import Metrics

if TYPE_CHECKING:
    from tensorkiln.tasks.text.model import LanguageModel
    from tensorkiln.tasks.text.replies import Reply, Step

    Steps = list[tuple[int, Step]]
    """Each with the number of its reply."""


@dataclass
class _Work:
    replies: Sequence[Reply]
    streams: bool
    deliver: Callable[[Steps | Exception | None], object]
    """None ends it."""
    began: float = field(default_factory=time.perf_counter)
    is_dropped: bool = False


class Replier:
    def __init__(self, name: str, model: LanguageModel, metrics: Metrics) -> None:
        self.name, self.model = name, model
        self._run_seconds, self._tokens = metrics.run_seconds.labels(name), metrics.generated_tokens.labels(name)
        self._arrivals = queue.SimpleQueue[_Work | None]()
        self._thread = threading.Thread(target=self._work, name="tensorkiln", daemon=True)
        self._thread.start()

    async def accept(self, asked: Asked) -> list[Reply]:
        """Checks and tokenises the request, without waiting for a pass."""

        def replies() -> list[Reply]:
            options = {"whole_messages": True, **asked.options}
            return [reply for prompt in asked.prompts for reply in self.model.generate(prompt, **options)]

        return await asyncio.to_thread(replies)

    async def compute(self, replies: Sequence[Reply], *, streams: bool) -> AsyncGenerator[Steps, None]:
        """Their steps, or none if they are not to stream. Closing it stops the work within a pass.

        The thread never waits for the reader, so that a slow client holds up no other.
        """
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue["Steps | Exception | None"]()
        work = _Work(replies, streams, lambda news: loop.call_soon_threadsafe(inbox.put_nowait, news))
        self._arrivals.put(work)
        try:
            while (news := await inbox.get()) is not None:
                if isinstance(news, Exception):
                    raise news
                yield news
        finally:
            work.is_dropped = True
            for reply in replies:
                reply.close()

    def _work(self) -> None:
        active: list[_Work] = []
        while True:
            while not active or not self._arrivals.empty():
                if (work := self._arrivals.get()) is None:
                    return
                active.append(work)
            active = [work for work in active if self._report(work)]
            try:
                self.model.advance()
            except Exception as error:  # a fault of ours, which each request reports
                active, failed = [], active
                for work in failed:
                    self._end(work, error)

    def _report(self, work: _Work) -> bool:
        """Whether it goes on."""
        try:
            steps = [(index, step) for index, reply in enumerate(work.replies) for step in reply.steps(waits=False)]
        except Exception as error:
            self._end(work, error)
            return False
        if steps and work.streams and not work.is_dropped:
            work.deliver(steps)
        if is_over := work.is_dropped or all(reply.finish_reason for reply in work.replies):
            self._end(work, None)
        return not is_over

    def _end(self, work: _Work, error: Exception | None) -> None:
        self._run_seconds.observe(time.perf_counter() - work.began)
        self._tokens.inc(sum(len(reply.tokens) for reply in work.replies))
        if not work.is_dropped:
            work.deliver(error)

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

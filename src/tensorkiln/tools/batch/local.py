"""Tasks run by threads of this process."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from tensorkiln.system.deadlines import Deadline
from tensorkiln.tools.batch.items import Reader
from tensorkiln.tools.batch.listing import Task
from tensorkiln.tools.batch.rows import Layout
from tensorkiln.tools.batch.work import Done, Work, run_task

_TASKS_A_THREAD = 2


def run_here(
    tasks: Iterable[Task], reader: Reader, work: Work, layout: Layout, threads: int
) -> Generator[Done, None, None]:
    """In the order of the tasks. Items side by side keep the cores busy through decoding too."""
    running: deque[Future[Done]] = deque()
    pool, stopped = ThreadPoolExecutor(threads), threading.Event()
    deadline = Deadline(is_cancelled=stopped.is_set)
    try:
        for task in tasks:
            running.append(pool.submit(run_task, work, reader.read(task), layout, deadline))
            if len(running) >= threads * _TASKS_A_THREAD:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        stopped.set()  # a recording under way may take hours
        pool.shutdown(cancel_futures=True)

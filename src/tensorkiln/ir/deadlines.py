"""When a run must end. A deadline is a reading of `time.monotonic`, or None for no limit."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tensorkiln.errors import DeadlineError

_interpreting: ContextVar[float | None] = ContextVar("deadline", default=None)


def check_deadline(deadline: float | None) -> None:
    if deadline is not None and time.monotonic() >= deadline:
        raise DeadlineError("the run did not finish within its timeout")


@contextmanager
def holding(lock: threading.Lock, deadline: float | None) -> Iterator[None]:
    while not lock.acquire(timeout=-1 if deadline is None else max(deadline - time.monotonic(), 0)):
        check_deadline(deadline)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def interpreting_until(deadline: float | None) -> Iterator[None]:
    """Limits the graphs that this thread runs by their NumPy meanings."""
    outer = _interpreting.set(deadline)
    try:
        yield
    finally:
        _interpreting.reset(outer)


def check_interpreter_deadline() -> None:
    check_deadline(_interpreting.get())

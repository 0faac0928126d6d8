"""Tells how far a long call has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

Progress: TypeAlias = bool | Callable[[int], object] | None
"""Whether to draw a bar, or what to call with the count so far. None draws one on a terminal, after a moment."""
_MOMENT_SECONDS = 2.0


@contextmanager
def reporting(progress: Progress, noun: str, total: int | None) -> Iterator[Callable[[int], object]]:
    if callable(progress):
        yield progress
        return
    is_drawn = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    due, bars = time.monotonic() + (0 if progress else _MOMENT_SECONDS), list[Any]()

    def report(count: int) -> None:
        if not is_drawn or time.monotonic() < due:
            return
        if not bars:
            from tqdm.auto import tqdm

            bars.append(stack.enter_context(tqdm(total=total, initial=count, unit=f" {noun}", leave=bool(progress))))
        bars[0].update(count - bars[0].n)

    with ExitStack() as stack:
        yield report

"""Everything that the commands print goes through here, since a model's names may hold any character."""

import json
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from tensorkiln.ir.printer import printable

_MOMENT_SECONDS = 0.5
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def show(text: str) -> None:
    print(_printable_lines(text))


def show_piece(text: str, stream: TextIO | None = None) -> None:
    """A pipe gets the text as it is. A terminal would obey its control characters."""
    shown = _CONTROLS.sub(lambda match: printable(match[0]), text) if (stream or sys.stdout).isatty() else text
    print(shown, end="", flush=True, file=stream)


def show_error(message: str) -> None:
    sys.stdout.flush()
    print(f"error: {_printable_lines(message)}", file=sys.stderr)


def show_warning(message: Warning | str, *_: object) -> None:
    """Stands in for `warnings.showwarning`, without the place in the source."""
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def show_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def show_table(rows: Sequence[Sequence[str]], heading: str = "") -> None:
    """Aligned columns. Nothing is cut or wrapped, so that a long name can be copied."""
    if heading:
        show(heading)
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print(("  " if heading else "") + "  ".join(cells).rstrip())


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """A spinner with the elapsed time, on a terminal only, once the work has taken more than a moment."""
    if not sys.stderr.isatty():
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    display.add_task(printable(activity), total=None)
    delay = threading.Timer(_MOMENT_SECONDS, display.start)
    delay.start()
    try:
        yield
    finally:
        delay.cancel()
        delay.join()
        if display.live.is_started:
            display.stop()


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None] | None]:
    """What to call with an activity, how much of it is done, and its total. On a terminal only."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:

        def advance(activity: str, done: int, total: int) -> None:
            wanted = printable(activity), total or None
            if [(task.description, task.total) for task in display.tasks] != [wanted]:
                for task in display.task_ids:
                    display.remove_task(task)
                display.add_task(wanted[0], total=wanted[1])
            display.update(display.task_ids[0], completed=done)

        yield advance

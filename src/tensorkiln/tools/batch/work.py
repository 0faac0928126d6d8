"""What is done to a job's items. Each kind of model has its `Work`, and the rest of a job is the same for all."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, ParamSpec, TypeVar

import pyarrow as pa

from tensorkiln.errors import Error, InputError
from tensorkiln.ir.program import Port
from tensorkiln.system.deadlines import Deadline
from tensorkiln.tables.records import storable
from tensorkiln.tools.batch.columns import Columns
from tensorkiln.tools.batch.items import Item, Piece
from tensorkiln.tools.batch.listing import InputFile
from tensorkiln.tools.batch.rows import Column, Layout, Outcome

FEWEST_TASKS = 64
"""Of a job whose items allow it, so that all threads stay busy to its end."""

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Answer(NamedTuple):
    outputs: Mapping[str, Any]
    """By column."""
    remark: str | None = None
    """What a warning says after the count of such items."""


@dataclass(frozen=True)
class Pending:
    """The items that a run is to do."""

    count: int
    items: Iterator[Item]
    """Each is read only when it is asked for."""
    room: int
    """So many more may fail."""


@dataclass(frozen=True)
class Plan:
    outputs: Sequence[Column]
    items_a_task: int = 1
    is_threaded: bool = True


class Unsettled(ABC):
    """What becomes a work once the inputs are known. Most kinds are their own."""

    takes_texts: ClassVar[bool] = False

    @property
    def inputs(self) -> Sequence[Port]:
        """What a table's columns feed."""
        return ()

    @abstractmethod
    def settle(
        self, files: Sequence[InputFile], columns: Columns | None, earlier: Mapping[str, Any] | None, folder: Path
    ) -> tuple[Work, dict[str, Any]]:
        """The work as it is to be done on these inputs, and all that its answers depend on.

        Each setting has the name that a refusal calls it. `earlier` is the job whose results the `folder` holds.
        """


class Work(ABC):
    """For any number of threads, and pickled for Ray's workers. No item has a part in another's answer."""

    @abstractmethod
    def plan(self, pending: Pending, recorded: Sequence[Mapping[str, Any]] | None) -> Plan:
        """`recorded` are the records of the columns of an earlier run's rows."""

    @abstractmethod
    def run(self, items: Sequence[Item], deadline: Deadline | None) -> Iterable[Answer | Exception]:
        """One for each item, in order. What is raised instead stops the job."""


class Done(NamedTuple):
    """A task's rows, the remark on each, and how long it took."""

    table: pa.Table
    remarks: list[str | None]
    seconds: float


def attempt(
    function: Callable[_Arguments, _Result], *arguments: _Arguments.args, **options: _Arguments.kwargs
) -> _Result | Exception:
    try:
        return function(*arguments, **options)
    except Exception as error:  # whatever one item does to a decoder, the others must still run
        return error.with_traceback(None)


def run_task(work: Work, pieces: Sequence[Piece], layout: Layout, deadline: Deadline | None = None) -> Done:
    started, items = time.monotonic(), [item for piece in pieces for item in piece.items()]
    answers = iter(work.run([item for item in items if not item.failure], deadline))
    rows = [_outcome(item, InputError(item.failure) if item.failure else next(answers), layout) for item in items]
    kept = zip(*(piece.rows.kept for piece in pieces), strict=True)
    table = layout.table(rows, list(map(pa.chunked_array, kept)))
    return Done(table, [row.remark for row in rows], time.monotonic() - started)


def _outcome(item: Item, answer: Answer | Exception, layout: Layout) -> Outcome:
    file, number = item.piece.file, item.piece.rows.numbers[item.position]
    if isinstance(answer, Answer):
        if not isinstance(cells := attempt(layout.cells, answer.outputs), Exception):
            return Outcome(file.name, number, cells, remark=answer.remark)
        answer = cells
    reason = str(answer) if isinstance(answer, Error) else f"{type(answer).__name__}: {answer}"
    return Outcome(file.name, number, error=storable(reason.replace(file.path, file.name)))

"""Which files a job reads, and how their items are shared out."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.types import Array
from tensorkiln.tables.records import CSV_SUFFIXES, JSON_SUFFIXES, storable

JOB_FILE = "_tensorkiln-job.json"
"""Marks a folder of results. Readers of Parquet pass over names that begin with `_` or `.`."""
_ARRAY_SUFFIXES = (".npy", ".npz")
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_TABLE_KINDS = {"parquet": _PARQUET_SUFFIXES, "csv": CSV_SUFFIXES, "json": (*JSON_SUFFIXES, ".json")}
_TABLE_ORDER = (_PARQUET_SUFFIXES, CSV_SUFFIXES + JSON_SUFFIXES, (".json",))
_LINES_SUFFIXES = (".txt",)

Suffixes = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class InputFile:
    """`name` is its path under the inputs' folder. `rows` is None where the whole file is one item."""

    name: str
    path: str
    stamp: str
    rows: int | None = None
    has_decimal_commas: bool = False

    @property
    def items(self) -> int:
        return 1 if self.rows is None else self.rows


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive items of one file."""

    file: InputFile
    start: int
    stop: int


Task = list[Span]


def stamp(path: str) -> str:
    """Changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return "unreadable"
    return f"{status.st_size} {status.st_mtime_ns}"


def is_array(name: str) -> bool:
    return name.lower().endswith(_ARRAY_SUFFIXES)


def table_kind(name: str) -> str | None:
    return next((kind for kind, suffixes in _TABLE_KINDS.items() if name.lower().endswith(suffixes)), None)


def row_kind(name: str) -> str | None:
    """A text file's lines are read as a table's rows are."""
    return "lines" if name.lower().endswith(_LINES_SUFFIXES) else table_kind(name)


def list_inputs(inputs: Path, picture_suffixes: Collection[str]) -> list[InputFile]:
    """Tables often lie beside pictures, and text beside Parquet, to describe them."""
    named = "picture, .npy, .npz, .parquet, .csv, .tsv or .jsonl file"
    return list_files(inputs, (*_ARRAY_SUFFIXES, *picture_suffixes), _TABLE_ORDER, named)


def list_texts(inputs: Path) -> list[InputFile]:
    return list_files(inputs, (), (*_TABLE_ORDER, _LINES_SUFFIXES), ".parquet, .csv, .tsv, .jsonl or .txt file")


def list_files(inputs: Path, whole: Suffixes, tables: Sequence[Suffixes], named: str) -> list[InputFile]:
    """In the order of their names: the files that are `whole` items, or else those of the first kind of table."""
    if not inputs.exists():
        raise InputError(f"cannot read {inputs}: there is no such file or folder")
    root = inputs.absolute()
    paths = dict(sorted(_walk(root, "", ()))) if root.is_dir() else {root.name: str(root)}
    names = [name for name in paths if name.lower().endswith(whole)]
    for suffixes in tables:
        names = names or [name for name in paths if name.lower().endswith(suffixes) and not _is_bookkeeping(name)]
    if not names:
        raise InputError(f"there is no {named} at {inputs}")
    if others := sorted(name for name in paths.keys() - names if not _is_bookkeeping(name)):
        warnings.warn(f"files of other kinds are left out: {len(others)}, such as {others[0]}", stacklevel=1)
    return [InputFile(storable(name), paths[name], stamp(paths[name])) for name in names]


def _is_bookkeeping(name: str) -> bool:
    """Such as the `_SUCCESS` and `_temporary` that writers of Parquet leave."""
    return "/_" in f"/{name}" and ("/" in name or not row_kind(name) or name.endswith(".json"))


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[tuple[str, str]]:
    """Follows links, unless they lead back up. Leaves out what is hidden, and folders of results."""
    if (real := folder.resolve()) in above or (above and os.path.exists(folder / JOB_FILE)):
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        if not above:
            raise InputError(f"cannot read {folder}: {error.strerror}") from None
        warnings.warn(f"the folder {folder} is left out, as it cannot be read: {error.strerror}", stacklevel=1)
        return
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if os.path.isdir(entry):
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name, entry.path


def first_items(files: Sequence[InputFile]) -> list[int]:
    """Items are numbered through all the files. This is where each file starts, and then the total."""
    return [0, *itertools.accumulate(file.items for file in files)]


def share_out(files: Sequence[InputFile], is_pending: Array, size: int) -> Iterator[Task]:
    """The pending items in order, `size` to a task."""
    task: Task = []
    room = size
    for file, first in zip(files, first_items(files), strict=False):
        for start, stop in _runs(is_pending[first : first + file.items]):
            while taken := min(room, stop - start):
                task.append(Span(file, start, start + taken))
                start, room = start + taken, room - taken
                if not room:
                    yield task
                    task, room = [], size
    if task:
        yield task


def _runs(flags: Array) -> list[list[int]]:
    if flags.all():
        return [[0, len(flags)]]
    edges: list[list[int]] = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    return edges

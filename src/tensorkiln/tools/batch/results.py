"""The folder of results. Its Parquet files are the only record of which items are done.

Each file appears whole or not at all, and only the process that holds the lock writes, so a job that is killed at
any moment leaves every item with one row or none.
"""

from __future__ import annotations

import json
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tensorkiln.errors import Error
from tensorkiln.ir.types import Array
from tensorkiln.system.atomic import DRAFT_NAME, replacing
from tensorkiln.tools.batch.listing import JOB_FILE, InputFile, first_items
from tensorkiln.tools.batch.parquet import open_parquet
from tensorkiln.tools.batch.rows import ERROR, PATH, ROW, Layout
from tensorkiln.tools.batch.shards import READ_ERRORS

_LOCK_FILE = "_tensorkiln-job.lock"
_PART = re.compile(r"tensorkiln-([0-9]{8})\.parquet")
_FILE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".xlsx", ".npy", ".npz", ".zip", ".arrow")
_WAYS_OUT = "Use another folder, or --restart to delete these results"
# Files grow with the job, so that a kill costs little of a short one and a long one leaves few files.
_FEWEST_ROWS, _SHARE_OF_SAVED = 64, 1 / 8
_MOST_BYTES, _MOST_SECONDS = 128 << 20, 30


@contextmanager
def claim(folder: Path) -> Iterator[Results]:
    """The system drops the lock when its process ends, however that happens."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise Error(f"will not write to {folder}: it is not a folder")
    if folder.suffix.lower() in _FILE_SUFFIXES and not folder.exists():
        raise Error(f"cannot write {folder}: the results are a folder of Parquet, so name it {folder.with_suffix('')}")
    folder.mkdir(parents=True, exist_ok=True)
    names = sorted(name for name in os.listdir(folder) if not name.startswith((".", "_")))
    if names and not (folder / JOB_FILE).exists():
        raise Error(f"will not write to {folder}: it holds other files, such as {names[0]}. Use a new or empty folder")
    try:
        lock = filelock.FileLock(folder / _LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise Error(f"another job is writing to {folder}") from None
    if others := [name for name in names if not _PART.fullmatch(name)]:
        warnings.warn(f"{folder / others[0]} is not of this job, but readers will take it for results", stacklevel=1)
    with lock:
        for name in filter(DRAFT_NAME.fullmatch, os.listdir(folder)):
            (folder / name).unlink()
        yield Results(folder)


def earlier_job(folder: Path) -> dict[str, Any] | None:
    """Its `settings` and its `inputs`, if any of its rows has outputs."""
    return Results(folder).job() if (folder / JOB_FILE).exists() else None


def another_job(folder: Path, name: str, earlier: object, now: object) -> Error:
    change = f"was {json.dumps(earlier)} and is now {json.dumps(now)}"
    return Error(f"{folder} holds the results of another job: {name} {change}. {_WAYS_OUT}")


class Results:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._parts = sorted(path for path in folder.iterdir() if _PART.fullmatch(path.name))
        self._waiting: list[pa.Table] = []
        self._waiting_rows = self._waiting_bytes = 0
        self._saved_at = time.monotonic()
        self.saved = self.failed = 0
        self.first_failure: dict[str, Any] | None = None

    def resume(
        self, settings: Mapping[str, Any], files: Sequence[InputFile], *, retry_failed: bool
    ) -> tuple[Array, list[dict[str, Any]] | None]:
        """Which items are pending and, if any row has outputs, their columns' records. A refusal changes nothing."""
        firsts = first_items(files)
        is_pending = np.ones(firsts[-1], bool)
        if not (job := self.job()):
            return is_pending, None
        for name, value in json.loads(json.dumps(settings)).items():
            if job["settings"].get(name, value) != value:
                raise another_job(self._folder, name, job["settings"][name], value)
        identities = [self._read(part, [PATH, ROW, ERROR]) for part in self._parts]
        unchanged = [(file.name, first) for file, first in zip(files, firsts, strict=False) if _is_same(file, job)]
        names, starts = pa.array([name for name, _ in unchanged], pa.string()), pa.array([at for _, at in unchanged])
        places = [pc.index_in(table[PATH], names) for table in identities]
        for table, place in zip(identities, places, strict=True):
            if stale := table[PATH].filter(pc.and_(place.is_null(), table[ERROR].is_null()))[:1].to_pylist():
                change = "has changed" if any(file.name == stale[0] for file in files) else "is not among the inputs"
                raise Error(f"{self._folder} holds results for {stale[0]}, which {change}. {_WAYS_OUT}")
        for part, table, place in zip(self._parts, identities, places, strict=True):
            stays = table[ERROR].is_null() if retry_failed else place.is_valid()
            if not pc.all(stays, min_count=0).as_py():
                self._write_part(part, self._read(part).filter(stays))
                table, place = table.filter(stays), place.filter(stays)
            rows = table[ROW].fill_null(0).to_numpy() if ROW in table.column_names else 0
            is_pending[starts.take(place).to_numpy() + rows] = False
            self._count(table)
        if self.saved != np.count_nonzero(~is_pending):
            raise Error(f"{self._folder} holds some rows twice, as if a file had been copied. {_WAYS_OUT}")
        return is_pending, job["outputs"]

    def job(self) -> dict[str, Any] | None:
        """None unless a row has outputs."""
        if not any(self._read(part, [ERROR])[ERROR].null_count for part in self._parts):
            return None
        try:
            job = json.loads((self._folder / JOB_FILE).read_bytes())
            return {"settings": dict(job["settings"]), "outputs": list(job["outputs"]), "inputs": dict(job["inputs"])}
        except (ValueError, LookupError, TypeError) as error:
            raise Error(f"{self._folder / JOB_FILE} is damaged: {error}. {_WAYS_OUT}") from None

    def _read(self, part: Path, columns: Sequence[str] | None = None) -> pa.Table:
        try:
            return open_parquet(str(part)).read(columns)
        except READ_ERRORS as error:
            raise Error(f"cannot read {part}: {error}. Delete it, and its items will be run again") from None

    def copy_again(self, layout: Layout, read_kept: Callable[[pa.Table], Sequence[pa.ChunkedArray]]) -> None:
        """Gives the earlier rows the kept columns of this layout, which new inputs may have added to or widened."""
        for part in self._parts:
            if open_parquet(str(part)).schema_arrow != layout.schema:
                table = self._read(part)
                kept = read_kept(table) if len(table) else None
                self._write_part(
                    part, layout.with_kept(table, kept) if kept is not None else layout.schema.empty_table()
                )

    def clear(self) -> None:
        while self._parts:
            self._parts.pop().unlink()

    def begin(self, settings: Mapping[str, Any], files: Sequence[InputFile], layout: Layout) -> None:
        """The rows that are there must already agree with the arguments."""
        stamps = {file.name: file.stamp for file in files}
        job = {"settings": settings, "outputs": [column.record() for column in layout.outputs], "inputs": stamps}
        with replacing(self._folder / JOB_FILE) as file:
            file.write(json.dumps(job, indent=1).encode())
        self._saved_at = time.monotonic()

    def add(self, table: pa.Table, seconds: float = 0) -> bool:
        """Whether that caused a file to be written. The rows took so many `seconds` to make."""
        self._waiting.append(table)
        self._waiting_rows += len(table)
        self._waiting_bytes += table.nbytes
        is_due = self._waiting_rows >= max(_FEWEST_ROWS, self.saved * _SHARE_OF_SAVED)
        seconds_at_stake = max(seconds, time.monotonic() - self._saved_at)
        if is_due := is_due or self._waiting_bytes >= _MOST_BYTES or seconds_at_stake >= _MOST_SECONDS:
            self.save()
        return is_due

    def save(self) -> None:
        """Lets go of the rows first: after an interruption, they must not be written a second time."""
        waiting, self._waiting, self._waiting_rows, self._waiting_bytes = self._waiting, [], 0, 0
        if not waiting:
            return
        number = int(_PART.sub(r"\1", self._parts[-1].name)) + 1 if self._parts else 0
        self._parts.append(self._folder / f"tensorkiln-{number:08}.parquet")
        table = pa.concat_tables(waiting)
        self._write_part(self._parts[-1], table)
        self._count(table)
        self._saved_at = time.monotonic()

    def _count(self, table: pa.Table) -> None:
        identity = [name for name in (PATH, ROW, ERROR) if name in table.column_names]
        failures = table.select(identity).filter(table[ERROR].is_valid())
        self.saved += len(table)
        self.failed += len(failures)
        self.first_failure = self.first_failure or next(iter(failures[:1].to_pylist()), None)

    def _write_part(self, part: Path, table: pa.Table) -> None:
        with replacing(part) as file:
            pq.write_table(table, file, use_dictionary=[PATH, ERROR])


def _is_same(file: InputFile, job: Mapping[str, Any]) -> bool:
    return bool(job["inputs"].get(file.name) == file.stamp)

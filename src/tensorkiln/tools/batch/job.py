"""A job from start to end."""

from __future__ import annotations

import functools
import itertools
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import tensorkiln
from tensorkiln.errors import Error
from tensorkiln.tools.batch.cluster import run_on_ray
from tensorkiln.tools.batch.columns import Columns, choose_columns
from tensorkiln.tools.batch.items import Reader
from tensorkiln.tools.batch.listing import InputFile, first_items, row_kind, share_out
from tensorkiln.tools.batch.local import run_here
from tensorkiln.tools.batch.results import claim, earlier_job
from tensorkiln.tools.batch.rows import ERROR, PATH, ROW, Layout
from tensorkiln.tools.batch.tables import TableReader, scan_tables
from tensorkiln.tools.batch.work import Pending, Unsettled

_KEPT_ROWS_AT_A_TIME = 256


@dataclass(frozen=True)
class Job:
    """`model_settings` tell the model from any other: rows made with others are never mixed with these.

    `threads` run items side by side or, with `on_ray`, are each worker's share of CPUs. The job stops once its
    results hold more than `max_failures` failed items.
    """

    work: Unsettled
    model_settings: Mapping[str, Any]
    inputs: Path
    files: Sequence[InputFile]
    output: Path
    columns: Mapping[str, Sequence[str]]
    keep: Sequence[str]
    restart: bool
    retry_failed: bool
    max_failures: int | None
    threads: int
    on_ray: bool
    workers: int | None


def run_job(job: Job, progress: Callable[[int, int, bool], None]) -> dict[str, Any]:
    """Returns the summary. `progress` gets the items done, their total, and whether all of those are saved."""
    started = time.monotonic()
    files, columns = _open_tables(job)
    reader = Reader(str(job.inputs.absolute()), columns)
    earlier = None if job.restart else earlier_job(job.output)
    work, own_settings = job.work.settle(files, columns, earlier, job.output)
    settings = _settings(job, columns, own_settings)
    if job.inputs.resolve().is_relative_to(job.output.resolve()):
        raise Error(f"will not write to {job.output}: it holds the inputs")
    with claim(job.output) as results:
        if job.restart:
            results.clear()
        is_pending, recorded = results.resume(_binding(settings, earlier, job), files, retry_failed=job.retry_failed)
        total, resumed = len(is_pending), results.saved
        progress(resumed, total, bool(resumed))
        room = (total if job.max_failures is None else job.max_failures) - results.failed
        pieces = (piece for task in share_out(files, is_pending, 1) for piece in reader.read(task))
        plan = work.plan(Pending(total - resumed, (item for piece in pieces for item in piece.items()), room), recorded)
        if recorded is None:
            results.clear()
        layout = Layout(columns.kept if columns else None, plan.outputs)
        if columns:
            results.copy_again(layout, functools.partial(_kept_of, files, TableReader((), columns.kept)))
        results.begin(settings, files, layout)
        if not total:
            results.add(layout.schema.empty_table())
        arguments = share_out(files, is_pending, plan.items_a_task), reader, work, layout
        if job.on_ray and resumed < total:
            finished = run_on_ray(*arguments, job.threads, job.workers)
        else:
            finished = run_here(*arguments, job.threads if plan.is_threaded else 1)
        count, remarks = resumed, Counter[str]()
        with closing(finished):
            try:
                while room >= 0 and (done := next(finished, None)) is not None:
                    failures = np.flatnonzero(done.table[ERROR].is_valid())
                    table = done.table[: failures[room] + 1] if len(failures) > room else done.table
                    count, room = count + len(table), room - len(failures)
                    remarks.update(filter(None, done.remarks[: len(table)]))
                    progress(count, total, results.add(table, done.seconds))
            finally:
                results.save()
                for remark, times in remarks.items():
                    warnings.warn(f"{times:,} of {count - resumed:,} {remark}", stacklevel=1)
    if results.saved != total and room >= 0:
        raise Error(f"{job.output} has {results.saved} rows for {total} items: run the job again")
    return {
        "output": str(job.output),
        "items": total,
        "succeeded": results.saved - results.failed,
        "failed": results.failed,
        "resumed": resumed,
        "processed": results.saved - resumed,
        "too_many_failures": room < 0,
        "seconds": round(time.monotonic() - started, 3),
        "columns": layout.schema.names,
        "first_failure": results.first_failure,
    }


def _open_tables(job: Job) -> tuple[Sequence[InputFile], Columns | None]:
    if row_kind(job.files[0].name):
        files, schemas = scan_tables(job.files)
        return files, choose_columns(schemas, job.work.inputs, job.columns, job.keep, are_texts=job.work.takes_texts)
    if job.columns or job.keep:
        raise Error(f"--column and --keep are for tables, but {job.inputs} has files that are each one item")
    return job.files, None


def _settings(job: Job, columns: Columns | None, own: Mapping[str, Any]) -> dict[str, Any]:
    """With the work's `own`. Each has the name that a refusal calls it."""
    return {
        **job.model_settings,
        **own,
        "--column": {name: ",".join(names) for name, names in columns.fed.items()} if columns else None,
        "--keep": [f"{field.name}: {field.type}" for field in columns.kept] if columns else None,
        "tensorkiln's version": tensorkiln.__version__,
    }


def _binding(settings: Mapping[str, Any], earlier: Mapping[str, Any] | None, job: Job) -> dict[str, Any]:
    """Those that must be the earlier job's. Kept columns may change their types, and by default they may be more."""
    before, now = (
        {entry.partition(": ")[0] for entry in each.get("--keep") or ()}
        for each in (earlier["settings"] if earlier else settings, settings)
    )
    fits = before == now or (before < now and not job.keep)
    return {name: value for name, value in settings.items() if name != "--keep" or not fits}


def _kept_of(files: Sequence[InputFile], reader: TableReader, results: pa.Table) -> list[pa.ChunkedArray]:
    """From the inputs, for the rows of these results."""
    firsts = first_items(files)
    starts = dict(zip((file.name for file in files), firsts, strict=False))
    items = np.array([starts[path] for path in results[PATH].to_pylist()]) + results[ROW].fill_null(0).to_numpy()
    is_wanted = np.zeros(firsts[-1], bool)
    is_wanted[items] = True
    spans = itertools.chain.from_iterable(share_out(files, is_wanted, _KEPT_ROWS_AT_A_TIME))
    columns = zip(*(rows.kept for span in spans for rows in reader.read(span)), strict=True)
    return [pa.chunked_array(arrays).take(items.argsort().argsort()) for arrays in columns]

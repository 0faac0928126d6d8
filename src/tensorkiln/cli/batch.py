"""`tensorkiln batch`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from tensorkiln.cli.batch_work import Given, WorkOptions, choose_kind
from tensorkiln.cli.options import AsJson, ModelOptions, expanded, with_model_options
from tensorkiln.cli.picture_options import NORMALISE_HELP, AnswerOptions, with_picture_options
from tensorkiln.cli.terminal import progress, show_json, show_table
from tensorkiln.errors import Error
from tensorkiln.model.loading import check_code_options
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.system.packages import require_packages


def batch(
    options: ModelOptions,
    preprocessing: Preprocessing,
    work_options: WorkOptions,
    answer_options: AnswerOptions,
    inputs: Annotated[
        Path,
        typer.Argument(
            metavar="INPUTS", help="A folder of pictures, arrays or sound; or Parquet, CSV, JSON Lines or text."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Write Parquet here, or resume there.")],
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=COLUMN",
            help="The column that feeds an input, or A,B,C or A..C for its elements. Repeatable. For texts, COLUMN.",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy this column; by default, all the plain ones. Repeatable."),
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run the items that failed again.")] = False,
    max_failures: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Stop, with the status 1, once more items have failed.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Delete the earlier results in DIR first.")] = False,
    on_ray: Annotated[bool, typer.Option("--ray", help="Run on Ray Data; --threads is then for each worker.")] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Ray's workers; by default, as many as fit.")
    ] = None,
    as_json: AsJson = False,
    normalise: Annotated[str | None, typer.Option(metavar="NAME", help=NORMALISE_HELP)] = None,
) -> None:
    """Run a model on every item of a folder or a table, and write a row of Parquet for each.

    MODEL may also be the hub name, folder or .kiln file of an embedder, a reranker or a transcriber.
    """
    require_packages("batch", "tensorkiln[batch]", "pyarrow")
    from tensorkiln.backends.cpu.isa.target import available_cpus
    from tensorkiln.tools.batch import cluster, job

    if workers and not on_ray:
        raise typer.BadParameter("it is for --ray; in one process, use --threads", param_hint="--workers")
    check_code_options(options.threads, options.precision, options.backend)
    if on_ray:
        cluster.import_ray()
    given = Given(options, replace(preprocessing, normalise=normalise), work_options, answer_options)
    kind = choose_kind(given)
    columns: dict[str, list[str]] = {}
    for name, text in (_parse_column(each, kind.main_input) for each in column or ()):
        columns.setdefault(name, []).append(text)
    with progress(f"Listing {inputs}"):
        listed = kind.list_inputs(inputs)
    threads = options.threads or (1 if on_ray else available_cpus())
    is_one_by_one = on_ray or (kind.has_long_items and len(listed) < threads)
    wanted = job.Job(
        *kind.prepare(replace(given, model=replace(options, threads=threads if is_one_by_one else 1))),
        inputs,
        listed,
        output,
        columns=columns,
        keep=keep or (),
        restart=restart,
        retry_failed=retry_failed,
        max_failures=max_failures,
        threads=1 if is_one_by_one and not on_ray else threads,
        on_ray=on_ray,
        workers=workers,
    )
    with _item_counter() as advance:
        summary = job.run_job(wanted, advance)
    _show_summary(summary, as_json=as_json)


# Here --normalize is an embedder's flag, and so no other spelling of --normalise.
_with_pictures = with_picture_options(with_model_options(batch), without=["normalise"])
command = expanded(expanded(_with_pictures, "answer_options", AnswerOptions), "work_options", WorkOptions)


def _parse_column(text: str, main_input: str | None) -> tuple[str, str]:
    name, equals, column = text.partition("=")
    if equals:
        return name, column
    if main_input is None:
        raise typer.BadParameter(f"{text!r} is not of the form INPUT=COLUMN", param_hint="--column")
    return main_input, text


def _show_summary(summary: dict[str, Any], *, as_json: bool) -> None:
    first = summary["first_failure"]
    place = first and first["path"] + ("" if first.get("row") is None else f", row {first['row']}")
    if as_json:
        show_json(summary)
    else:
        rows = [(name, str(summary[name])) for name in ("output", "items", "resumed", "failed", "seconds")]
        show_table([*rows, ("first failure", f"{place}: {first['error']}")] if first else rows)
    if summary["too_many_failures"]:
        advice = "Mend them and give --retry-failed, or go on with a higher limit"
        raise Error(
            f"more items have failed than --max-failures allows. The first is {place}: {first['error']}. {advice}"
        )
    if first and not summary["succeeded"]:
        raise Error(f"every item failed. The first is {place}: {first['error']}")


@contextmanager
def _item_counter() -> Iterator[Callable[[int, int, bool], None]]:
    """A bar on a terminal. A log gets a line for each file of results."""
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar, is_terminal = display.add_task("", total=None), sys.stderr.isatty()

    def advance(done: int, total: int, is_saved: bool) -> None:
        if display.tasks[0].total is None:  # what was resumed says nothing about the speed
            display.reset(bar, total=total, completed=done)
        display.update(bar, completed=done)
        if not is_terminal and (is_saved or done == total):
            print(f"{done}/{total} items", file=sys.stderr)

    with display if is_terminal else nullcontext():
        yield advance

"""Tasks run by Ray Data. Workers only compute: the rows come back to the driver, which alone writes."""

from __future__ import annotations

import logging
import os
import pickle
import sys
import warnings
from collections.abc import Generator, Iterable
from contextlib import redirect_stdout
from typing import Any

import pyarrow as pa

from tensorkiln.errors import Error
from tensorkiln.system.packages import require_packages
from tensorkiln.tools.batch.items import Reader
from tensorkiln.tools.batch.listing import Task
from tensorkiln.tools.batch.rows import Layout
from tensorkiln.tools.batch.work import Done, Work, run_task

_MOST_RETRIES = 5
"""Ray's own default is no limit, and an item that kills every worker would hold the job for ever."""


def import_ray() -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    require_packages("--ray", "tensorkiln[ray]", "ray", "pandas", "fsspec")
    import ray.data

    return ray


class BatchWorker:
    """Tasks and rows travel as opaque bytes, since Ray would convert the columns to types of its own."""

    def __init__(self, equipment: Any) -> None:
        self._reader, self._work, self._layout = pickle.loads(import_ray().get(equipment[0]))

    def __call__(self, batch: pa.Table) -> pa.Table:
        tasks = map(pickle.loads, batch["task"].to_pylist())
        done = [run_task(self._work, self._reader.read(task), self._layout) for task in tasks]
        return pa.table({"done": pa.array(map(pickle.dumps, done), pa.large_binary())})


def run_on_ray(
    tasks: Iterable[Task], reader: Reader, work: Work, layout: Layout, threads: int, workers: int | None
) -> Generator[Done, None, None]:
    """In the order of the tasks. Each worker takes `threads` CPUs, and loads the model once."""
    ray = import_ray()
    blocks = [{"task": pickle.dumps(task)} for task in tasks]
    with redirect_stdout(sys.stderr):
        try:
            _start(ray)
            _configure(ray.data.DataContext.get_current())
            dataset = ray.data.from_items(blocks, override_num_blocks=len(blocks)).map_batches(
                BatchWorker,
                batch_size=None,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=min(_count_workers(ray, threads, workers), len(blocks))),
                fn_constructor_args=([ray.put(pickle.dumps((reader, work, layout)))],),
                num_cpus=threads,
                max_task_retries=_MOST_RETRIES,
            )
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from map(pickle.loads, batch["done"].to_pylist())
        except (ray.exceptions.RayError, ConnectionError) as error:
            raise Error(f"Ray stopped the job: {getattr(error, 'cause', None) or error}") from None
        finally:
            ray.shutdown()


def _start(ray: Any) -> None:
    try:
        ray.init(include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # a node that is slow to start raises this very class
        raise Error(f"cannot start Ray: {error}") from None


def _configure(context: Any) -> None:
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # nothing else bounds the retries
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _count_workers(ray: Any, threads: int, wanted: int | None) -> int:
    """Ray would wait without end for a worker that fits on no node."""
    room = sum(int(node["Resources"].get("CPU", 0)) // threads for node in ray.nodes() if node["Alive"])
    if wanted and "RAY_ADDRESS" in os.environ:  # such a cluster may grow
        return wanted
    if not room:
        raise Error(f"no node of Ray has the {threads} CPUs that a worker needs: lower --threads")
    return min(wanted or room, room)

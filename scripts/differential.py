"""Compares a backend with the reference on many random programs, and prints a small reproducer for each fault.

python scripts/differential.py 0 20000
python scripts/differential.py 0 2000 --gradients
"""

import argparse
import faulthandler
import multiprocessing
import pkgutil
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.differential.programs import Program
from support.differential.slopes import name_of
from support.differential.trials import Outcome, shrunk, trial
from support.graphs import compile_for_cpu

from tensorkiln.backends.cpu.isa.target import TARGETS, can_run
from tensorkiln.passes.differentiation.table import RULES

PROGRAMS_PER_COMPILATION = 20
LONGEST_TRIAL_SECONDS = 300


def watched_trial(programs, backend):
    faulthandler.enable()
    faulthandler.dump_traceback_later(LONGEST_TRIAL_SECONDS, exit=True)
    outcome = trial(programs, backend)
    faulthandler.cancel_dump_traceback_later()
    return outcome


class Worker:
    """Runs trials in a process of their own, whose death is a fault like any other."""

    def __init__(self):
        self._pool = None

    def __call__(self, programs, backend):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(watched_trial, programs, backend).result()
        except BrokenProcessPool:
            self._pool = None
            return Outcome("the process crashed or hung")

    def close(self):
        if self._pool:
            self._pool.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument(
        "--backend", metavar="MODULE:FUNCTION", help="compiles a graph; default: each CPU target in turn"
    )
    parser.add_argument(
        "--gradients", action="store_true", help="differentiate, and compare with finite differences too"
    )
    arguments = parser.parse_args()
    targets = [None, *(name for name, target in TARGETS.items() if can_run(target))]
    backends = [partial(compile_for_cpu, target=target, threads=threads) for target in targets for threads in (1, 2)]
    if arguments.backend:
        backends = [pkgutil.resolve_name(arguments.backend)]

    draw = Program.differentiated if arguments.gradients else Program.drawn
    attempt, counts, faults, started = Worker(), Counter(), 0, time.monotonic()
    for first in range(arguments.first, arguments.stop, PROGRAMS_PER_COMPILATION):
        programs = list(map(draw, range(first, min(first + PROGRAMS_PER_COMPILATION, arguments.stop))))
        backend = backends[first // PROGRAMS_PER_COMPILATION % len(backends)]
        outcome = attempt(programs, backend)
        counts += outcome.counts
        if outcome.fault:
            faults += 1
            print(
                f"\n{getattr(backend, 'keywords', '')} {shrunk(programs, backend, outcome.fault, attempt)}", flush=True
            )
        print(f"seed {first}", end="\r", file=sys.stderr)
    attempt.close()
    print(f"\n{faults} faults in {time.monotonic() - started:.0f} s")
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    if arguments.gradients:
        print("not reached:", ", ".join(name for name in map(name_of, RULES) if not counts[name]) or "no rule")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

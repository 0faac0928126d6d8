"""Runs random programs on a backend, and shrinks those on which it is wrong.

A backend is a function that compiles a graph, such as `partial(compile_for_cpu, target="avx2")`.
"""

import traceback
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from support.differential.balls import UndecidedError
from support.differential.bounds import allowed_results
from support.differential.slopes import check_slopes, counting_rules
from support.draws import Draw
from tensorkiln import InputError
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.interpreter import BrokenGuardError
from tensorkiln.ir.printer import format_graph
from tensorkiln.ops.movement import Concat

_REFUSALS = (InputError, BrokenGuardError)
_TIGHT = 1e-3  # of an output's largest finite magnitude


@dataclass
class Outcome:
    fault: str | None = None
    counts: Counter = field(default_factory=Counter)
    """Graphs, refused feeds, operators, rules, slopes, and output elements by how narrow their bound was."""


def _joins_nothing(node):
    """An empty part is dropped, and with it the checks of whatever computes only that."""
    return isinstance(node.operator, Concat) and any(x.shape[node.operator.axis] == 0 for x in node.inputs)


class _Subject:
    """A program's graph, with the feeds that have an answer, and those that the reference refuses."""

    def __init__(self, program):
        with counting_rules() as rules:
            inputs = program.build()
        self.graph, self.answered, self.refused = inputs.graph, [], []
        for feeds in (inputs.example_feeds(), inputs.other_feeds(Draw([program.seed, 2]))):
            try:
                self.answered.append((feeds, allowed_results(self.graph, feeds)))
            except _REFUSALS:
                self.refused += [] if any(map(_joins_nothing, self.graph.walk())) else [feeds]
            except UndecidedError:
                pass
        self.counts = Counter()
        if program.is_differentiated and self.answered:
            self.counts = check_slopes(self.graph, self.answered[0][0])
            self.counts += rules if self.counts["slopes agree"] else {}


def _joined(graphs):
    """Takes the graphs' nodes, so that they share one compilation."""
    whole, outputs = Graph(), []
    for graph in graphs:
        for value in graph.inputs:
            value.graph = whole
        whole.inputs += graph.inputs
        for node in graph:
            whole.insert(node)
        outputs += graph.outputs
        graph.set_outputs(())
    whole.set_outputs(outputs)
    return whole


def _compare(executable, feeds, balls, counts):
    copies = [array.copy() for array in feeds]
    for position, (got, ball) in enumerate(zip(executable.run(copies), balls, strict=True)):
        want, place = ball.value, f"output {position} for feeds of {[array.shape for array in feeds]}"
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (
            f"{place} is {got.dtype}{got.shape}, not {want.shape}"
        )
        if len(wrong := np.argwhere(ball.misses(got))):
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{place}: {len(wrong)} of {got.size} elements are wrong; "
                f"at {at} is {got[at]}, not {want[at]} within {ball.radius[at]:.3g}"
            )
        tight = _TIGHT * np.abs(ball.centre[np.isfinite(ball.centre)]).max(initial=1e-30)
        kinds = np.searchsorted([0, tight, np.finfo(float).max], ball.radius.ravel())
        counts.update(
            dict(zip(("exact", "tight", "wide", "free"), np.bincount(kinds, minlength=4).tolist(), strict=True))
        )
    assert all(a.tobytes() == b.tobytes() for a, b in zip(copies, feeds, strict=True)), "an input was written to"


def _check(programs, backend, counts):
    subjects = [subject for subject in map(_Subject, programs) if subject.answered]
    graph = _joined(subject.graph for subject in subjects)
    counts.update(node.operator.name for node in graph.walk())
    counts["graphs"] += len(subjects)
    executable = backend(graph)
    for subject in subjects:
        counts.update(subject.counts)
        for refused in subject.refused:
            counts["refusals"] += 1
            try:
                executable.run([x for each in subjects for x in (refused if each is subject else each.answered[0][0])])
            except _REFUSALS:
                continue
            raise AssertionError(f"feeds of {[array.shape for array in refused]} are not refused")
    for turn in (0, -1):
        feeds, balls = ([x for subject in subjects for x in subject.answered[turn][part]] for part in range(2))
        _compare(executable, feeds, balls, counts)


def trial(programs, backend):
    outcome = Outcome()
    try:
        _check(programs, backend, outcome.counts)
    except AssertionError as error:
        outcome.fault = str(error) or traceback.format_exc(-4)
    except Exception:
        outcome.fault = traceback.format_exc(-4)
    return outcome


def shrunk(programs, backend, fault, attempt=trial):
    """A report on the fewest and simplest programs that still fail. `attempt` may be a `trial` in a process."""

    def candidates():
        if len(programs) > 1:
            yield from ([program] for program in programs)
            yield from (programs[:place] + programs[place + 1 :] for place in range(len(programs)))
        for place, program in enumerate(programs):
            yield from ([*programs[:place], simpler, *programs[place + 1 :]] for simpler in program.simpler())

    programs = list(programs)
    while found := next(((each, text) for each in candidates() if (text := attempt(each, backend).fault)), None):
        programs, fault = found
    return "\n".join([fault, *(f"{program}\n{_described(program)}" for program in programs)])


def _described(program):
    try:
        return format_graph(program.build().graph)
    except Exception as error:
        return f"(building it raises {error!r})"

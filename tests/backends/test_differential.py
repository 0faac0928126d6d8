"""Random programs through the whole compiler. `scripts/differential.py` runs many more."""

import numpy as np
import pytest
from support.differential.bounds import allowed_results
from support.differential.programs import Program
from support.differential.trials import shrunk, trial
from support.draws import each_cpu_target
from support.graphs import build, compile_for_cpu
from support.rewrites import floats

from tensorkiln import builder
from tensorkiln.backends.cpu.isa.target import runnable_targets
from tensorkiln.backends.reference import ReferenceBackend
from tensorkiln.ir.types import INT32
from tensorkiln.ops.reduction import ArgExtreme, Reduce

PROGRAMS = 40


@each_cpu_target
@pytest.mark.parametrize("threads", [1, 2])
def test_random_programs(target, threads):
    def backend(graph):
        return compile_for_cpu(graph, target, threads)

    first = (2 * runnable_targets().index(target) + threads - 1) * PROGRAMS
    programs = list(map(Program.drawn, range(first, first + PROGRAMS)))
    outcome = trial(programs, backend)
    assert not outcome.fault, shrunk(programs, backend, outcome.fault)
    assert outcome.counts["graphs"] >= 0.9 * PROGRAMS


def test_random_gradients():
    programs = list(map(Program.differentiated, range(PROGRAMS)))
    outcome = trial(programs, compile_for_cpu)
    assert not outcome.fault, shrunk(programs, compile_for_cpu, outcome.fault)
    assert outcome.counts["slopes agree"] >= max(PROGRAMS / 2, 10 * outcome.counts["slopes undecided"])


def test_a_slight_fault_is_found_and_shrunk():
    def backend(graph):
        for node in graph:
            if isinstance(node.operator, Reduce) and node.output.dtype == np.float32:
                users = list(node.output.users)
                with builder.Builder(graph).active() as active:
                    active.before = node.following
                    wrong = node.output * 1.0001
                for user in users:
                    user.set_inputs([wrong if x is node.output else x for x in user.inputs])
        return ReferenceBackend().compile(graph)

    programs = list(map(Program.drawn, range(PROGRAMS)))
    report = shrunk(programs, backend, trial(programs, backend).fault)
    assert "elements are wrong" in report
    assert report.count("Program(") == 1
    assert "Reduce" in report
    assert "),), largest=" in report, "one step is left"


@pytest.mark.parametrize(
    ("function", "is_free"),
    [
        (lambda y: y < 1, [False, True, True, False]),
        (lambda y: builder.cast(y, INT32), [False, True, True, False]),
        (lambda y: builder.apply(ArgExtreme("maximum", 0), y), [False]),
        (lambda y: builder.apply(ArgExtreme("maximum", 0), builder.narrow(y, 0, 0, 3)), [True]),
    ],
)
def test_only_what_rounding_may_decide_is_left_free(function, is_free):
    x = np.float32([-0.001, 0, 1e-8, 0.001])
    [ball] = allowed_results(build(lambda x: function(builder.exp(x)), x), [x])
    assert np.isinf(ball.radius).tolist() == is_free
    assert not ball.radius[~np.array(is_free)].any()


def test_arithmetic_on_exact_operands_has_no_tolerance():
    x = floats(50)
    [ball] = allowed_results(build(lambda x: builder.floor(x * x / 3 + x), x), [x])
    assert ball.is_exact
    assert ball.misses(np.nextafter(ball.value, np.inf)).all()

"""One verification, from the comparison of the outputs to the cause of a difference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tensorkiln.backends import Backend
from tensorkiln.errors import InputError
from tensorkiln.ir.program import Program
from tensorkiln.tools.verify.boxes import Boxes, Judge
from tensorkiln.tools.verify.causes import WrongKernel, WrongRewrite, wrong_kernel, wrong_rewrite
from tensorkiln.tools.verify.divergence import Divergence, NonFinite, first_divergence, owners, run_watching
from tensorkiln.tools.verify.measure import Arrays, Comparison, Measure, non_finite_kinds
from tensorkiln.tools.verify.reproducer import Reproducer, cut_down
from tensorkiln.tools.verify.trial import Engine, Trial, compiling, compiling_once, interpret, interpreting_after
from tensorkiln.tools.verify.witnesses import Reference, Saved, Witness


@dataclass(frozen=True)
class Unattributed:
    """With "meaning", the reference backend sides with the compiled model. With "code", no kernel is wrong alone."""

    kind: Literal["meaning", "code"]


@dataclass
class Findings:
    verdict: Literal["same", "different", "non-finite"]
    outputs: list[Comparison]
    not_compared: list[str]
    non_finite: list[NonFinite] = field(default_factory=list)
    boxes: Boxes | None = None
    divergence: Divergence | None = None
    cause: WrongRewrite | WrongKernel | Unattributed | None = None
    is_amplified: bool = False
    """The diverging node is right for the operands that it gets, which are within the tolerance."""
    reproduce: Callable[[], Reproducer] | None = None


def prepare(program: Program, feeds: Mapping[str, Any], backend: Backend, tolerance: float | None) -> Trial:
    trial = Trial(program, feeds)
    return replace(
        trial, measure=trial.with_graph(lambda graph, _: Measure.for_graph(graph, tolerance, backend.precision))
    )


def engine_of(backend: Backend) -> Engine:
    return compiling(backend) if backend.passes else interpret


def lasting_engine_of(backend: Backend) -> Engine:
    """For one program, on any number of inputs."""
    return compiling_once(backend) if backend.passes else interpret


def investigate(
    trial: Trial, backend: Backend, engine: Engine, witness: Witness | None = None, judge: Judge | None = None
) -> Findings:
    """The `engine` runs the whole model. Without a witness, its answers are compared with the reference backend's."""
    names = [name for name in trial.names if not witness or witness.knows(name)]
    if not names:
        raise InputError(f"there is nothing to compare with: the outputs are {', '.join(map(repr, trial.names))}")
    expected = witness.give(names) if witness else None
    got = trial.run(engine)
    reference, non_finite = run_watching(trial)
    expected = reference if expected is None else expected
    outputs = trial.measure.compare_all(Saved(got).give(names), expected)
    findings = Findings("same", outputs, [name for name in trial.names if name not in names], non_finite)
    if judge and not findings.not_compared:
        findings.boxes = judge.compare(trial, expected, got, witness or Reference(trial), engine_of(backend))
    excused = findings.boxes.excused if findings.boxes else ()

    if wrong := [name for name in owners(names, outputs) if name not in excused]:
        findings.verdict = "different"
        miscompiled = owners(wrong, trial.measure.compare_all(got, reference))
        if miscompiled and witness and judge and findings.boxes:
            own = judge.compare(trial, reference, got, Reference(trial), engine_of(backend))
            miscompiled = [name for name in miscompiled if not own or name not in own.excused]
        if miscompiled and backend.passes:
            _blame_compiler(findings, trial, backend, reference, miscompiled)
        elif witness:
            _blame_meaning(findings, trial, engine_of(backend), witness, wrong)
    elif findings.boxes and findings.boxes.is_same is False:
        findings.verdict = "different"
    elif kinds := {kind for array in got.values() for kind in non_finite_kinds(array)}:
        findings.verdict = "non-finite"
        if first := next((each for each in non_finite if each.kind in kinds), None):
            findings.reproduce = lambda: cut_down(trial.up_to([first.tensor]), Reference(trial), _is_non_finite)
    return findings


def _is_non_finite(trial: Trial, expected: Arrays) -> bool:
    return any(map(non_finite_kinds, trial.run().values()))


def _blame_meaning(findings: Findings, trial: Trial, engine: Engine, witness: Witness, wrong: list[str]) -> None:
    findings.cause = Unattributed("meaning")
    found = first_divergence(trial, interpret, witness, wrong) or first_divergence(trial, engine, witness, wrong)
    part = trial.up_to([found.tensor] if found else [name for name in trial.names if witness.knows(name)])
    findings.divergence = found
    findings.reproduce = lambda: cut_down(part, witness, lambda cut, expected: not cut.agrees(engine, expected))


def _blame_compiler(findings: Findings, trial: Trial, backend: Backend, reference: Arrays, wrong: list[str]) -> None:
    """Where the rewritten graph is wrong even when it is interpreted, nothing more has to be compiled."""
    rewritten, compiled = interpreting_after(backend.passes), compiling(backend)
    engine = compiled if trial.agrees(rewritten, reference) else rewritten
    found = first_divergence(trial, engine, Reference(trial), wrong)
    part = trial.up_to([found.tensor]) if found else trial
    expected = part.run() if found else reference
    if found:
        alone = cut_down(part, Reference(trial, engine), lambda cut, got: cut.agrees(interpret, got), deepest=1)
        findings.is_amplified = alone.trial is not part
    if part.agrees(rewritten, expected):
        findings.cause = wrong_kernel(part, backend, found.node if found else None) or Unattributed("code")
    else:
        findings.cause = wrong_rewrite(part, backend.passes, expected)
    findings.divergence = found
    findings.reproduce = lambda: cut_down(part, Reference(trial), lambda cut, _: not cut.agrees(compiled, cut.run()))

"""The CPU compiler: passes, lowering, the memory plan, the schedule, and then LLVM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensorkiln.backends.cpu import kernels
from tensorkiln.backends.cpu.constants import Constants
from tensorkiln.backends.cpu.fallback import fall_back
from tensorkiln.backends.cpu.isa.target import Target
from tensorkiln.backends.cpu.kernels.gemm.product import gains_from_bfloat16
from tensorkiln.backends.cpu.llvm.batches import KernelBatches
from tensorkiln.backends.cpu.llvm.code import Code, module_text
from tensorkiln.backends.cpu.lowering import GENERATORS, Lowering
from tensorkiln.backends.cpu.runtime.compiled import Compiled
from tensorkiln.backends.cpu.schedule import Schedule, launch_in_pieces
from tensorkiln.codegen.plan import steps
from tensorkiln.codegen.plan.handles import is_opaque, stored_type
from tensorkiln.codegen.plan.memory import MemoryPlan, plan_memory
from tensorkiln.codegen.plan.views import Buffer, View
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.operator import integers
from tensorkiln.ir.types import TensorType
from tensorkiln.ops.indexing import Scatter
from tensorkiln.ops.paged import WritePages
from tensorkiln.passes.driver import Pass
from tensorkiln.passes.fuse import Fuse
from tensorkiln.passes.matching import produced
from tensorkiln.passes.pipeline import common_passes
from tensorkiln.passes.precision import Bfloat16Products
from tensorkiln.passes.streaming import STREAMING
from tensorkiln.passes.subnormals import TinyWeights

_LONGEST_OPTIMISED_SCHEDULE = 200  # steps; LLVM's time grows faster than a function's length


def passes_for(target: Target, precision: str) -> Sequence[Pass]:
    narrowing = [Bfloat16Products(partial(gains_from_bfloat16, target))] if precision == "bf16" else []
    tiny = [TinyWeights()] if target.architecture == "x86_64" else []
    fusing = Fuse(GENERATORS.has_kernel, GENERATORS.takes_epilogue)
    return (*common_passes(signed=target.has_signed_dot, packed=True), *tiny, *narrowing, STREAMING, fusing)


@dataclass(frozen=True)
class Written:
    """A model's functions before LLVM has seen them. `compiled` has no objects yet."""

    kernels: dict[str, Code]
    entries: dict[str, Code]
    is_short: bool
    compiled: Compiled


def generate(
    graph: Graph, target: Target, release_source: Callable[[], None], *, timed: bool, fenced: bool
) -> Compiled:
    with KernelBatches(target) as batches:
        written = write_functions(graph, target, release_source, batches.add, timed=timed, fenced=fenced)
        objects = batches.objects(module_text(written.entries), optimise=written.is_short)
    return replace(written.compiled, objects=objects)


def write_functions(
    graph: Graph,
    target: Target,
    release_source: Callable[[], None],
    on_new_kernel: Callable[[str, Code], None] = lambda name, code: None,
    *,
    timed: bool = False,
    fenced: bool = False,
    owns_outputs: bool = False,
) -> Written:
    """With `owns_outputs`, no output is early: each is published, and none lies in an input."""
    lowering = Lowering(target, Constants(release_source, apart=fenced), kernels.movement.copy, fall_back)
    shapes = [value.shape for value in graph.inputs if isinstance(value.type, TensorType)]
    lowering.bound = set(symbols.symbols_in(size for shape in shapes for size in shape))
    given = sorted(lowering.bound, key=lambda symbol: symbol.serial)
    inputs = [_external(value) for value in graph.inputs]
    donated = {} if owns_outputs else _updates_in_place(graph)
    early = {
        position: lowering.temporary(value.dtype, value.shape) if owns_outputs else _external(value)
        for position, value in enumerate(graph.outputs)
        if position not in donated and not is_opaque(value.type) and symbols.symbols_in(value.shape) <= lowering.bound
    }
    lowering.on_new_kernel = on_new_kernel
    places = early | {output: inputs[position] for output, position in donated.items()}
    lowering.lower(graph, inputs, {graph.outputs[position]: view for position, view in places.items()})
    for position, value in enumerate(graph.outputs):
        if position in donated:
            continue
        if position in early:
            lowering.copy(lowering.view(value), view := early[position])
        elif (view := lowering.dense(value)).buffer and view.buffer.kind == "external" and owns_outputs:
            lowering.copy(view, view := lowering.temporary(view.dtype, view.shape))
        if owns_outputs or position not in early:
            lowering.steps.append(steps.Publish(position, view))
    early = {} if owns_outputs else early
    plan = plan_memory(lowering.steps, largest_fixed=-1) if fenced else plan_memory(lowering.steps)
    [scratch_bytes] = integers([lowering.scratch_memory.size])
    plan.offsets[lowering.scratch_memory] = plan.fixed_size
    externals = [view.buffer for view in (*inputs, *early.values()) if view.buffer]
    schedule = Schedule(target, plan, externals, given, timed=timed)
    entries = {"run": schedule.write(lowering.steps, scratch_bytes), "run_on_arrays": schedule.array_entry("run")}
    entries["launch_in_pieces"] = launch_in_pieces()
    is_short = sum(1 for _ in steps.walk(lowering.steps)) <= _LONGEST_OPTIMISED_SCHEDULE
    for key in ("arena", "threads"):
        schedule.frame.word(key)
    compiled = Compiled(
        objects=(),
        inputs=[value.type for value in graph.inputs],
        outputs=[value.type for value in graph.outputs],
        early=list(early),
        lendable=_lendable_slots(lowering.steps, plan),
        donated=donated,
        given=given,
        frame=schedule.frame,
        arena_size=plan.fixed_size,
        scratch_bytes=scratch_bytes,
        slot_count=plan.slot_count,
        constants={schedule.frame.word(buffer): block for buffer, block in lowering.constants.used_blocks().items()},
        failures=schedule.failures,
        launches=schedule.launches,
        opaque_constants=lowering.objects,
        host_calls=lowering.host_calls,
        fallbacks=frozenset(lowering.fallbacks),
    )
    return Written(lowering.functions, entries, is_short, compiled)


def _updates_in_place(graph: Graph) -> dict[int, int]:
    """The donations that are safe to take: the output is scattered into an input that nothing else reads."""
    found = {}
    for position, donation in graph.donations.items():
        update = produced(graph.outputs[position], Scatter) or produced(graph.outputs[position], WritePages)
        if not update or donation in update.inputs[1:] or graph.outputs.count(graph.outputs[position]) > 1:
            continue
        if update.inputs[0] is donation and len(donation.users) == 1 and not is_opaque(donation.type):
            found[position] = graph.inputs.index(donation)
    return found


def _lendable_slots(body: Sequence[steps.Step], plan: MemoryPlan) -> dict[int, int]:
    """For the outputs that fill a slot which is never swapped, that slot."""
    outputs = {
        plan.slots[buffer]: step.output
        for step in body
        if isinstance(step, steps.Publish)
        and (buffer := step.source.buffer) in plan.slots
        and buffer
        and buffer.kind == "temporary"
    }
    return {output: slot for slot, output in outputs.items()}


def _external(value: Value) -> View:
    type = stored_type(value.type)
    return View.dense(Buffer("external"), type.dtype, type.shape)

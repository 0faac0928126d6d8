"""The CPU backend: passes, lowering, the memory plan, the schedule, and then LLVM."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tensorkiln.backends import steps
from tensorkiln.backends.cpu import kernels
from tensorkiln.backends.cpu.code import module_text
from tensorkiln.backends.cpu.constants import Constants, trim_heap
from tensorkiln.backends.cpu.executable import Compiled, CpuExecutable
from tensorkiln.backends.cpu.fallback import fall_back
from tensorkiln.backends.cpu.kernels.product import gains_from_bfloat16
from tensorkiln.backends.cpu.linker import compile_object
from tensorkiln.backends.cpu.lowering import Lowering, find_generator, is_opaque, stored_type
from tensorkiln.backends.cpu.pool import MOST_THREADS
from tensorkiln.backends.cpu.schedule import Schedule
from tensorkiln.backends.cpu.target import available_cpus, choose_target
from tensorkiln.backends.memory import MemoryPlan, plan_memory
from tensorkiln.backends.views import Buffer, View
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.types import TensorType
from tensorkiln.passes.attention import ATTENTION
from tensorkiln.passes.decompose import DECOMPOSE
from tensorkiln.passes.deduplicate import Deduplicate
from tensorkiln.passes.driver import Pass, run_passes
from tensorkiln.passes.fuse import Fuse
from tensorkiln.passes.integer import DEQUANTIZE, INTEGER
from tensorkiln.passes.layout import LAYOUT
from tensorkiln.passes.patterns import PATTERNS
from tensorkiln.passes.precision import Bfloat16Products
from tensorkiln.passes.quantized import QUANTIZED
from tensorkiln.passes.simplify import SIMPLIFY
from tensorkiln.passes.weights import WEIGHTS
from tensorkiln.passes.widen import WIDEN

_LONGEST_OPTIMISED_SCHEDULE = 200  # steps; LLVM's time grows faster than a function's length
KERNEL_ATTRIBUTES = '"prefer-vector-width"="512" "min-legal-vector-width"="512" "no-builtins"'


def _takes_epilogue(node: Node) -> bool:
    generator = find_generator(node)
    return bool(generator and generator.takes_epilogue)


class CpuBackend:
    def __init__(
        self, target: str | None = None, threads: int | None = None, precision: str = "f32", *, timed: bool = False
    ) -> None:
        """With `timed`, the machine code also counts the cycles of each kernel."""
        self.target, self.timed = choose_target(target), timed
        self.threads = min(threads or available_cpus(), MOST_THREADS)
        narrowing: list[Pass] = []
        if precision == "bf16" and "avx512bf16" in self.target.features:
            narrowing.append(Bfloat16Products(partial(gains_from_bfloat16, self.target)))
        elif precision == "bf16":
            warnings.warn("this CPU or target has no bfloat16 dot instruction: computing in f32", stacklevel=4)
        self.passes: Sequence[Pass] = (
            WIDEN,
            SIMPLIFY,
            Deduplicate(),
            PATTERNS,
            ATTENTION,
            LAYOUT,
            replace(SIMPLIFY, name="simplify-layout"),
            QUANTIZED,
            INTEGER,
            DEQUANTIZE,
            replace(SIMPLIFY, name="simplify-integer"),
            WEIGHTS,
            DECOMPOSE,
            replace(SIMPLIFY, name="simplify-decomposed"),
            *narrowing,
            Fuse(lambda node: find_generator(node) is not None, _takes_epilogue),
        )

    def compile(self, graph: Graph, release_source: Callable[[], None] = lambda: None) -> CpuExecutable:
        run_passes(self.passes, graph)
        executable = CpuExecutable(self.generate(graph, release_source))
        trim_heap()
        return executable

    def generate(self, graph: Graph, release_source: Callable[[], None] = lambda: None) -> Compiled:
        lowering = Lowering(self.target, self.threads, Constants(release_source), kernels.copy, fall_back)
        shapes = [value.shape for value in graph.inputs if isinstance(value.type, TensorType)]
        lowering.bound = set(symbols.symbols_in(size for shape in shapes for size in shape))
        given = sorted(lowering.bound, key=lambda symbol: symbol.serial)
        inputs = [_external(value) for value in graph.inputs]
        early = {
            position: _external(value)
            for position, value in enumerate(graph.outputs)
            if not is_opaque(value.type) and symbols.symbols_in(value.shape) <= lowering.bound
        }
        lowering.lower(graph, inputs, {graph.outputs[position]: view for position, view in early.items()})
        for position, value in enumerate(graph.outputs):
            if position in early:
                lowering.copy(lowering.view(value), early[position])
            else:
                lowering.steps.append(steps.Publish(position, lowering.dense(value)))
        plan = plan_memory(lowering.steps)
        externals = [view.buffer for view in (*inputs, *early.values()) if view.buffer]
        schedule = Schedule(self.target, plan, externals, given, timed=self.timed)
        entries = {"run": schedule.write(lowering.steps, self.threads), "run_on_arrays": schedule.array_entry("run")}
        is_short = sum(1 for _ in steps.walk(lowering.steps)) <= _LONGEST_OPTIMISED_SCHEDULE
        objects = [
            compile_object(module_text(lowering.functions, KERNEL_ATTRIBUTES), self.target),
            compile_object(module_text(entries), self.target, optimise=is_short),
        ]
        for key in ("arena", "host", *lowering.constants.blocks):
            schedule.frame.word(key)
        return Compiled(
            objects=objects,
            threads=self.threads,
            inputs=[value.type for value in graph.inputs],
            outputs=[value.type for value in graph.outputs],
            early=list(early),
            lendable=_lendable_slots(lowering.steps, plan),
            given=given,
            frame=schedule.frame,
            arena_size=plan.fixed_size,
            slot_count=plan.slot_count,
            constants=lowering.constants.blocks,
            failures=schedule.failures,
            launches=schedule.launches,
            opaque_constants=lowering.objects,
            host_calls=lowering.host_calls,
            fallbacks=frozenset(lowering.fallbacks),
        )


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

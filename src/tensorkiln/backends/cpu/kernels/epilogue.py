"""Finishes a kernel's results while they are in registers: applies the fused formula, and stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cpu.code import Index, dot
from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.lowering import Job, Lowering
from tensorkiln.backends.cpu.vectors import Mask, Vectors
from tensorkiln.backends.formulas import compute_formula, cost_of
from tensorkiln.backends.numbers import Number
from tensorkiln.backends.views import View
from tensorkiln.ops.fused import Formula

Finish = Callable[[Sequence[Index], Number, Mask], None]


@dataclass(frozen=True)
class Epilogue:
    """`views` are the output and then the formula's other operands, all of the output's shape."""

    formula: Formula
    views: Sequence[View]

    @staticmethod
    def of(lowering: Lowering, job: Job) -> Epilogue:
        """The operands are contiguous or constant along the last axis."""
        operands = [lowering.view(operand) for operand in job.operands]
        operands = [view if view.strides[-1:] == (0,) else lowering.rows(view) for view in operands]
        output = lowering.result(job.output)
        return Epilogue(job.formula, [output, *(view.broadcast(output.shape) for view in operands)])

    @property
    def output(self) -> View:
        return self.views[0]

    @property
    def cost(self) -> int:
        return cost_of(self.formula) + len(self.views)

    def over(self, views: Sequence[View]) -> Epilogue:
        return Epilogue(self.formula, views)

    def map(self, rearrange: Callable[[View], View]) -> Epilogue:
        return self.over([rearrange(view) for view in self.views])

    def near(self, kernel: Kernel, origin: Sequence[Index]) -> Finish:
        """A function that finishes the vector at a displacement from `origin` along the last axes.

        Its calls must lie in one block, since an operand that they share is loaded once.
        """
        strides = [kernel.indices(view.strides) for view in self.views]
        bases = {
            place: kernel.pointer(view) + dot(origin, strides[place])
            for place, view in enumerate(self.views)
            if view.literal is None
        }
        loaded: dict[tuple[int, Index], Number] = {}

        def finish(displacement: Sequence[Index], result: Number, mask: Mask) -> None:
            vectors = result.machine
            assert isinstance(vectors, Vectors)
            offsets = [dot(displacement, each[-len(displacement) :]) for each in strides]
            operands = [result]
            for place, view in enumerate(self.views[1:], start=1):
                key = (place, offsets[place])
                if view.literal is not None:
                    loaded[key] = vectors.constant(view.literal, view.dtype)
                elif key not in loaded:
                    loaded[key] = vectors.load(bases[place] + offsets[place], mask, strides[place][-1])
                operands.append(loaded[key])
            result = compute_formula(self.formula, operands) if self.formula.steps else result
            vectors.store(bases[0] + offsets[0], result, mask)

        return finish

    def finish(self, kernel: Kernel, position: Sequence[Index], result: Number, mask: Mask) -> None:
        self.near(kernel, position)((0,), result, mask)

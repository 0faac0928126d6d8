"""Flash attention for texts that lie end to end. Blocks count from a text's start, so its place changes no bit."""

from __future__ import annotations

import functools
from dataclasses import replace

from tensorkiln.backends.cpu.kernels.attention.flash import FlashAttention
from tensorkiln.backends.cpu.llvm.code import Index, equal, larger, negated, smaller
from tensorkiln.backends.cpu.lowering import Lowering, Site, lowers
from tensorkiln.codegen.plan.views import View
from tensorkiln.codegen.scalar.formulas import FORMULAS
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.ir import symbols
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import INT32
from tensorkiln.ops.matmul import Attention
from tensorkiln.ops.ragged import BAD_BOUNDS, RaggedAttention


@lowers(RaggedAttention)
def ragged_attention(lowering: Lowering, site: Site) -> None:
    queries, keys, values = map(lowering.rows, site.inputs[:3])
    bounds, *biases = map(lowering.dense, site.inputs[3:])
    output, (tokens, heads, group, depth) = lowering.result(site.output, dense=True), queries.shape
    _check_bounds(lowering, bounds, tokens, biases[0].shape[-1] // 2 + 1 if biases else tokens)
    queries, output = (view.transposed([1, 2, 0, 3]) for view in (queries, output))
    keys, values = (
        view.restrided((heads, group, tokens, depth), (view.strides[1], 0, *view.strides[::2]))
        for view in (keys, values)
    )
    terms = [
        replace(bias, offset=bias.offset + bias.shape[-1] // 2).restrided(
            (heads, group, tokens, tokens), (*bias.strides[:2], -1, 1)
        )
        for bias in biases
    ]
    with lowering.kernel("ragged attention", site.multiply_adds) as kernel:
        operands = queries, keys.transposed([0, 1, 3, 2]), values, terms, output
        _Ragged(lowering, kernel, Attention(site.operator.scale), *operands).write_texts(site, bounds)


def _check_bounds(lowering: Lowering, bounds: View, tokens: Size, longest: Size) -> None:
    failure = lowering.failure(BAD_BOUNDS)
    with lowering.kernel("check bounds") as kernel:
        for _ in kernel.tasks((1,), bounds.count):
            last, total = kernel.index(bounds.count) - 2, kernel.index(tokens)
            for text in kernel.code.loop(0, last + 1):
                start, end = (kernel.tensor(bounds).at(text + step).load_integer() for step in (0, 1))
                is_short = (equal(text, 0) & negated(equal(start, 0))) | (equal(text, last) & (end < total))
                for _ in kernel.code.when(
                    is_short | (end < start) | (end > smaller(start + kernel.index(longest), total))
                ):
                    kernel.fail(failure, start, end)


class _Ragged(FlashAttention):
    def write_texts(self, site: Site, bounds: View) -> None:
        """A task has the blocks of queries that begin within one block's width of the row."""
        kernel, (heads, group, tokens, _) = self.kernel, self.output.shape
        self.before, self.after, self.sees_all = site.operator.before, site.operator.after, False
        grid = (symbols.ceiling_quotient(tokens, self.width), heads, group)
        for stretch, *head in kernel.tasks(grid, site.multiply_adds // self.lanes):
            lowest = stretch * self.width
            for text in self.code.loop(0, kernel.index(bounds.count) - 1):
                self.start, self.end = (kernel.tensor(bounds).at(text + step).load_integer() for step in (0, 1))
                first = self.start + (larger(lowest - self.start, 0) + self.width - 1) // self.width * self.width
                for _ in self.code.when(first < smaller(self.end, lowest + self.width)):
                    self.attend_block(head, first, smaller(self.end - first, self.width))

    def seen_keys(self, first: Index, count: int) -> tuple[Index, Index]:
        start = self.start if self.before is None else larger(self.start, first - self.before)
        return start, self.end if self.after is None else smaller(self.end, first + count + self.after)

    def hidden(self, key: Index, query: Index, place: int) -> Number | None:
        distances = self.vectors.lane_numbers() + self.vectors.from_index(query + place * self.lanes - key, INT32)
        sides = [] if self.before is None else [distances > self.before]
        sides += [] if self.after is None else [distances < -self.after]
        return functools.reduce(FORMULAS["or"], sides) if sides else None

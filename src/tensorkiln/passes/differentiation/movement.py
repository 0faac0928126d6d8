"""The rules of the operators that move elements."""

from __future__ import annotations

import numpy as np

from tensorkiln import builder
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT64
from tensorkiln.ops.indexing import Gather, Resize, Scatter
from tensorkiln.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose, replace_axis
from tensorkiln.passes.differentiation.table import Step, rule


@rule(Reshape)
def _reshape(step: Step) -> Value:
    return builder.reshape(step.gradient, step.x.shape)


@rule(Transpose)
def _transpose(step: Step) -> Value:
    return builder.transpose(step.gradient, np.argsort(step.operator.permutation).tolist())


@rule(Expand)
def _expand(step: Step) -> Value:
    return step.gradient


@rule(Concat)
def _concat(step: Step) -> Value:
    axis = step.operator.axis
    return builder.narrow(step.gradient, axis, sum(x.shape[axis] for x in step.operands[: step.at]), step.x.shape[axis])


@rule(Pad)
def _pad(step: Step) -> Value:
    x, every = step.operands[0], range(step.y.rank)
    inside = builder.take_ranges(
        step.gradient, {axis: (step.operator.before[axis], 1, x.shape[axis]) for axis in every}
    )
    if step.at == 0:
        return inside
    is_border = builder.apply(step.operator, builder.full(x.shape, False), builder.tensor(True))
    return builder.reduce("add", builder.where(is_border, step.gradient, 0), every, keep=False)


@rule(Slice)
def _slice(step: Step) -> Value:
    gradient = step.gradient
    for axis, (start, stride) in enumerate(zip(step.operator.starts, step.operator.steps, strict=True)):
        extent, count = step.x.shape[axis], gradient.shape[axis]
        if stride == 1:
            before, after = (
                replace_axis((0,) * gradient.rank, axis, width) for width in (start, extent - start - count)
            )
            gradient = builder.pad(gradient, before, after)
        else:
            shape = replace_axis(gradient.shape, axis, extent)
            gradient = _scattered(gradient, [builder.iota(count) * stride + start], axis, shape)
    return gradient


def _scattered(gradient: Value, indices: list[Value], axis: int, shape: symbols.Shape) -> Value:
    """The gradient of a `Gather`'s data, of this shape."""
    indexed, places = range(axis, axis + len(indices)), range(axis, axis + indices[0].rank)
    order = [*indexed, *(each for each in range(len(shape)) if each not in indexed)]
    updates = builder.transpose(gradient, [*places, *(each for each in range(gradient.rank) if each not in places)])
    zeros = builder.full([shape[each] for each in order], 0, gradient.dtype)
    return builder.transpose(builder.apply(Scatter("add"), zeros, updates, *indices), np.argsort(order).tolist())


@rule(Gather)
def _gather(step: Step) -> Value:
    return _scattered(step.gradient, list(step.operands[1:]), step.operator.axis, step.x.shape)


@rule(Scatter, "add")
def _scatter_add(step: Step) -> Value:
    return builder.apply(Gather(0), step.gradient, *step.operands[2:]) if step.at else step.gradient


@rule(Scatter, "replace")
def _scatter(step: Step) -> Value:
    """Of the updates of one place, only the last counts."""
    x, updates, *indices = step.operands
    if step.at == 0:
        return builder.apply(Scatter(), step.gradient, builder.full(updates.shape, 0, x.dtype), *indices)
    places = updates.shape[: indices[0].rank]
    turns = builder.reshape(builder.iota(symbols.product(places)), places)
    latest = builder.apply(Scatter(), builder.full(x.shape[: len(indices)], 0, INT64), turns, *indices)
    stays = builder.equal(builder.apply(Gather(0), latest, *indices), turns)
    stays = builder.reshape(stays, (*places, *(1,) * (updates.rank - len(places))))
    return builder.where(stays, builder.apply(Gather(0), step.gradient, *indices), 0)


@rule(Resize)
def _resize(step: Step) -> Value:
    """The axes are undone in turn, as far as that of a table of weights if its gradient is wanted."""
    gradient, (x, *tables), axes = step.gradient, step.operands, step.operator.axes
    for place, (axis, positions, weights) in enumerate(zip(axes, tables[::2], tables[1::2], strict=True)):
        spread = builder.unsqueeze(gradient, axis + 1)
        if step.at == 2 * place + 2:
            earlier = builder.apply(Resize(axes[place + 1 :]), x, *tables[step.at :]) if axes[place + 1 :] else x
            others = [each for each in range(spread.rank) if each not in (axis, axis + 1)]
            return builder.reduce("add", spread * builder.gather(earlier, positions, axis), others, keep=False)
        parts = spread * builder.reshape(weights, (*weights.shape, *(1,) * (x.rank - axis - 1)))
        gradient = _scattered(parts, [positions], axis, replace_axis(gradient.shape, axis, x.shape[axis]))
    return gradient

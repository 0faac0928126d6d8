"""Builds a graph's nodes again for several examples at once, whatever its model says about a batch.

A batched value has its examples end to end along its first axis.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorkiln import builder
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ops.elementwise import Pointwise
from tensorkiln.ops.indexing import Gather, Resize
from tensorkiln.ops.matmul import Attention, MatMul
from tensorkiln.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from tensorkiln.ops.reduction import ArgExtreme, Cumulative, Normalize, Reduce, Softmax
from tensorkiln.ops.windows import Conv, ConvTranspose, Pool


def batched_shape(value: Value, count: int) -> tuple[int, ...]:
    first, *others = builder.fixed(value.shape or (1,))
    return count * first, *others


def rebuild(
    nodes: Sequence[Node], shared: Mapping[Value, Value], batched: Mapping[Value, Value], count: int
) -> dict[Value, Value]:
    """With the active builder. The mappings have what stands for the nodes' inputs. Sizes are fixed."""
    twins, is_batched, active = {**shared, **batched}, set(batched), builder.active()
    for node in nodes:
        active.origins = node.origins
        operands = [twins[x] if x.constant is None else Value.of(x.constant) for x in node.inputs]
        flags = [x in is_batched for x in node.inputs]
        if not any(flags) or _keeps_examples_apart(node, flags):
            twins.update(zip(node.outputs, active.apply(node.operator, *operands), strict=True))
        else:
            twins[node.outputs[0]] = builder.reshape(
                _stacked(node, operands, flags, count), batched_shape(node.outputs[0], count)
            )
        is_batched.update(node.outputs if any(flags) else ())
    active.origins = ()
    return twins


def _keeps_examples_apart(node: Node, flags: Sequence[bool]) -> bool:
    """Whether the operator works as it is."""
    first = node.outputs[0].shape[:1]
    are_aligned = all(x.shape[:1] == (first if flag else (1,)) for x, flag in zip(node.inputs, flags, strict=True))
    match node.operator:
        case Conv() | ConvTranspose() | Pool():
            return not any(flags[1:])
        case Pointwise():
            return bool(first) and are_aligned
        case MatMul() | Attention():
            return are_aligned if node.outputs[0].rank > 2 else not any(flags[1:]) and len(flags) == 2
        case Reduce(axes=axes) | Normalize(axes=axes) | Resize(axes=axes):
            return bool(first) and 0 not in axes and not any(flags[1:])
        case Softmax(axis=axis) | Cumulative(axis=axis) | ArgExtreme(axis=axis) | Gather(axis=axis):
            return axis > 0 and not any(flags[1:])
        case Concat(axis=axis):
            return axis > 0 and all(flags)
        case Transpose(permutation=permutation):
            return permutation[:1] == (0,)
        case Pad(before=before, after=after):
            return before[:1] == after[:1] == (0,) and not flags[1]
    return False


def _stacked(node: Node, operands: Sequence[Value], flags: Sequence[bool], count: int) -> Value:
    """The result, with a new first axis for the examples."""
    if isinstance(operator := node.operator, Reshape):
        return operands[0]
    pairs = zip(operands, node.inputs, flags, strict=True)
    lifted = [builder.reshape(twin, (count if flag else 1, *own.shape)) for twin, own, flag in pairs]
    x = lifted[0]
    match operator:
        case Pointwise() | MatMul() | Attention():
            return builder.apply(operator, *lifted)
        case Concat(axis=axis):
            return builder.concat([builder.expand(each, (count, *each.shape[1:])) for each in lifted], axis + 1)
        case _ if any(flags[1:]):
            pass
        case Transpose(permutation=permutation):
            return builder.transpose(x, (0, *(axis + 1 for axis in permutation)))
        case Slice(starts=starts, steps=steps, shape=shape):
            return builder.apply(Slice((0, *starts), (1, *steps), (count, *shape)), x)
        case Expand(shape=shape):
            return builder.expand(x, (count, *shape))
        case Pad(before=before, after=after):
            return builder.apply(Pad((0, *before), (0, *after)), x, operands[1])
        case Reduce() | Normalize() | Resize():
            return builder.apply(replace(operator, axes=tuple(axis + 1 for axis in operator.axes)), x, *operands[1:])
        case Softmax() | Cumulative() | ArgExtreme() | Gather():
            return builder.apply(replace(operator, axis=operator.axis + 1), x, *operands[1:])
    raise UnsupportedError(f"{node.describe()} cannot be run on several examples at once")

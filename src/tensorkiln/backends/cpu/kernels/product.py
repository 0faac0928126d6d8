"""Matrix products and convolutions, as operands for the blocked loop nest.

A convolution's left operand is a view of its input with an axis for each axis of the window, so nothing is
unrolled in memory.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.conversions import is_native
from tensorkiln.backends.cpu.dots import BFLOAT16_DOT, Dot, integer_dot
from tensorkiln.backends.cpu.kernels.blocking import write_product
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.movement import write_padded
from tensorkiln.backends.cpu.kernels.pointwise import converted
from tensorkiln.backends.cpu.kernels.window import is_depthwise
from tensorkiln.backends.cpu.kernels.winograd import write_winograd
from tensorkiln.backends.cpu.kernels.winograd_plan import plan_axes
from tensorkiln.backends.cpu.lowering import Job, Lowering, lowers
from tensorkiln.backends.cpu.target import Target
from tensorkiln.backends.views import View
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.layout import estimate
from tensorkiln.ir.operator import Requirements, integers
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import BFLOAT16, FLOAT32, Array
from tensorkiln.ops.matmul import MatMul, product_dtype
from tensorkiln.ops.windows import Conv

_SHALLOWEST_BFLOAT16 = 16
_MOST_PLANAR_CHANNELS = 16  # an input with so few channels is read as it lies, in any layout


def _is_native(job: Job) -> bool:
    """bfloat16 data meets float32 weights only where the backend's own pass has arranged it."""
    return is_native(job.inputs[1].dtype)


def gains_from_bfloat16(target: Target, node: Node) -> bool:
    """The dot instruction takes pairs, and doubles the speed, which Winograd's method may beat."""
    weights = integers(node.inputs[1].shape)
    if weights[-2] % 2 or weights[-2] < _SHALLOWEST_BFLOAT16:
        return False
    if isinstance(node.operator, Conv) and node.operator.groups == 1:
        return not plan_axes(target, node.operator.window, node.output.shape[1:-1], *weights[-2:], least_gain=2)
    return True


@lowers(MatMul, when=_is_native, epilogue=True)
def matmul(lowering: Lowering, job: Job) -> None:
    left, right = job.inputs
    depth, dot = right.shape[-2], _dot(lowering, job)
    after = (*(0,) * (left.rank - 1), -depth % dot.group if dot else 0)
    source, epilogue = _left_operand(lowering, left, dot, (0,) * left.rank, after, 0), Epilogue.of(lowering, job)
    source = source.broadcast((*epilogue.output.shape[:-1], depth))
    matrices = lowering.view(right) if right.constant is None else right.constant
    dtype = product_dtype(left.tensor, right.tensor, Requirements())
    write_product(lowering, "matmul", source, matrices, epilogue, dtype, dot)


@lowers(Conv, when=lambda job: _is_native(job) and not is_depthwise(job), epilogue=True)
def convolution(lowering: Lowering, job: Job) -> None:
    (x, weights), window, groups = job.inputs, job.operator.window, job.operator.groups
    *_, depth, channels = weights.shape
    if groups == 1 and weights.constant is not None and x.dtype == FLOAT32:
        axes = plan_axes(lowering.target, window, job.output.shape[1:-1], *weights.constant.shape[-2:])
        if axes:
            return write_winograd(lowering, lowering.rows(x), weights.constant, axes, Epilogue.of(lowering, job))
    dot = _dot(lowering, job)
    slack = dot.group - 1 if dot and depth % dot.group != 0 else 0  # the last word of a row reaches past it
    before, after = (0, *window.before, 0), (0, *window.after[:-1], window.after[-1] + slack, 0)
    source, epilogue = _left_operand(lowering, x, dot, before, after, job.operator.fill), Epilogue.of(lowering, job)
    batch_stride, *strides, channel_stride = source.strides
    patches = source.restrided(
        (groups, *epilogue.output.shape[:-1], *window.taps, depth),
        (
            channel_stride * depth,
            batch_stride,
            *(stride * step for stride, step in zip(strides, window.strides, strict=True)),
            *(stride * step for stride, step in zip(strides, window.dilations, strict=True)),
            channel_stride,
        ),
    )
    rank = x.rank
    epilogue = epilogue.map(
        lambda view: view.split(-1, groups, channels // groups).transposed([rank - 1, *range(rank - 1), rank])
    )
    flat = (*(1,) * (rank - 2), symbols.product(weights.shape[:-1]), groups, channels // groups)
    order = (rank - 1, *range(rank - 1), rank)
    matrices: Array | View
    if weights.constant is None:
        matrices = lowering.reshaped(lowering.view(weights), flat).transposed(order)
    else:
        matrices = weights.constant.reshape(flat).transpose(order)  # type: ignore[arg-type]
    dtype = product_dtype(x.tensor, weights.tensor, Requirements())
    write_product(lowering, "convolution", patches, matrices, epilogue, dtype, dot)


def _dot(lowering: Lowering, job: Job) -> Dot | None:
    left, right = job.inputs
    if left.dtype == BFLOAT16:
        return BFLOAT16_DOT
    if right.constant is None or not right.constant.size or left.dtype.itemsize > 1:
        return None
    return integer_dot(lowering.target, left.dtype, right.dtype)


def _left_operand(lowering: Lowering, x: Value, dot: Dot | None, before: Shape, after: Shape, fill: int) -> View:
    """Padded, and in the element type that the tile reads."""
    source = lowering.view(x)
    if dot and dot.left != source.dtype:
        source = converted(lowering, source, dot.left)
    if dot or estimate(source.shape[-1]) > _MOST_PLANAR_CHANNELS:
        source = lowering.rows(source)
    shape = tuple(a + size + b for a, size, b in zip(before, source.shape, after, strict=True))
    if shape == source.shape:
        return source
    padded = lowering.temporary(source.dtype, shape, None if dot else source.memory_order())
    write_padded(lowering, source, lowering.constants.add(np.array(fill, source.dtype)), before, padded)
    return padded

"""Operators that rearrange: views where they can be, and copies where they must."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorkiln.backends.cpu.code import Condition, Index, Pointer, smaller, within
from tensorkiln.backends.cpu.kernels.traversal import coordinate, traverse
from tensorkiln.backends.cpu.lowering import Job, Lowering, lowers
from tensorkiln.backends.cpu.vectors import Variable, Vectors
from tensorkiln.backends.views import View, merge_axes
from tensorkiln.ir import symbols
from tensorkiln.ir.layout import estimate
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import INT32
from tensorkiln.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose

_SHORTEST_TRANSPOSED_AXIS = 5  # a shorter one is read by strided loads


@lowers(Reshape, Transpose, Slice, Expand)
def rearranged_view(lowering: Lowering, job: Job) -> None:
    view = lowering.view(job.inputs[0])
    match job.operator:
        case Reshape(shape):
            view = lowering.reshaped(view, shape)
        case Transpose(permutation):
            view = view.transposed(permutation)
        case Slice(starts, steps, shape):
            view = view.sliced(starts, steps, shape)
    lowering.views[job.output] = view.broadcast(job.output.shape)


@lowers(Concat)
def concat(lowering: Lowering, job: Job) -> None:
    for position, value in enumerate(job.inputs):
        lowering.copy(lowering.view(value), lowering.part(job.node, position))


def _as_bits(view: View) -> View:
    """So that all types of one width share a kernel."""
    dtype = np.dtype(f"uint{8 * view.dtype.itemsize}")
    literal = None if view.literal is None else np.array(view.literal, view.dtype).view(dtype)[()]
    return replace(view, dtype=dtype, literal=literal)


def copy(lowering: Lowering, source: View, destination: View) -> None:
    order = destination.memory_order()
    views = [_as_bits(view).broadcast(destination.shape).transposed(order) for view in (destination, source)]
    destination, source = merge_axes(views)
    if destination.has_dense_rows and source.strides[-1] not in (0, 1) and 1 in source.strides:
        axis = source.strides.index(1)
        if estimate(source.shape[axis]) >= _SHORTEST_TRANSPOSED_AXIS:
            moved = [*(other for other in range(source.rank - 1) if other != axis), axis, source.rank - 1]
            return _transposing_copy(lowering, source.transposed(moved), destination.transposed(moved))
    with lowering.kernel("copy") as kernel:
        for cursor in traverse(kernel, [destination, source]):
            cursor.store(0, cursor.load(1))
    return None


def transpose_square(
    vectors: Vectors,
    source: Pointer,
    source_stride: Index,
    destination: Pointer,
    destination_stride: Index,
    rows: Index,
    columns: Index,
) -> None:
    """Reads up to a vector of `rows`, each of up to a vector of `columns`, and writes them as columns."""
    row_mask, column_mask = vectors.first(rows), vectors.first(columns)
    read = [vectors.load(source + smaller(row, rows - 1) * source_stride, column_mask) for row in range(vectors.lanes)]
    for column, vector in enumerate(vectors.transpose(read)):
        for _ in vectors.code.when(column < columns):
            vectors.store(destination + column * destination_stride, vector, row_mask)


def _transposing_copy(lowering: Lowering, source: View, destination: View) -> None:
    """The source is contiguous along the last axis but one, and the destination along the last."""
    *outer, height, width = destination.shape
    with lowering.kernel("transpose") as kernel:
        vectors = kernel.vectors_for(source.dtype)
        read, written, lanes = kernel.tensor(source), kernel.tensor(destination), vectors.lanes
        grid = (*outer, symbols.ceiling_quotient(height, lanes), symbols.ceiling_quotient(width, lanes))
        for *leading, row_block, column_block in kernel.tasks(grid, symbols.product(grid) * lanes * 8):
            corner = (*leading, row_block * lanes, column_block * lanes)
            left = [
                lanes if size % lanes == 0 else kernel.index(size) - at
                for size, at in zip((height, width), corner[-2:], strict=True)
            ]
            for is_whole in kernel.code.cases((left[0] >= lanes) & (left[1] >= lanes)):
                rows, columns = (lanes, lanes) if is_whole else left
                transpose_square(
                    vectors, read.at(*corner), read.strides[-1], written.at(*corner), written.strides[-2], columns, rows
                )


@lowers(Pad)
def pad(lowering: Lowering, job: Job) -> None:
    source, fill = map(lowering.view, job.inputs)
    write_padded(lowering, source, fill, job.operator.before, lowering.result(job.output))


def write_padded(lowering: Lowering, source: View, fill: View, before: Shape, destination: View) -> None:
    """One pass over the destination, whose vectors take from the source the lanes that it covers."""
    shape = destination.shape
    padded = [axis for axis, size in enumerate(shape) if size != source.shape[axis]]
    if not padded:
        return lowering.copy(source, destination)
    # An axis of size 1 has lost its stride, but the position along it is 0 wherever the source is read.
    shifted = replace(source.sliced(tuple(-width for width in before), (1,) * len(shape), shape), literal=None)
    inner = [axis for axis in destination.memory_order() if shape[axis] != 1]
    ranges: list[tuple[View, symbols.Size, symbols.Size]] = []
    for axis in padded:
        # A coordinate that runs on through the unpadded axes inside it lets those merge into long rows.
        within_axis = inner[inner.index(axis) + 1 :] if axis in inner else [axis]
        position, unit = coordinate(shape, axis), symbols.product(())
        if not set(within_axis) & set(padded):
            strides, unit = [0 * unit] * len(shape), 1
            for other in (*within_axis[::-1], axis):
                strides[other], unit = unit, unit if other == axis else unit * shape[other]
            position = position.restrided(shape, tuple(strides))
        ranges.append((position, before[axis] * unit, source.shape[axis] * unit))
    views = [_as_bits(destination), _as_bits(shifted), _as_bits(fill).restrided(shape, (0,) * len(shape))]
    with lowering.kernel("pad") as kernel:
        for cursor in traverse(kernel, [*views, *(position for position, _, _ in ranges)]):
            vectors, mask, result = cursor.vectors, cursor.mask, Variable(cursor.load(2))
            inside: Condition = True
            for place, (_, start, count) in enumerate(ranges, start=len(views)):
                first = cursor.offset(place) - kernel.index(start)
                if cursor.stride(place) == 0:
                    inside &= within(first, kernel.index(count))
                    continue
                lanes = vectors.lane_numbers()
                bounds = (
                    smaller(smaller(0, first) * -1, vectors.lanes),
                    smaller(kernel.index(count) - first, vectors.lanes),
                )
                covered = (lanes >= vectors.from_index(bounds[0], INT32)) & (
                    lanes < vectors.from_index(bounds[1], INT32)
                )
                inside &= bounds[1] > 0
                mask = covered if mask is None else covered & mask
            if mask is not None and cursor.stride(1) == 0:  # a repeated element is read whatever the mask
                inside &= vectors.any(mask)
            for _ in kernel.code.when(inside):
                loaded = replace(cursor, mask=mask).load(1)
                result.set(loaded if mask is None else mask.select(loaded, result.get()))
            cursor.store(0, result.get())
    return None

"""Scales for tensors, slices and blocks, and products of bytes."""

from collections.abc import Callable

from tensorkiln import builder
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import INT8, INT32, UINT8
from tensorkiln.ops.movement import replace_axis


def _is_single(parameter: Value) -> bool:
    return parameter.tensor.count == 1


def by_granularity(
    formula: Callable[..., Value], x: Value, parameters: tuple[Value, Value], axis: int, block_size: int
) -> Value:
    """Applies the formula with a scale and a zero point for the tensor, for each slice, or for each block."""
    if block_size < 0:
        raise ModelError(f"the block size {block_size} is negative")
    if all(map(_is_single, parameters)) or x.rank == 0:
        return formula(x, *(builder.reshape(parameter, ()) for parameter in parameters))
    axis = 0 if x.rank == 1 else builder.axis_of(x, axis)
    extent = x.shape[axis]
    if not block_size:
        if any(parameter.rank > 1 for parameter in parameters):
            raise ModelError("a scale or a zero point of rank 2 or more needs a block size")
        return formula(x, *(builder.along(parameter, axis, x.rank) for parameter in parameters))
    blocks = symbols.ceiling_quotient(extent, block_size)
    whole = blocks * block_size == extent

    def spread(parameter: Value) -> Value:
        if parameter.rank == 0:
            return parameter
        expected = replace_axis(x.shape, axis, blocks)
        builder.active().same_shape(parameter.shape, expected, "a scale or a zero point and the blocks")
        if whole:
            return builder.unsqueeze(parameter, axis + 1)
        return builder.gather(parameter, builder.iota(extent) / block_size, axis)

    split = builder.reshape(x, replace_axis(x.shape, axis, blocks, block_size)) if whole else x
    return builder.reshape(formula(split, *map(spread, parameters)), x.shape)


def quantize_dynamically(x: Value) -> list[Value]:
    """Unsigned bytes that span the tensor's own range, with their scale and zero point."""
    lowest = builder.minimum(builder.reduce("minimum", x, range(x.rank), keep=False), 0)
    highest = builder.maximum(builder.reduce("maximum", x, range(x.rank), keep=False), 0)
    scale = builder.where(builder.equal(lowest, highest), 1, (highest - lowest) / 255)
    zero_point = builder.quantize(-lowest, scale, builder.tensor(0, UINT8))
    return [builder.quantize(x, scale, zero_point), scale, zero_point]


def by_row(parameter: Value) -> Value:
    return builder.unsqueeze(parameter, 1) if parameter.rank == 1 and not _is_single(parameter) else parameter


def _offset(zero_point: Value | None) -> Value | None:
    """Int32, or None for one that is known to be zero."""
    if zero_point is None or (zero_point.constant is not None and not zero_point.constant.any()):
        return None
    return builder.cast(zero_point, INT32)


def integer_matmul(a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None) -> Value:
    """Zero points become corrections from row and column sums, so that the product stays one of bytes."""
    if not {a.dtype, b.dtype} <= {INT8, UINT8}:
        raise ModelError(f"{a.type} and {b.type} are not both bytes")
    if b.rank == 1:
        return builder.squeeze(integer_matmul(a, builder.unsqueeze(b, 1), a_zero_point, b_zero_point), -1)
    if a.rank == 1:
        return builder.squeeze(integer_matmul(builder.unsqueeze(a, 0), b, a_zero_point, b_zero_point), -2)
    result, a_offset, b_offset = builder.matmul(a, b), _offset(a_zero_point), _offset(b_zero_point)
    if a_offset is not None:
        columns = builder.reduce("add", builder.cast(b, INT32), [-2])
        result = result - by_row(a_offset) * (columns if b_offset is None else columns - b_offset * b.shape[-2])
    if b_offset is not None:
        result = result - builder.reduce("add", builder.cast(a, INT32), [-1]) * b_offset
    return result


def fake_quantize(x: Value, low: Value, high: Value, bits: int, narrow_range: bool) -> Value:
    """Rounds to the steps of a float32 range, which moves so that zero is one of them. Halves round up."""
    if not 2 <= bits <= 16:
        raise ModelError(f"{bits} bits cannot span a range")
    steps = (1 << bits) - 1 - narrow_range
    scale = (high - low) / steps
    zero = builder.clip(builder.floor(-low / scale + 0.5), 0, steps)
    lowest, highest = -zero * scale, (steps - zero) * scale
    shifted = builder.clip(builder.widened(x), lowest, highest) - lowest
    return builder.floor(shifted * (1 / scale) + 0.5) * scale + lowest

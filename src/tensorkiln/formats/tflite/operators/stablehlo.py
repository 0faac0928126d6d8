"""The StableHLO operators that converters leave in TFLite files: arithmetic, shapes, products and control flow."""

import operator
import string
from collections.abc import Sequence
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import windows
from tensorkiln.composites.einsum import einsum
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.operators import arithmetic, control, functions
from tensorkiln.formats.tflite.operators.casts import declared_dtype
from tensorkiln.formats.tflite.operators.functions import binary, unary
from tensorkiln.formats.tflite.operators.shapes import spread
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape
from tensorkiln.ir.types import INT64
from tensorkiln.ops.windows import Window
from tensorkiln.passes.specialise import Subgraph

Integers = tuple[int, ...]

_UNARY = {
    "ABS": "absolute",
    "COSINE": "cos",
    "EXPONENTIAL": "exp",
    "FLOOR": "floor",
    "LOG": "log",
    "LOGISTIC": "sigmoid",
    "NEGATE": "negate",
    "TANH": "tanh",
}
_BINARY = {"DIVIDE": "divide", "POWER": "power", "REMAINDER": "remainder", "SUBTRACT": "subtract"}
_COMPARISONS = {
    "EQ": builder.equal,
    "NE": functions.not_equal,
    "GE": operator.ge,
    "GT": operator.gt,
    "LE": operator.le,
    "LT": operator.lt,
}

for _name, _function in _UNARY.items():
    imports(f"STABLEHLO_{_name}")(unary(_function))
for _name, _function in _BINARY.items():
    imports(f"STABLEHLO_{_name}")(binary(_function))
imports("STABLEHLO_ADD")(arithmetic.add)
imports("STABLEHLO_MULTIPLY")(arithmetic.multiply)
imports("STABLEHLO_MAXIMUM")(arithmetic.maximum)
imports("STABLEHLO_MINIMUM")(arithmetic.minimum)
imports("STABLEHLO_RSQRT")(functions.inverse_root)
imports("STABLEHLO_SELECT")(functions.select)
imports("STABLEHLO_AND", raw=True)(binary("and"))
imports("STABLEHLO_OR", raw=True)(binary("or"))
imports("STABLEHLO_SHIFT_LEFT", raw=True)(binary("shift_left"))
imports("STABLEHLO_WHILE", raw=True)(control.while_)


@imports("STABLEHLO_CBRT")
def cube_root(x: Value) -> Value:
    wide = builder.widened(x)
    return builder.elementwise("sign", wide) * builder.elementwise("power", builder.absolute(wide), 1 / 3)


@imports("STABLEHLO_CLAMP")
def clamp(lowest: Value, x: Value, highest: Value) -> Value:
    return builder.clip(x, lowest, highest)


@imports("STABLEHLO_COMPARE")
def compare(a: Value, b: Value, *, comparison_direction: str = "EQ", compare_type: str = "") -> Value:
    direction = comparison_direction.removeprefix("STABLEHLO_COMPARISON_DIRECTION_")
    if direction not in _COMPARISONS or compare_type.endswith("TOTAL_ORDER"):
        raise UnsupportedError(f"the comparison {direction} of the type {compare_type}")
    return builder.tensor(_COMPARISONS[direction](a, b))


def _declared_shape(tensor: Tensor) -> Shape:
    if tensor.signature != tensor.shape:
        raise UnsupportedError("a result whose sizes are open")
    return tensor.shape


@imports("STABLEHLO_RESHAPE")
def reshape(x: Value, *, output_tensors: tuple[Tensor, ...]) -> Value:
    return builder.reshape(x, output_tensors[0].signature)


@imports("STABLEHLO_BROADCAST_IN_DIM")
def broadcast(x: Value, *, broadcast_dimensions: Integers = (), output_tensors: tuple[Tensor, ...]) -> Value:
    shape = _declared_shape(output_tensors[0])
    rest = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return builder.expand(
        placed(builder.reshape(x, (*x.shape, *(1,) * len(rest))), [*broadcast_dimensions, *rest]), shape
    )


@imports("STABLEHLO_IOTA")
def iota(*, iota_dimension: int = 0, output_tensors: tuple[Tensor, ...]) -> Value:
    shape = _declared_shape(output_tensors[0])
    positions = builder.cast(builder.iota(shape[iota_dimension]), declared_dtype(output_tensors[0]))
    return builder.expand(builder.along(positions, iota_dimension, len(shape)), shape)


@imports("STABLEHLO_CONCATENATE")
def concatenate(first: Value, *rest: Value, dimension: int = 0) -> Value:
    return builder.concat([first, *rest], dimension)


@imports("STABLEHLO_TRANSPOSE")
def transpose(x: Value, *, permutation: Integers = ()) -> Value:
    return builder.transpose(x, permutation)


def placed(x: Value, axes: Sequence[int]) -> Value:
    """Each axis goes to the place that is named for it."""
    if sorted(axes) != list(range(x.rank)):
        raise ModelError(f"{list(axes)} does not name each of {x.rank} axes once")
    return builder.transpose(x, sorted(range(x.rank), key=axes.__getitem__))


@imports("STABLEHLO_SLICE")
def slice_(x: Value, *, start_indices: Integers = (), limit_indices: Integers = (), strides: Integers = ()) -> Value:
    ranges = zip(x.shape, start_indices, limit_indices, strides, strict=True)
    return builder.take_ranges(x, {axis: builder.slice_range(*each) for axis, each in enumerate(ranges)})


@imports("STABLEHLO_PAD")
def pad(
    x: Value,
    filler: Value,
    *,
    edge_padding_low: Integers = (),
    edge_padding_high: Integers = (),
    interior_padding: Integers = (),
) -> Value:
    return builder.pad(spread(x, interior_padding, filler), edge_padding_low, edge_padding_high, filler)


def dilated(x: Value, dilations: Integers, padding: Integers, filler: Value) -> Value:
    """`padding` has each axis's two widths in turn."""
    return pad(
        x,
        filler,
        edge_padding_low=padding[::2],
        edge_padding_high=padding[1::2],
        interior_padding=tuple(step - 1 for step in dilations),
    )


@imports("STABLEHLO_DOT_GENERAL", ignores=("precision_config",))
def dot(
    a: Value,
    b: Value,
    *,
    lhs_batching_dimensions: Integers = (),
    rhs_batching_dimensions: Integers = (),
    lhs_contracting_dimensions: Integers = (),
    rhs_contracting_dimensions: Integers = (),
    output_tensors: tuple[Tensor, ...],
) -> Value:
    left, right = string.ascii_lowercase[: a.rank], list(string.ascii_uppercase[: b.rank])
    shared = lhs_batching_dimensions + lhs_contracting_dimensions
    for own, other in zip(shared, rhs_batching_dimensions + rhs_contracting_dimensions, strict=True):
        right[other] = left[own]
    kept = [left[axis] for axis in (*lhs_batching_dimensions, *(axis for axis in range(a.rank) if axis not in shared))]
    equation = f"{left},{''.join(right)}->{''.join([*kept, *filter(str.isupper, right)])}"
    return einsum(equation, [_as_result(x, output_tensors[0]) for x in (a, b)])


def _as_result(x: Value, result: Tensor) -> Value:
    """Products may be summed in a wider type than their operands'."""
    return builder.widened(x if result.is_quantized else builder.cast(x, declared_dtype(result)))


@imports("STABLEHLO_CONVOLUTION", ignores=("precision_config",))
def convolution(
    x: Value,
    kernel: Value,
    *,
    window_strides: Integers = (),
    padding: Integers = (),
    lhs_dilation: Integers = (),
    rhs_dilation: Integers = (),
    window_reversal: tuple[bool, ...] = (),
    input_batch_dimension: int = 0,
    input_feature_dimension: int = 0,
    input_spatial_dimensions: Integers = (),
    kernel_input_feature_dimension: int = 0,
    kernel_output_feature_dimension: int = 0,
    kernel_spatial_dimensions: Integers = (),
    output_batch_dimension: int = 0,
    output_feature_dimension: int = 0,
    output_spatial_dimensions: Integers = (),
    feature_group_count: int = 1,
    batch_group_count: Literal[0, 1] = 1,
    output_tensors: tuple[Tensor, ...],
) -> Value:
    x, kernel = (_as_result(each, output_tensors[0]) for each in (x, kernel))
    x = builder.transpose(x, (input_batch_dimension, *input_spatial_dimensions, input_feature_dimension))
    order = (*kernel_spatial_dimensions, kernel_input_feature_dimension, kernel_output_feature_dimension)
    kernel, ones, none = builder.transpose(kernel, order), (1,) * (x.rank - 2), (0,) * (x.rank - 2)
    for axis, is_reversed in enumerate(window_reversal):
        kernel = builder.flip(kernel, axis) if is_reversed else kernel
    x = dilated(x, (1, *(lhs_dilation or ones), 1), (0, 0, *(padding or none * 2), 0, 0), builder.tensor(0, x.dtype))
    window = Window(builder.fixed(kernel.shape[:-2]), window_strides or ones, rhs_dilation or ones, none, none)
    result = windows.conv(x, kernel, window, max(feature_group_count, 1))
    return placed(result, (output_batch_dimension, *output_spatial_dimensions, output_feature_dimension))


@imports("STABLEHLO_CASE", raw=True)
def case(index: Value, *operands: Value, **branches: Subgraph) -> list[Value]:
    """An index that names no branch takes the last."""
    chosen = builder.size(builder.cast(index, INT64))

    def among(first: int, stop: int) -> list[Value]:
        if stop - first <= 1:
            return branches[f"branch{first}_subgraph"](*operands)
        middle = (first + stop) // 2
        is_before = symbols.less_equal(0, chosen) * symbols.less(chosen, middle)
        return builder.branch(is_before, lambda: among(first, middle), lambda: among(middle, stop))

    return among(0, len(branches))


@imports(
    "STABLEHLO_COMPOSITE", raw=True, ignores=("name", "composite_attributes", "composite_attributes_format", "version")
)
def composite(*operands: Value, decomposition_subgraph: Subgraph) -> list[Value]:
    """The name and the attributes only let a runtime put a kernel of its own in place of the subgraph."""
    return decomposition_subgraph(*operands)

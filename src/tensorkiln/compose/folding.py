"""What is folded: constants, and small tensors of symbolic sizes, so that shapes need no nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.operator import Operator
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, TensorType, is_float
from tensorkiln.ops.elementwise import Cast, Elementwise
from tensorkiln.ops.indexing import Gather, Scatter
from tensorkiln.ops.reduction import Reduce
from tensorkiln.ops.sizes import FromSizes
from tensorkiln.ops.windows import Conv, Pool

MOST_ELEMENTS = 64
_FREELY_FOLDED_ELEMENTS = 1 << 20  # past this, a result is folded only if it is not much larger than its inputs
_MOST_FOLDED_PRODUCTS = 1 << 36  # a few seconds; more is left to the run, which can be given a timeout
_MOST_FOLDED_TAPS = 1 << 12  # NumPy is called for each
_LONGEST_FORMULA, _DEEPEST_FORMULA = 256, 64
_TRACKED_TYPES = (BOOL, INT32, INT64, FLOAT32, FLOAT64)  # floats only while they hold whole numbers


def is_worth_folding(operator: Operator, inputs: Sequence[TensorType], results: Sequence[TensorType]) -> bool:
    """For an operator on constants."""
    counts, work = [sum(type.count for type in results)], operator.multiply_adds(inputs, results)
    if isinstance(operator, Conv | Pool):
        window, (batch, *spatial, channels) = operator.window, inputs[0].shape
        padded = map(sum, zip(window.before, spatial, window.after, strict=True))
        counts.append(symbols.product([batch, *padded, channels]))
        if math.prod(window.taps) > _MOST_FOLDED_TAPS:
            return False
    allowed = max(_FREELY_FOLDED_ELEMENTS, 4 * sum(symbols.upper_bound(type.count) for type in inputs))
    return max(map(symbols.upper_bound, counts)) <= allowed and symbols.upper_bound(work) <= _MOST_FOLDED_PRODUCTS


def elements_of(value: Value) -> Array | None:
    """The value as an object array of sizes, if it is small and known up to symbols."""
    if value.producer and isinstance(operator := value.producer.operator, FromSizes):
        return np.array(operator.elements, object).reshape(operator.shape)
    array = value.constant
    if array is None or array.size > MOST_ELEMENTS or array.dtype not in _TRACKED_TYPES:
        return None
    if is_float(array.dtype) and not ((np.abs(array) <= 2**24) & (array == np.rint(array))).all():
        return None
    return array.astype(INT64).astype(object)


def rearrangement_behind(value: Value) -> Node | None:
    """The value's producer, if it only moves the elements of small int64 tensors."""
    if not (node := value.producer) or next(node.operator.sizes(), None) is not None:
        return None
    if not node.operator.moves_data or isinstance(node.operator, Gather):
        return None
    counts = [x.tensor.count if x.dtype == INT64 else None for x in (*node.inputs, value)]
    return node if all(isinstance(count, int) and count <= MOST_ELEMENTS for count in counts) else None


def _is_short(size: Size) -> bool:
    """Squaring a size again and again would give exponentially many terms. The run computes what is not folded."""
    terms = size.terms if isinstance(size, symbols.Expression) else {(): size}
    length = sum(len(term) + factor.bit_length() // 64 for term, factor in terms.items())
    return length <= _LONGEST_FORMULA and symbols.depth(size) <= _DEEPEST_FORMULA


def _magnitude(size: Size) -> Size:
    return symbols.maximum(size, -size)


def _sign(size: Size) -> Size:
    return symbols.less(0, size) - symbols.less(size, 0)


def _truncating_quotient(a: Size, b: Size) -> Size:
    negative_a, negative_b = symbols.less(a, 0), symbols.less(b, 0)
    return symbols.quotient(_magnitude(a), _magnitude(b)) * (1 - 2 * negative_a) * (1 - 2 * negative_b)


def _nonzero(size: Size) -> Size:
    return size if symbols.lower_bound(size) >= 0 and symbols.upper_bound(size) <= 1 else 1 - symbols.equal(size, 0)


_Rules = Mapping[str, Callable[..., Size]]
_ON_ANY: _Rules = {
    "minimum": symbols.minimum,
    "maximum": symbols.maximum,
    "equal": symbols.equal,
    "less": symbols.less,
    "less_equal": symbols.less_equal,
    "where": symbols.select,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negate": lambda a: -a,
    "absolute": _magnitude,
    "sign": _sign,
    **dict.fromkeys(("floor", "ceil", "round"), lambda a: a),
}
_ON_INTEGERS: _Rules = {
    **_ON_ANY,
    "divide": _truncating_quotient,
    "modulo": lambda a, b: (a - symbols.quotient(a, b) * b) * _nonzero(b),
    "remainder": lambda a, b: (a - _truncating_quotient(a, b) * b) * _nonzero(b),
}
_ON_BOOLS: _Rules = {
    **_ON_ANY,
    "and": symbols.minimum,
    "or": symbols.maximum,
    "xor": lambda a, b: 1 - symbols.equal(a, b),
    "not": lambda a: 1 - a,
}


def fold_sizes(operator: Operator, inputs: Sequence[Value], result: TensorType) -> Array | None:
    """The operator's result as an object array of sizes, where that can be said."""
    count = result.count
    if not inputs or result.dtype not in _TRACKED_TYPES or not isinstance(count, int) or count > MOST_ELEMENTS:
        return None
    arrays = []
    for value in inputs:
        if (array := elements_of(value)) is None:
            return None
        arrays.append(array)
    if next(operator.sizes(), None) is not None:
        return None
    match operator:
        case Elementwise(function):
            dtype = inputs[-1].dtype
            rules = _ON_BOOLS if dtype == BOOL else _ON_ANY if is_float(dtype) else _ON_INTEGERS
            is_simple = all(_is_short(size) for array in arrays for size in array.flat)
            return _each(rules[function], *arrays) if function in rules and is_simple else None
        case Cast(dtype):
            return _each(_nonzero, *arrays) if dtype == BOOL else arrays[0]
        case Reduce(combiner, axes) if arrays[0].size:
            [array] = arrays
            for axis in axes:
                array = np.frompyfunc(_ON_ANY[combiner], 2, 1).reduce(array, axis, keepdims=True)
            return array
        case Gather() | Scatter("replace"):
            first_index = 1 if isinstance(operator, Gather) else 2
            indices = [value.constant for value in inputs[first_index:] if value.constant is not None]
            if first_index + len(indices) < len(inputs):
                return None
            return np.asarray(operator.evaluate([*arrays[:first_index], *indices])[0], object)
    return np.asarray(operator.evaluate(arrays)[0], object) if operator.moves_data else None


def _each(function: Callable[..., Size], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)

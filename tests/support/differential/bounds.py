"""Runs a graph by the reference's meanings, on balls. A composite operator has the bound of its formula."""

import math

import numpy as np

from support.differential.balls import Ball, UndecidedError, distance, epsilon_of, smallest_normal_of, tiny_of, unless
from support.differential.combined_bounds import combined_radius, ranks_in_doubt, sorted_radii
from support.differential.pointwise_bounds import pointwise_radius
from tensorkiln.backends import bind_inputs
from tensorkiln.ir import interpreter, symbols
from tensorkiln.ir.narrow_types import BFLOAT16
from tensorkiln.ir.operator import Requirements
from tensorkiln.ir.types import BOOL, FLOAT32, TensorType, is_narrow_float
from tensorkiln.ops.control import Attempt, If, Loop
from tensorkiln.ops.elementwise import Cast, Elementwise, Pointwise
from tensorkiln.ops.indexing import Gather, Resize, Scatter
from tensorkiln.ops.matmul import Attention, MatMul
from tensorkiln.ops.movement import Movement, Reshape
from tensorkiln.ops.packed import LARGEST_ROUNDED, BlockMatMul, NarrowMatMul
from tensorkiln.ops.reduction import ArgExtreme, Cumulative, Normalize, Reduce, Softmax
from tensorkiln.ops.selection import TopK
from tensorkiln.ops.windows import Conv, ConvTranspose, ConvWeightGradient, Pool


def _apply(operator, *balls):
    operator = Elementwise(operator) if isinstance(operator, str) else operator
    rank, dtype = balls[-1].value.ndim, balls[-1].value.dtype
    balls = [each if isinstance(each, Ball) else Ball.of(np.full((1,) * rank, each, dtype)) for each in balls]
    types = operator.infer([TensorType(each.value.dtype, each.value.shape) for each in balls], Requirements())
    return _evaluate(operator, balls, types, {})[0]


def _softmax(operator, x):
    shifted = _apply("subtract", x, _apply(Reduce("maximum", (operator.axis,)), x))
    rounding = 2 * epsilon_of(x.value.dtype) * np.nan_to_num(np.abs(shifted.centre), posinf=0)  # of the exponent
    powers = _apply("exp", Ball.of(shifted.value, shifted.radius + rounding))
    total = _apply(Reduce("add", (operator.axis,)), powers)
    if operator.logarithm:
        return _apply("subtract", shifted, _apply("log", total))
    weights = _apply("divide", powers, total)  # in the sums of attention, a subnormal one counts as 0
    return Ball.of(weights.value, weights.radius + smallest_normal_of(x.value.dtype))


def _normalize(operator, x):
    def mean(y):
        count = math.prod(y.value.shape[axis] for axis in operator.axes)
        return _apply("multiply", 1 / max(count, 1), _apply(Reduce("add", operator.axes), y))

    x = _apply("subtract", x, mean(x)) if operator.centred else x
    return _apply("divide", x, _apply("sqrt", _apply("add", operator.epsilon, mean(_apply("multiply", x, x)))))


def _attention(operator, queries, keys, values, *terms):
    scores = _apply("multiply", operator.scale, _apply(MatMul(), queries, keys))
    for term in terms:
        scores = (
            _apply("where", term, operator.fill, scores) if term.value.dtype == BOOL else _apply("add", term, scores)
        )
    if operator.causal:
        *batch, count, positions = scores.value.shape
        hidden = ~np.tri(count, positions, positions - count, dtype=bool).reshape(*(1 for _ in batch), count, positions)
        scores = _apply("where", Ball.of(hidden), -np.inf, scores)
    weights = _apply(Softmax(scores.value.ndim - 1), scores)
    if operator.zeroes_invalid_rows:
        weights = _apply("where", _apply("not", _apply("equal", weights, weights)), 0, weights)
    return _apply(MatMul(), weights, values)


def _times_transposed(x, weights):
    rows = _apply(Reshape((math.prod(x.value.shape[:-1]), x.value.shape[-1])), x)
    product = _apply(MatMul(), rows, Ball.of(weights.astype(FLOAT32).reshape(len(weights), -1).T))
    return _apply(Reshape((*x.value.shape[:-1], len(weights))), product)


def _narrow_product(operator, x, weights):
    return _times_transposed(x, weights.value)


def _block_product(operator, x, codes, scales, zeros):
    """The zero points may be taken off after the sum."""
    levels = (codes.value[..., None] >> np.arange(0, 8, operator.bits, dtype=np.uint8)) & (2**operator.bits - 1)
    levels, scales = levels.reshape(*scales.value.shape, -1), scales.value[..., None]
    if operator.rounds_input:
        blocks = _apply(Reshape((*x.value.shape[:-1], *levels.shape[1:])), x)
        peaks = _apply(Reduce("maximum", (x.value.ndim,)), _apply("absolute", blocks))
        peaks = Ball.of(peaks.value, np.where(np.isfinite(peaks.value), peaks.radius + 1e-7 * peaks.centre, np.inf))
        steps = _apply("multiply", 1 / LARGEST_ROUNDED, peaks)
        x = _apply(Reshape(x.value.shape), _apply("multiply", _apply("round", _apply("divide", blocks, steps)), steps))
    x = Ball.of(x.value, unless(np.isinf(x.centre), x.radius))
    offsets = np.broadcast_to(zeros.value[..., None] * scales, levels.shape)
    product = _apply("subtract", _times_transposed(x, levels * scales), _times_transposed(x, offsets))
    underflow = x.value.shape[-1] * LARGEST_ROUNDED * 2**operator.bits * tiny_of(FLOAT32)  # of a step times a scale
    return Ball.of(product.value, product.radius + underflow * operator.rounds_input)


_FORMULAS = {
    Softmax: _softmax,
    Normalize: _normalize,
    Attention: _attention,
    NarrowMatMul: _narrow_product,
    BlockMatMul: _block_product,
}


def _radii(operator, balls, values):
    if isinstance(operator, Pointwise):
        return [pointwise_radius(operator, balls, values[0])]
    if isinstance(operator, Movement):
        return operator.evaluate([ball.radius for ball in balls])
    if isinstance(operator, Gather) and all(index.is_exact for index in balls[1:]):
        return operator.evaluate([balls[0].radius, *(index.value for index in balls[1:])])
    if isinstance(
        operator, Reduce | Cumulative | Pool | Scatter | Resize | MatMul | Conv | ConvTranspose | ConvWeightGradient
    ):
        return [combined_radius(operator, balls, values[0])]
    if type(operator) in _FORMULAS:
        formula = _FORMULAS[type(operator)](operator, *balls)
        return [formula.radius + distance(formula.centre, values[0])]
    if isinstance(operator, ArgExtreme):
        doubt = ranks_in_doubt(balls[0], operator.axis, 1 if operator.combiner == "maximum" else -1)
        return [unless(doubt.take([0], operator.axis))]
    if isinstance(operator, TopK):
        return sorted_radii(operator, balls[0], values)
    if not all(ball.is_exact for ball in balls):
        raise UndecidedError
    return [0.0] * len(values)


def _evaluate(operator, balls, types, bindings):
    """A backend may keep the result of arithmetic on narrow floats in float32."""
    if operator.widens_floats and not operator.moves_data and any(is_narrow_float(x.value.dtype) for x in balls):
        wide = {id(x): Ball.of(x.value.astype(FLOAT32), x.radius) for x in balls if is_narrow_float(x.value.dtype)}
        wide_types = [TensorType(FLOAT32, each.shape) if is_narrow_float(each.dtype) else each for each in types]
        results = _evaluate(operator, [wide.get(id(x), x) for x in balls], wide_types, bindings)
        return [
            _apply(Cast(each.dtype, implicit=True), x) if is_narrow_float(each.dtype) else x
            for x, each in zip(results, types, strict=True)
        ]
    if isinstance(operator, Gather | Scatter) and not all(
        x.is_exact for x in balls[1 + isinstance(operator, Scatter) :]
    ):
        raise UndecidedError
    values = interpreter.evaluate(operator, [ball.value for ball in balls], types, bindings)
    return list(map(Ball.of, values, _radii(operator.with_sizes(bindings), balls, values)))


def _loop(operator, inputs, bindings):
    """The loop's own meaning runs beside this, for the sizes of its stacks."""
    carried, rows = inputs[: operator.carried], []
    for index in range(symbols.evaluate(operator.limit, bindings)):
        bindings[operator.index] = index
        interpreter.bind_shapes(operator.results[: len(carried)], [x.value for x in carried], operator.fresh, bindings)
        going, *results = _run(operator.body, [*carried, *inputs[len(carried) :]], bindings)
        carried = results[: len(carried)]
        rows.append([row.radius for row in results[len(carried) :]])
        if not going.is_exact:
            raise UndecidedError
        if not going.value:
            break
    values = interpreter.evaluate(operator, [x.value for x in inputs], operator.results, bindings)[len(carried) :]
    return [
        *carried,
        *(Ball.of(x, np.array([row[at] for row in rows]).reshape(x.shape)) for at, x in enumerate(values)),
    ]


def _constant(array, before_sum):
    """On its way into a long sum, a tiny element of an ordinary constant may become zero."""
    if not before_sum or array.dtype not in (FLOAT32, BFLOAT16):
        return Ball.of(array)
    sizes = np.abs(array.astype(float))
    return Ball.of(array, np.where((sizes < 2.0**-100) & (sizes.max(initial=0) >= 2.0**-40), sizes, 0))


def _taken(operator, inputs, bindings):
    if not isinstance(operator, Attempt):
        return _run(
            operator.if_true if symbols.evaluate(operator.condition, bindings) else operator.if_false, inputs, bindings
        )
    try:
        return _run(operator.if_true, inputs, bindings)
    except interpreter.BrokenGuardError:
        return _run(operator.if_false, inputs, bindings)


def _run(graph, inputs, bindings):
    balls = dict(zip(graph.inputs, inputs, strict=True))

    has_products = any(isinstance(node.operator, MatMul | Conv | ConvTranspose) for node in graph)

    def read(node):
        before_sum = has_products and node is not graph.end and not node.operator.moves_data
        return [balls[x] if x.constant is None else _constant(x.constant, before_sum) for x in node.inputs]

    for node in graph:
        operator, types = node.operator, [value.type for value in node.outputs]
        if isinstance(operator, If):
            results = _taken(operator, read(node), bindings)
            interpreter.bind_shapes(types, [x.value for x in results], operator.fresh, bindings)
        elif isinstance(operator, Loop):
            results = _loop(operator, read(node), bindings)
        else:
            results = _evaluate(operator, read(node), types, bindings)
        balls.update(zip(node.outputs, results, strict=True))
    return read(graph.end)


def allowed_results(graph, feeds):
    """A ball for each output. It raises what the reference backend would."""
    with np.errstate(all="ignore"):
        return _run(graph, list(map(Ball.of, feeds)), bind_inputs([value.type for value in graph.inputs], feeds))

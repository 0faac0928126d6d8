"""Each rule against finite differences. tests/backends/test_differential.py has them in random programs."""

import math
from functools import partial

import numpy as np
import pytest
from support.differential.slopes import check_slopes, counting_rules, name_of, with_gradients
from support.graphs import Operand, build, constant, opened

from tensorkiln import ModelError, UnsupportedError, builder
from tensorkiln.backends.reference import ReferenceBackend
from tensorkiln.composites import resize
from tensorkiln.ir.types import FLOAT32, INT8, INT64
from tensorkiln.ops.indexing import Resize, Scatter
from tensorkiln.ops.matmul import Attention
from tensorkiln.ops.reduction import Cumulative
from tensorkiln.ops.windows import Conv, ConvTranspose, Pool, Window
from tensorkiln.passes.differentiation import gradients
from tensorkiln.passes.differentiation.table import RULES

RANDOM = np.random.default_rng(0)
PLACES = np.array([[2, 0, -1], [1, 2, 2]])


def normal(*shape):
    return RANDOM.standard_normal(shape)


def within(low, high, *shape):
    return RANDOM.uniform(low, high, shape or (3, 4))


def applied(operator):
    return partial(builder.apply, operator)


def stretched(x):
    stretches = {axis: resize.Stretch.to_size(x.shape[axis], size) for axis, size in ((1, 7), (2, 2))}
    return resize.interpolate(
        x,
        {axis: (each, each.coordinates("half_pixel")) for axis, each in stretches.items()},
        resize.Filter(-0.75, False),
    )


UNBOUNDED = "negate absolute exp expm1 sin cos atan sinh cosh tanh asinh erf sigmoid silu gelu"
DOMAINS = dict.fromkeys(UNBOUNDED.split(), (-3, 3)) | dict.fromkeys(
    ("tan", "asin", "acos", "atanh", "log1p"), (-0.9, 0.9)
)
DOMAINS |= dict.fromkeys(("sqrt", "log", "acosh"), (1.1, 4))
WINDOWS = {
    "same": Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)),
    "strided": Window((3, 2), (2, 3), (1, 1), (0, 1), (1, 0)),
    "dilated": Window((2, 3), (1, 2), (3, 2), (1, 0), (0, 2)),
    "pointwise": Window((1, 1), (2, 2), (1, 1), (0, 0), (0, 0)),
    "whole": Window.plain([6, 7]),
}
OVERPADDED = Window((2,), (1,), (1,), (3,), (2,))
CASES = {
    **{name: (partial(builder.elementwise, name), within(*domain)) for name, domain in DOMAINS.items()},
    **{
        name: (lambda x, name=name: x + builder.elementwise(name, x), within(-3, 3))
        for name in ("sign", "round", "floor", "ceil")
    },
    **{
        name: (partial(builder.elementwise, name), within(-3, 3, 2, 1, 4), within(0.5, 2, 3, 1) * [[1], [-1], [1]])
        for name in ("add", "subtract", "multiply", "divide", "modulo", "remainder", "atan2", "minimum", "maximum")
    },
    "power": (partial(builder.elementwise, "power"), within(0.5, 2), within(-2, 2)),
    "square at 0": (lambda x: builder.elementwise("power", x, 2), np.array([0.0, -1.5, 2])),
    "where": (lambda x, y: builder.where(x > y, x * y, y), normal(3, 4), normal(4)),
    "clip": (lambda x: builder.clip(x, -0.5, 0.5), normal(20)),
    "a constant first": (lambda x: builder.maximum(builder.tensor(0, x.dtype), x), normal(20)),
    "cast": (lambda x: builder.cast(x, FLOAT32), normal(3)),
    "reshape": (lambda x: builder.reshape(x, (x.shape[0] * 2, 2)), opened(normal(3, 4), 0)),
    "transpose": (lambda x: builder.transpose(x, (1, 2, 0)), normal(2, 3, 4)),
    "expand": (lambda x: builder.expand(x, (2, 3, 4)), normal(1, 3, 1)),
    "concat": (lambda x, y: builder.concat([x, y, x], 1), opened(normal(2, 3), 1), normal(2, 1)),
    "pad": (lambda x, fill: builder.pad(x, (1, 0), (2, 1), fill), normal(2, 3), normal()),
    "slice": (lambda x: builder.take_ranges(x, {0: (1, 1, 2), 1: (5, -2, 3), 2: (0, 2, 2)}), normal(4, 6, 4)),
    "gather": (lambda x, at: builder.gather(x, at, 1), normal(2, 3, 4), PLACES),
    "gather by two": (lambda x, at: builder.gather(x, [at, -at], 1), normal(2, 3, 4, 2), PLACES),
    **{f"scatter {how}": (applied(Scatter(how)), normal(5, 2), normal(2, 3, 2), PLACES) for how in ("add", "replace")},
    "resize": (stretched, normal(2, 4, 5, 3)),
    "resize's weights": (
        applied(Resize((0, 1))),
        normal(3, 4),
        constant(PLACES % 3),
        normal(2, 3),
        constant(PLACES.T % 4),
        normal(3, 2),
    ),
    "matmul": (builder.matmul, opened(normal(2, 3, 4), 0), normal(4, 5)),
    "batched matmul": (builder.matmul, normal(2, 1, 3, 4), normal(1, 3, 4, 5)),
    "attention": (applied(Attention(0.7, False, -math.inf, True)), normal(2, 3, 4), normal(1, 4, 5), normal(1, 5, 2)),
    "masked attention": (
        applied(Attention(0.7, True, -1.5)),
        *(normal(2, 3, 4), normal(2, 4, 5), normal(2, 5, 2)),
        *(normal(1, 3, 5), normal(2, 1, 5) > 0.5, normal(2, 1, 5)),
    ),
    "softmax": (lambda x: builder.softmax(x, 1), normal(2, 4, 3)),
    "log softmax": (lambda x: builder.softmax(x, 1, logarithm=True), normal(2, 4, 3)),
    "layer norm": (lambda x: builder.normalize(x, [1, 2], 0.1), normal(2, 4, 3)),
    "rms norm": (lambda x: builder.normalize(x, [1], 0.1, centred=False), opened(normal(2, 4, 3), 1)),
    **{
        f"reduce {how}": (lambda x, how=how: builder.reduce(how, x, [0, 2]), normal(2, 4, 3))
        for how in ("add", "multiply", "minimum", "maximum")
    },
    "a product with zeros": (lambda x: builder.reduce("multiply", x, [1]), np.array([[0.0, 2, 3], [0, 0, 4]])),
    "running sum": (applied(Cumulative("add", 1)), normal(2, 4)),
    **{
        f"{name} conv in {groups} groups": (
            applied(Conv(window, groups)),
            opened(normal(2, 6, 7, 4), 0),
            normal(*window.taps, 4 // groups, 8),
        )
        for name, window in WINDOWS.items()
        for groups in (1, 2, 4)
    },
    "conv of open sides": (applied(Conv(WINDOWS["strided"])), opened(normal(1, 6, 7, 2), 1, 2), normal(3, 2, 2, 3)),
    "overpadded conv": (applied(Conv(OVERPADDED)), normal(2, 5, 3), normal(2, 3, 2)),
    "transposed conv": (
        applied(ConvTranspose(Window((3, 2), (2, 3), (1, 2), (0, 0), (0, 0)), 2)),
        normal(2, 3, 4, 4),
        normal(3, 2, 2, 6),
    ),
    **{
        f"{name} pool {how}": (applied(Pool(how, window)), normal(2, 6, 7, 3))
        for name, window in WINDOWS.items()
        for how in ("add", "maximum")
    },
}


def differentiated(function, *operands):
    def with_all(*values):
        return with_gradients([function(*values)], [x for x in values if x.constant is None])

    return build(with_all, *operands)


def feeds_of(operands):
    operands = [each if isinstance(each, Operand) else Operand(np.asarray(each)) for each in operands]
    return [each.array for each in operands if not each.is_constant]


def slopes(function, x):
    return ReferenceBackend().compile(build(lambda x: gradients(function(x), [x]), x)).run([x])[0]


@pytest.mark.parametrize("name", CASES)
def test_a_rule_agrees_with_finite_differences(name):
    feeds = feeds_of(CASES[name][1:])
    assert check_slopes(differentiated(*CASES[name]), feeds) == {
        "slopes agree": sum(x.dtype.kind == "f" for x in feeds)
    }


def test_the_cases_reach_every_rule():
    with counting_rules() as counts:
        for case in CASES.values():
            differentiated(*case)
    assert counts.keys() == set(map(name_of, RULES))


def test_a_slight_fault_in_a_rule_is_found(monkeypatch):
    monkeypatch.setitem(RULES, (Cumulative, "add"), lambda step, right=RULES[Cumulative, "add"]: right(step) * 1.001)
    with pytest.raises(AssertionError, match="has the slope"):
        check_slopes(differentiated(*CASES["running sum"]), feeds_of(CASES["running sum"][1:]))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: builder.maximum(x, 0), [-1, 0, 1], [0, 0, 1]),
        (lambda x: builder.clip(x, 0, 6), [0, 3, 6, 7], [0, 1, 0, 0]),
        (lambda x: builder.reduce("maximum", x, [0]), [2, 1, 2], [0.5, 0, 0.5]),
        (applied(Pool("maximum", Window.plain([3]))), [[[1], [2], [2]]], [[[0], [1], [0]]]),
        (lambda x: builder.cast(builder.cast(x, INT64), x.dtype), [1.5], [0]),
    ],
)
def test_at_a_kink_it_is_as_in_pytorch(function, x, expected):
    assert slopes(function, np.float32(x)).tolist() == expected


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (applied(Cumulative("multiply", 0)), "Cumulative"),
        (
            lambda x: builder.cast(builder.quantize(x, builder.tensor(0.1), builder.tensor(0, INT8)), FLOAT32),
            "Quantize",
        ),
    ],
)
def test_an_operator_without_a_rule_is_named(function, name):
    with pytest.raises(UnsupportedError, match=f"no rule for the gradient of .*{name}"):
        slopes(function, np.float32([1, 2]))


def test_integers_have_no_gradient():
    with pytest.raises(ModelError, match="only tensors of floats"):
        slopes(lambda x: x, np.arange(3))

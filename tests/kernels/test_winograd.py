"""Winograd's forms against the direct form in float64."""

import numpy as np
import pytest
from support.draws import each_cpu_target
from support.graphs import Case, Operand, build_cases, compile_for_cpu, constant, random_array

from tensorkiln import compose
from tensorkiln.backends.cpu.kernels import product
from tensorkiln.backends.cpu.kernels.winograd_plan import Axis, candidates
from tensorkiln.backends.cpu.target import runnable_targets
from tensorkiln.backends.reference import ReferenceBackend
from tensorkiln.compose.windows import conv
from tensorkiln.ops.windows import Window

ERROR_BOUND = 1e-5
"""Relative to the largest output, for normally distributed data and weights."""

ONE_AXIS = [((taps,), filters) for taps in range(2, 12) for filters in candidates((taps,))]
NESTED = [
    (taps, filters)
    for taps in [(2, 2), (3, 3), (4, 4), (5, 5), (2, 5), (4, 3)]
    for filters in candidates(taps)
    if all(each.length > 1 for each in filters)
]
ONE_OF_TWO_AXES = [(taps, candidates(taps)[-1]) for taps in [(3, 3), (1, 7), (11, 1), (4, 2)]] + [
    (taps, candidates(taps)[0]) for taps in [(3, 3), (7, 7), (2, 3)]
]


def layer(generator, window, shape, columns, open_axes=(), residual=False):
    x = random_array(generator, shape)
    operands = [
        Operand(x, dict.fromkeys(open_axes)),
        constant(random_array(generator, (*window.taps, shape[-1], columns))),
    ]
    if not residual:
        return Case(lambda x, weights: conv(x, weights, window), *operands)
    axes = zip(shape[1:-1], window.before, window.after, window.spans, strict=True)
    skip = random_array(generator, (shape[0], *(size + a + b - span + 1 for size, a, b, span in axes), columns))
    return Case(
        lambda x, weights, bias, skip: compose.maximum(conv(x, weights, window, bias=bias) + skip, 0),
        *operands,
        constant(random_array(generator, (columns,))),
        Operand(skip, dict.fromkeys(open_axes)),
    )


def drawn_layer(generator, taps):
    """With uneven padding, and sizes and channel counts that fill no whole tile or vector."""
    rank = len(taps)
    dilations, before, after = (tuple(generator.choice(each, rank).tolist()) for each in ([1, 1, 2, 3], 4, 4))
    window = Window(taps, (1,) * rank, dilations, before, after)
    spatial = [span + int(generator.integers(400 if rank == 1 else 30)) for span in window.spans]
    batch, depth, columns = (int(generator.choice(each)) for each in ([1, 1, 3], [16, 19, 33], [16, 21, 70, 130]))
    open_axes = [(), (), (0,), (rank,), range(rank + 1)][generator.integers(5)]
    return layer(generator, window, (batch, *spatial, depth), columns, open_axes, residual=generator.random() < 0.4)


class Layers:
    def __init__(self, cases, target, threads):
        self.feeds = [array for case in cases for array in case.feeds]
        self.compiled = compile_for_cpu(build_cases(cases)[0], target, threads)
        assert [launch.title for launch in self.compiled.compiled.launches] == ["winograd"] * len(cases)
        wide = [
            Case(case.function, *(Operand(x.array.astype(float), x.open_axes, x.is_constant) for x in case.operands))
            for case in cases
        ]
        self.exact = ReferenceBackend().compile(build_cases(wide)[0])

    def errors(self, *feeds):
        feeds = feeds or self.feeds
        pairs = list(zip(self.compiled.run(feeds), self.exact.run([x.astype(float) for x in feeds]), strict=True))
        assert all(got.shape == want.shape for got, want in pairs)
        return [np.abs(got - want).max(initial=0) / np.abs(want).max(initial=1e-30) for got, want in pairs]


def force(monkeypatch, chosen):
    """The convolutions take these filters, in order, whatever they would cost."""
    remaining = iter(chosen)

    def plan_axes(target, window, spatial, depth, columns):
        return list(map(Axis, next(remaining), window.dilations, window.before, spatial))

    monkeypatch.setattr(product, "plan_axes", plan_axes)


@each_cpu_target
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("forms", [ONE_AXIS, NESTED, ONE_OF_TWO_AXES], ids=["one axis", "nested", "one of two"])
def test_each_filter(forms, threads, target, monkeypatch):
    """Each target meets each filter, on one thread or on two."""
    turn = runnable_targets().index(target)
    forms, generator = forms[(threads + turn) % 2 :: 2], np.random.default_rng([threads, turn])
    force(monkeypatch, [filters for _, filters in forms])
    errors = Layers([drawn_layer(generator, taps) for taps, _ in forms], target, threads).errors()
    assert not [(form, error) for form, error in zip(forms, errors, strict=True) if not error < ERROR_BOUND]


def same(*taps, dilation=1):
    padding = tuple(dilation * (count // 2) for count in taps)
    return Window(taps, (1,) * len(taps), (dilation,) * len(taps), padding, padding)


@each_cpu_target
def test_the_planner_chooses_it_for_usual_layers(target):
    generator = np.random.default_rng(0)
    cases = [
        layer(generator, same(3, 3), (1, 56, 56, 64), 64, residual=True),
        layer(generator, same(3, 3), (1, 7, 7, 256), 256),
        layer(generator, same(7, dilation=3), (1, 500, 64), 64, [1]),
        layer(generator, same(11, dilation=5), (2, 300, 64), 128, residual=True),
    ]
    assert np.max(Layers(cases, target, 2).errors()) < ERROR_BOUND


@each_cpu_target
@pytest.mark.parametrize("window", [same(3, 3), same(7, 7), same(11, dilation=3)])
def test_one_compilation_serves_every_size(window, target):
    shape = (2, 9, 40, 33) if len(window.taps) == 2 else (2, 40 * 9, 33)
    layers = Layers([layer(np.random.default_rng(0), window, shape, 40, range(len(shape) - 1))], target, 2)
    [x] = layers.feeds
    for size in range(0, 40, 1 if x.ndim == 3 else 3):
        part = x[:, : size * size // 5] if x.ndim == 3 else x[:, : size * 7 % 10, :size]
        assert layers.errors(part[: (size + 1) % 5])[0] < ERROR_BOUND, part.shape


@pytest.mark.parametrize(
    ("window", "shape"),
    [
        (Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1)), (1, 28, 28, 64)),
        (same(3, 3), (1, 28, 28, 3)),
        (same(1, 1), (1, 28, 28, 64)),
        (same(3, 3), (1, 1, 1, 64)),
    ],
)
def test_layers_that_stay_direct(window, shape):
    graph, _ = build_cases([layer(np.random.default_rng(0), window, shape, 64)])
    assert compile_for_cpu(graph).compiled.launches[-1].title == "convolution"

"""The kernels of a convolution's weight gradient."""

import numpy as np
from support.draws import Draw, each_cpu_target
from support.graphs import Comparison

from tensorkiln import builder
from tensorkiln.ops.windows import ConvWeightGradient, Window


def drawn(seed):
    """The odd seeds are depthwise."""
    draw, is_depthwise = Draw(seed), bool(seed % 2)
    rank, dtype = draw.choice(1, 2, 2, 2, 3), draw.choice(np.float32, np.float32, np.float64)
    taps, strides, dilations = (
        draw.integers(rank, 1, 5 if rank < 3 else 3),
        draw.integers(rank, 1, 3),
        draw.integers(rank, 1, 2),
    )
    window, images = Window(taps, strides, dilations, (0,) * rank, (0,) * rank), draw.choice(1, 2, 3)
    counts = [draw.extent({1: 200, 2: 17, 3: 4}[rank], empty=0) for _ in taps]
    sides = [
        (count - 1) * stride + span + draw.integer(0, stride - 1)
        for count, stride, span in zip(counts, strides, window.spans, strict=True)
    ]
    groups = 1 + draw.extent(48, empty=0) if is_depthwise else draw.choice(1, 1, 2, 3)
    depth, columns = (1, 1) if is_depthwise else (draw.extent(33, empty=0), draw.extent(33, empty=0))
    operator = ConvWeightGradient(window, groups, is_depthwise or draw.chance(0.5))
    x = draw.tensor((images, *sides, groups * depth), dtype, fixed=(-1,))
    gradient = draw.tensor((images, *counts, groups * columns), dtype, fixed=(-1,))
    return draw.case(lambda *operands: builder.apply(operator, *operands), x, gradient, depth=images * np.prod(counts))


@each_cpu_target
def test_weight_gradients(target):
    first = 100 * len(target)
    comparison = Comparison([drawn(seed) for seed in range(first, first + 6)], target, 2)
    comparison.check()
    assert all(any(name in title for title in comparison.titles) for name in ("depthwise gradient", "weight gradient"))

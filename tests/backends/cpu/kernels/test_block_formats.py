"""Products with GGML's blocks, alone and by groups of rows."""

import numpy as np
import pytest
from support.blocks import DEPTH, random_blocks
from support.graphs import Case, Comparison, constant, opened, random_array

from tensorkiln import builder
from tensorkiln.backends.cpu.isa.target import TARGETS, can_run, runnable_targets
from tensorkiln.ops.ggml import LAYOUTS
from tensorkiln.ops.packed import BlockMatMul, GgmlMatMul, GroupedMatMul, NarrowMatMul

BEST = [name for name, target in TARGETS.items() if can_run(target) and name.endswith(("vnni", "dot"))][:1]
EACH_DOT = pytest.mark.parametrize("target", [*BEST, *(name for name in runnable_targets() if name != "avx512")])


def products(weights, x):
    def all_of(x):
        return [builder.apply(GgmlMatMul(format), x, builder.tensor(each)) for format, each in weights.items()]

    return Case(all_of, opened(x, 0), depth=DEPTH)


@EACH_DOT
def test_each_format_gives_a_row_the_same_bits_among_any_others(target):
    generator = np.random.default_rng(0)
    weights = {format: random_blocks(generator, format, 37) for format in LAYOUTS if format != "q8_1"}
    for format, each in weights.items():  # the extremes of the codes meet those of the input, so nothing may saturate
        layout = LAYOUTS[format]
        for row, byte in enumerate((0, 255)):
            each[row].reshape(-1, layout.size)[:, np.concatenate([part.places for part in layout.codes.parts])] = byte
    x = random_array(generator, (13, DEPTH))
    x[1], x[2] = 1, -1
    comparison = Comparison([products(weights, x)], target, threads=2)
    whole = comparison.check()
    for rows in (slice(0, 0), slice(1, 2), slice(2, 5), slice(3, 11)):
        for got, want in zip(comparison.check(x[rows]), whole, strict=True):
            np.testing.assert_array_equal(got, want[rows])


@pytest.mark.parametrize("format", ["q4_k", "float16", "float32"])
def test_each_group_of_rows_meets_its_own_matrix(format):
    generator = np.random.default_rng(0)
    if format in LAYOUTS:
        product, weights = GgmlMatMul(format), random_blocks(generator, format, 4, 40)
    else:
        product, weights = NarrowMatMul(), random_array(generator, (4, 40, DEPTH), format)
    x = random_array(generator, (21, DEPTH))
    operands = opened(x, 0), constant(weights), np.array([0, 1, 1, 18, 21])
    comparison = Comparison(
        [Case(lambda *values: builder.apply(GroupedMatMul(product), *values), *operands, depth=DEPTH)]
    )
    [whole], [few] = comparison.check(), comparison.check(x[17:19], np.array([0, 0, 0, 1, 2]))
    np.testing.assert_array_equal(few, whole[17:19])


@pytest.mark.parametrize("target", runnable_targets())
def test_codes_that_stand_for_any_floats(target):
    generator = np.random.default_rng(0)
    product = BlockMatMul(4, rounds_input=False, levels=tuple(random_array(generator, 16).tolist()))
    stored = (
        random_array(generator, (19, 2, 16), np.uint8),
        random_array(generator, (19, 2)),
        np.zeros((1, 1), np.float32),
    )
    operands = opened(x := random_array(generator, (9, 64)), 0), *map(constant, stored)
    comparison = Comparison([Case(lambda *values: builder.apply(product, *values), *operands, depth=64)], target)
    comparison.check()
    comparison.check(x[:1])


def test_groups_of_rounded_rows_meet_their_own_blocks():
    generator = np.random.default_rng(0)
    codes, scales = random_array(generator, (3, 19, 2, 16), np.uint8), random_array(generator, (3, 19, 2))
    operands = random_array(generator, (5, 64)), constant(codes), np.array([0, 2, 2, 5]), constant(scales)
    product, zeros = GroupedMatMul(BlockMatMul(4, rounds_input=True)), constant(np.full((1, 1, 1), 8, np.float32))
    Comparison([Case(lambda *values: builder.apply(product, *values), *operands, zeros, depth=64)]).check()

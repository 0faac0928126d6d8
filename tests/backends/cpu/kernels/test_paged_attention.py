"""Attention over a paged cache."""

import numpy as np
import pytest
from support.draws import each_cpu_target
from support.graphs import Case, Comparison, opened, random_array

from tensorkiln import InputError
from tensorkiln.composites import paged
from tensorkiln.ops.paged import PAGE

LENGTHS = (300, 70, 1)


def attention(window):
    def attend(query, key, value, pool, *paging):
        return paged.attend([query, key, value], pool, paged.Paging(*paging), pool.shape[1], window, None)

    return attend


def feeds(heads, key_heads, depth, dtype):
    """Three sequences, on pages in no order, in a pool that is NaN wherever nothing has been written."""
    generator = np.random.default_rng(0)
    projections = [random_array(generator, (1, sum(LENGTHS), count * depth)) for count in (heads, key_heads, key_heads)]
    pool, table = np.full((15, key_heads, 2, PAGE * depth), np.nan, dtype), generator.permutation(15).reshape(3, 5)
    return [*projections, pool, table, np.repeat(range(3), LENGTHS), np.concatenate(list(map(np.arange, LENGTHS)))]


def compared(arrays, window, target=None):
    projections, (pool, table, *numbers) = [opened(x, new=1) for x in arrays[:3]], arrays[3:]
    operands = *projections, opened(pool, 0), opened(table), *(opened(each, new=0) for each in numbers)
    return Comparison([Case(attention(window), *operands, depth=300)], target, threads=2)


@each_cpu_target
@pytest.mark.parametrize(("shape", "window"), [((6, 2, 32, np.float16), None), ((2, 2, 24, np.float32), 70)])
def test_a_token_gets_the_same_bits_in_a_prompt_and_in_any_step(target, shape, window):
    comparison = compared(arrays := feeds(*shape), window, target)
    whole, pool = comparison.check()
    assert np.isfinite(whole).all()
    for tokens in ([299], [0], [256, 369, 370], list(range(250, 262)), list(range(280, 330))):
        projections, numbers = [x[:, tokens] for x in arrays[:3]], [each[tokens] for each in arrays[5:]]
        np.testing.assert_array_equal(
            comparison.compiled.run([*projections, pool, arrays[4], *numbers])[0], whole[:, tokens]
        )


def test_a_page_outside_the_pool_is_refused_unless_the_window_has_left_it():
    comparison = compared(arrays := feeds(2, 1, 16, np.float16), 70)
    whole, pool = comparison.check()
    arrays[4][0, :3] = -1
    last = [*(x[:, 299:300] for x in arrays[:3]), pool, arrays[4], np.array([0]), np.array([299])]
    np.testing.assert_array_equal(comparison.compiled.run(last)[0], whole[:, 299:300])
    for place in (3, 4):
        arrays[4][0, place] = 15
        with pytest.raises(InputError, match="out of range"):
            comparison.compiled.run(last)


def test_a_value_beyond_float16_saturates():
    arrays = feeds(1, 1, 16, np.float16)
    arrays[2][0, -1] = 1e6
    assert (compared(arrays, None).check()[0][0, -1] == 65504).all()

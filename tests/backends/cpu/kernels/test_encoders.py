"""Attention within texts that lie end to end, and the other native operators of encoders."""

import functools

import numpy as np
import pytest
from support.draws import each_cpu_target
from support.graphs import Case, Comparison, assert_close, assert_like_reference, constant, opened, random_array

from tensorkiln import InputError
from tensorkiln.formats.native.operators import decoders, encoders
from tensorkiln.ir.graph import Value
from tensorkiln.ops.paged import PAGE

LENGTHS = (0, 3, 1, 0, 0, 64, 301, 17, 0)
BOUNDS = np.cumsum([0, *LENGTHS])


def operands(heads, key_heads, depth, has_bias):
    generator = np.random.default_rng(0)
    projections = [random_array(generator, (1, sum(LENGTHS), count * depth)) for count in (heads, key_heads, key_heads)]
    return [*projections, BOUNDS, *([random_array(generator, (heads, 2 * max(LENGTHS) - 1))] if has_bias else [])]


def compared(arrays, target=None, **attributes):
    given = *(opened(x, tokens=1) for x in arrays[:3]), opened(arrays[3]), *map(constant, arrays[4:])
    attend = functools.partial(encoders.ragged_attention, **attributes)
    return Comparison([Case(attend, *given, depth=max(LENGTHS))], target, threads=2)


def attention(query, key, value, heads, terms=0):
    """For one text, in float64. `terms` are added to the scores."""
    depth = query.shape[-1] // heads
    query, key, value = (x.reshape(len(x), -1, depth).swapaxes(0, 1).astype(float) for x in (query, key, value))
    key, value = (x.repeat(heads // len(x), 0) for x in (key, value))
    weights = np.exp(query @ key.swapaxes(1, 2) / depth**0.5 + terms)
    return np.hstack(list(weights / weights.sum(-1, keepdims=True) @ value)).astype(np.float32)


def check_each_text(target, heads, key_heads, depth, has_bias, before, after):
    arrays = operands(heads, key_heads, depth, has_bias)
    comparison = compared(arrays, target, heads=heads, key_heads=key_heads, before=before, after=after)
    [whole] = comparison.check()
    for start, length in zip(BOUNDS[:-1], LENGTHS, strict=True):
        text = [x[:, start : start + length] for x in arrays[:3]]
        [alone] = comparison.compiled.run([*map(np.ascontiguousarray, text), np.array([0, length])])
        np.testing.assert_array_equal(alone, whole[:, start : start + length])
        if length:
            distances = np.subtract.outer(range(length), range(length))
            is_seen = (distances <= (length if before is None else before)) & (
                -distances <= (length if after is None else after)
            )
            terms = np.where(is_seen, arrays[4][:, distances + max(LENGTHS) - 1] if has_bias else 0, -np.inf)
            assert_close(alone[0], attention(*(x[0] for x in text), heads, terms), length)


@each_cpu_target
def test_a_text_gets_the_same_bits_alone_and_among_others(target):
    check_each_text(target, 4, 2, 24, True, 70, 5)


@pytest.mark.parametrize(
    "shape", [(2, 2, 32, False, None, None), (3, 1, 5, False, None, 0), (1, 1, 64, False, 0, None)]
)
def test_other_heads_and_windows(shape):
    check_each_text(None, *shape)


def test_bounds_that_do_not_cover_the_tokens_in_order_are_refused():
    comparison, total = compared(arrays := operands(1, 1, 8, True), heads=1, key_heads=1), sum(LENGTHS)
    middles = [[-1, 200], [200, 100], [200, total + 1], [200, 2**62], [1, max(LENGTHS) + 2]]
    for bounds in ([1, 200, total], [-1, 200, total], [0, 200, total - 1], *([0, *each, total] for each in middles)):
        for executable in (comparison.reference, comparison.compiled):
            with pytest.raises(InputError, match="cannot lie between"):
                executable.run([*arrays[:3], np.array(bounds)])


def test_segments_are_combined():
    def combine(x, segments):
        count = Value.of(np.array(4, np.int64))
        return [encoders.reduce_segments(x, segments, count, combiner=each) for each in ("add", "maximum")]

    x = -abs(random_array(np.random.default_rng(0), (5, 19)))
    sums, peaks = assert_like_reference(combine, opened(x, n=0), opened(np.array([0, 0, 0, 1, 3]), n=0)).check()
    assert_close(sums, np.stack([x[:3].sum(0), x[3], 0 * x[0], x[4]]))
    np.testing.assert_array_equal(peaks, [x[:3].max(0), x[3], x[0] - np.inf, x[4]])


def test_stft():
    signal, window = random_array(np.random.default_rng(0), (2, 100)), np.hanning(20).astype(np.float32)
    [got] = assert_like_reference(functools.partial(encoders.stft, step=7), signal, constant(window), depth=20).check()
    want = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(signal, 20, 1)[:, ::7] * window)
    assert_close(got, np.stack([want.real, want.imag], -1), 20)


def test_cross_attention_reads_only_the_positions_that_were_filled():
    def attend(query, key, value, pool):
        return decoders.paged_cross_attention(
            query, decoders.fill_pages(pool, key, value), Value.of(np.array(70, np.int64))
        )

    projections = [
        random_array(np.random.default_rng(place), (1, count, 32)) for place, count in enumerate((3, 70, 70))
    ]
    [got] = assert_like_reference(
        attend, *projections, np.full((2, 2, 2, PAGE * 16), np.nan, np.float32), depth=70
    ).check()
    assert_close(got[0], attention(*(x[0] for x in projections), 2), 70)

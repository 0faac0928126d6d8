import numpy as np
import pytest
from support.draws import check_drawn, each_backend, each_target
from support.graphs import assert_like_reference, opened
from support.rewrites import floats

from tensorkiln import InputError, builder
from tensorkiln.ir import symbols
from tensorkiln.ops.indexing import Resize

WIDTHS = (np.float32, np.float32, np.uint8, np.int16, np.int64, bool)


def transpose(draw):
    shape = draw.shape(draw.integer(1, 5))
    order = draw.permutation(len(shape))
    return draw.case(lambda x: builder.transpose(x, order), draw.tensor(shape, draw.choice(*WIDTHS)))


def pad(draw):
    shape, dtype = draw.shape(draw.integer(1, 4), 5000), draw.choice(*WIDTHS)
    before, after = (tuple(draw.choice(0, 0, 0, 1, 2, 19 if len(shape) < 3 else 3) for _ in shape) for _ in range(2))
    mode = draw.choice("constant", "constant", "constant", "edge", "reflect", "wrap") if all(shape) else "constant"
    return draw.case(
        lambda x, fill: builder.pad(x, before, after, fill, mode),
        draw.tensor(shape, dtype),
        draw.tensor((), dtype, constants=0.5),
    )


def gather(draw):
    shape = tuple(max(extent, 1) for extent in draw.shape(draw.integer(1, 4), 2000))
    axis = draw.integer(0, len(shape) - 1)
    extents, chosen = shape[axis : axis + draw.choice(1, 1, 2)], draw.shape(draw.integer(0, 2), 70)
    dtype = draw.choice(np.int64, np.int32)
    indices = [np.asarray(draw.generator.integers(-n, n, draw.repeated(chosen), dtype)) for n in extents]
    return draw.case(
        lambda x, *indices: builder.gather(x, indices, axis),
        draw.tensor(shape, draw.choice(*WIDTHS), constants=0.2),
        *(draw.stored(index, constants=0.3) for index in indices),
    )


def resize(draw):
    shape, dtype = [max(n, 1) for n in draw.shape(draw.integer(1, 4), 2000)], draw.choice(np.float32, np.float64)
    axes, tables = tuple(draw.permutation(len(shape))[: draw.integer(1, 2)]), []
    for axis in axes:
        size = (draw.extent(33), draw.choice(1, 2, 4, 6))
        tables.append(draw.stored(draw.generator.integers(0, shape[axis], size, np.int32), constants=0.5))
        tables.append(draw.tensor(size, dtype, constants=0.5))
    return draw.case(lambda *inputs: builder.apply(Resize(axes), *inputs), draw.tensor(shape, dtype), *tables, depth=36)


@each_target
@pytest.mark.parametrize("recipe", [transpose, pad, gather, resize])
def test_drawn_cases(recipe, target):
    check_drawn(recipe, target, 12)


@each_target
def test_padding_by_widths_that_are_read_at_run_time(target):
    def function(x, widths):
        widths = builder.sizes(widths)
        return builder.pad(x, widths[:3], widths[3:], 2.0)

    generator = np.random.default_rng(0)
    comparison = assert_like_reference(function, opened(floats(2, 3, 20)), [1, 0, 2, 0, 1, 30], target=target)
    for _ in range(100):
        comparison.check(floats(*generator.choice([2, 3, 17, 40], 3)), generator.choice([0, 0, 1, 2, 19, -1], 6))


@each_target
@pytest.mark.parametrize("axis", [0, 1])
def test_an_index_out_of_range_is_reported_and_the_next_run_is_sound(target, axis):
    data, indices = np.arange(400, dtype=np.float32).reshape(20, 20), np.arange(5000) % 40 - 20
    comparison = assert_like_reference(
        lambda x, at: builder.gather(x, at, axis), data, opened(indices), target=target, threads=2
    )
    for culprit in (20, -21, 2**62, -(2**63)):
        with pytest.raises(InputError, match=f"index {culprit} is out of range for an axis of size 20"):
            comparison.compiled.run([data, np.append(indices, culprit)])
    comparison.check()


@each_backend
@pytest.mark.parametrize("is_open", [False, True])
def test_a_gather_of_empty_rows_checks_its_indices(is_open, target):
    data = np.zeros((3, 0), np.float32)
    comparison = assert_like_reference(
        builder.gather, opened(data) if is_open else data, np.int64([[2, -3]]), target=target
    )
    with pytest.raises(InputError, match="index 3 is out of range for an axis of size 3"):
        comparison.compiled.run([data, np.int64([[0, 3]])])


@each_backend
def test_a_part_whose_place_is_read_after_it_is_computed(target):
    def insert(x, y, position):
        new, at = builder.exp(y), symbols.clamp(builder.size(position), 0, 6)
        return builder.concat([builder.narrow(x, 0, 0, at), new, builder.narrow(x, 0, at, 6 - at)], 0)

    x, y = floats(6, 4), floats(2, 4)
    comparison = assert_like_reference(insert, x, y, np.int64(2), target=target)
    for position in (0, 6):
        comparison.check(x, y, np.int64(position))


@pytest.mark.parametrize("move", [lambda y: builder.reshape(y, (2, 3, 4)), lambda y: builder.concat([y, -y], 0)])
def test_a_softmax_in_place_spares_what_was_moved_into_its_input(move):
    def function(x):
        weights = builder.softmax(move(y := builder.exp(x)), -1)
        return weights, y * builder.reduce("maximum", weights, range(weights.rank), keep=False)

    assert_like_reference(function, floats(6, 4))

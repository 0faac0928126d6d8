"""Random graphs, in which views, shared values and placed results meet."""

import math

import numpy as np
from support.draws import Draw, check_drawn, each_target
from support.graphs import Case, assert_like_reference, opened, random_array
from support.rewrites import floats

from tensorkiln import compose
from tensorkiln.ir import symbols


def transposed(draw, x, others):
    return compose.transpose(x, draw.permutation(x.rank))


def reshaped(draw, x, others):
    shape, axis = list(x.shape), draw.integer(0, x.rank - 1)
    if draw.chance(0.2):
        shape = [shape[axis] for axis in draw.permutation(x.rank)]
    elif x.rank > 1 and (x.rank > 4 or draw.chance(0.5)):
        shape[max(axis - 1, 0) : max(axis + 1, 2)] = [symbols.product(shape[max(axis - 1, 0) : max(axis + 1, 2)])]
    else:
        factor = draw.choice(1, *(n for n in (2, 3, 4) if shape[axis] % n == 0))
        shape[axis : axis + 1] = [shape[axis] // factor, factor][:: draw.choice(1, -1)]
    return compose.reshape(x, shape)


def sliced(draw, x, others):
    axis, start, step = draw.integer(0, x.rank - 1), draw.integer(0, 2), draw.choice(1, 1, 2, 3)
    if draw.chance(0.2):
        return compose.flip(x, axis)
    return compose.take_ranges(x, {axis: compose.slice_range(x.shape[axis], start, draw.choice(2**40, -1, 4), step)})


def joined(draw, x, others):
    axis = draw.integer(0, x.rank - 1)
    rest = x.shape[:axis] + x.shape[axis + 1 :]
    fitting = [y for y in others if y.rank == x.rank and y.shape[:axis] + y.shape[axis + 1 :] == rest]
    parts = [x, draw.choice(*fitting), draw.choice(*fitting) * 0.5][: draw.integer(2, 3)]
    return compose.concat(parts[:: draw.choice(1, -1)], axis)


def padded(draw, x, others):
    return compose.pad(x, *(tuple(draw.choice(0, 0, 0, 1, 2) for _ in x.shape) for _ in range(2)), 0.5)


def expanded(draw, x, others):
    x = x if x.rank > 3 else compose.unsqueeze(x, draw.integer(0, x.rank))
    return compose.expand(x, [draw.integer(1, 3) if size == 1 else size for size in x.shape])


def combined(draw, x, others):
    def fits(y):
        return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))

    y = draw.choice(*filter(fits, others))
    return draw.choice(lambda: y - x * 0.5, lambda: compose.maximum(x, -y), lambda: compose.where(x < 9e9, y, x))()


def shifted(draw, x, others):
    shape = [size if isinstance(size, int) else 1 for size in draw.repeated(x.shape)]
    return x + random_array(draw.generator, shape)


def reduced(draw, x, others):
    axis = draw.integer(0, x.rank - 1)
    return draw.choice(
        lambda: compose.reduce("add", x, [axis], keep=x.rank == 1 or draw.chance(0.5)) * 0.25,
        lambda: compose.softmax(x, axis),
        lambda: compose.normalize(x, [axis], 1.0),
    )()


def multiplied(draw, x, others):
    if isinstance(x.shape[-1], int):
        return compose.matmul(x, compose.tensor(random_array(draw.generator, (x.shape[-1], draw.extent(17))) / 4))
    return compose.matmul(x, compose.move_axis(x, -1, -2)) * 0.1 if x.rank > 1 else x


def gathered(draw, x, others):
    axis = draw.integer(0, x.rank - 1)
    return compose.gather(x, (compose.iota(x.shape[axis]) * 3) % x.shape[axis], axis)


def branched(draw, x, others):
    seeds = draw.integers(2, 0, 2**30)

    def arm(seed):
        return lambda: [compose.reshape(grown(Draw(seed), [*others, x], 3, STEPS)[-1], (-1,))]

    return compose.branch(x.tensor.count % 2, *map(arm, seeds))[0]


def looped(draw, x, others):
    seed, limit = draw.integer(0, 2**30), draw.choice(2, 3, symbols.minimum(x.shape[0], 2))

    def step(index, carried):
        inner = Draw(seed)
        following = inner.choice(sliced, padded, shifted, combined)(inner, carried[0], [carried[0]])
        return None, [following], [compose.reduce("add", following, range(x.rank), keep=False) + index]

    return compose.loop(limit, [x], step)[draw.integer(0, 1)]


STEPS = [transposed, reshaped, combined, joined] * 2 + [
    sliced,
    padded,
    expanded,
    shifted,
    reduced,
    multiplied,
    gathered,
]


def grown(draw, values, count, steps):
    """Each step takes the latest value or an earlier one."""
    values = list(values)
    for _ in range(count):
        x = values[-1] if draw.chance(0.7) else draw.choice(*values)
        sizes = [symbols.evaluate(size, dict.fromkeys(symbols.symbols_in([size]), 7)) for size in x.shape]
        values.append(draw.choice(*steps)(draw, x, values) if math.prod(sizes) < 20_000 else draw.choice(*values))
        values[-1] = values[-1] if values[-1].rank else compose.unsqueeze(values[-1], 0)
    return values


def mixed_graph(draw):
    shape = tuple(draw.extent(draw.choice(4, 8, 17)) for _ in range(draw.integer(1, 4)))
    axes = {f"n{axis}": axis for axis in range(len(shape)) if draw.chance(draw.openness)}
    arrays = [random_array(draw.generator, shape) for _ in range(2)]

    def function(*inputs):
        inner = Draw([draw.seed, 1])
        values = grown(inner, inputs, inner.integer(3, 14), [*STEPS, branched, looped])
        return [values[-1], *(inner.choice(*values) for _ in range(inner.integer(0, 2)))]

    operands = [opened(array, **axes) if axes else array for array in arrays]
    return Case(function, *operands, depth=10_000, label=f"of seed {draw.seed}")


@each_target
def test_drawn_graphs(target):
    check_drawn(mixed_graph, target, 30)


def test_a_part_whose_place_is_read_after_it_is_computed():
    def insert(x, y, position):
        new, at = compose.exp(y), symbols.clamp(compose.size(position), 0, 6)
        return compose.concat([compose.narrow(x, 0, 0, at), new, compose.narrow(x, 0, at, 6 - at)], 0)

    x, y = floats(6, 4), floats(2, 4)
    comparison = assert_like_reference(insert, x, y, np.int64(2))
    for position in (0, 6):
        comparison.check(x, y, np.int64(position))

"""A graph for one example, built again for several, gives each its own answer."""

import numpy as np
import pytest
from support.graphs import assert_close, build
from support.rewrites import floats

from tensorkiln import UnsupportedError, builder
from tensorkiln.backends.reference import ReferenceBackend
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.types import TensorType
from tensorkiln.ops.indexing import Scatter
from tensorkiln.ops.matmul import Attention
from tensorkiln.ops.reduction import ArgExtreme, Cumulative
from tensorkiln.ops.windows import Conv, Pool, Window
from tensorkiln.passes.batching import batched_shape, rebuild

COUNT = 3
PLACES = np.array([1, 0, 1])


def convolved(x, w):
    y = builder.apply(
        Pool("maximum", Window.plain([2, 2])), builder.apply(Conv(Window.plain([3, 3])), builder.channels_last(x), w)
    )
    return builder.mean(builder.pad(builder.maximum(y, 0), (0, 1, 0, 0), (0, 0, 1, 0)), [1, 2])


def transformer(x, w):
    """As PyTorch exports it: tokens first, and the batch of 1 folded into the heads."""
    x = builder.concat([builder.reshape(builder.narrow(w, 0, 0, 1), (1, 1, 8)), builder.normalize(x, [2], 1e-5)], 1)
    rows = builder.matmul(builder.reshape(builder.transpose(x, (1, 0, 2)), (6, 8)), w)
    heads = builder.transpose(builder.reshape(rows, (6, 2, 4)), (1, 0, 2))
    mixed = builder.matmul(builder.softmax(builder.matmul(heads, builder.move_axis(heads, 1, 2)), 2), heads)
    return builder.pick(x + builder.reshape(builder.transpose(mixed, (1, 0, 2)), (1, 6, 8)), 1, 0)


CASES = {
    "convolutions": (convolved, (1, 2, 6, 5), (3, 3, 2, 4)),
    "a transformer": (transformer, (1, 5, 8), (8, 8)),
    "attention": (lambda x, w: builder.apply(Attention(0.5), x, w, x), (4, 3), (3, 4)),
    "weights on the left": (lambda x, w: builder.matmul(w, x), (4, 3), (2, 4)),
    "weights with rows": (lambda x, w: x * w + builder.expand(x, (4, 3)), (1, 3), (4, 3)),
    "a scalar": (lambda x, w: builder.reduce("add", x, [0], keep=False) * builder.pick(w, 0, 0), (4,), (2,)),
    "a norm": (lambda x, w: builder.softmax(builder.normalize(x * w, [0], 1e-5), 0), (4, 3), (1, 3)),
    "a running sum": (lambda x, w: builder.apply(Cumulative("add", 0), x + w), (4, 3), (1, 3)),
    "an index": (lambda x, w: builder.apply(ArgExtreme("maximum", 0), x + w), (4, 3), (1, 3)),
    "a gather": (lambda x, w: builder.gather(x + w, Value.of(PLACES), 0), (4, 3), (1, 3)),
    "joined rows": (lambda x, w: builder.pad(builder.concat([x, w], 0), (1, 0), (0, 0)), (4, 3), (1, 3)),
}


def batched(single):
    with builder.Builder(graph := Graph()).active():
        x, w = single.inputs
        twins = {x: graph.add_input(TensorType(x.dtype, batched_shape(x, COUNT)))}
        graph.set_outputs([rebuild(list(single), {w: graph.add_input(w.type)}, twins, COUNT)[single.outputs[0]]])
    return graph


@pytest.mark.parametrize("name", CASES)
def test_each_example_gets_its_own_answer(name):
    function, shape, weights_shape = CASES[name]
    examples, w = floats(COUNT, *shape), floats(*weights_shape)
    [got] = ReferenceBackend().compile(batched(build(function, examples[0], w))).run([np.concatenate(examples), w])
    single = ReferenceBackend().compile(build(function, examples[0], w))
    assert_close(got, np.concatenate([np.atleast_1d(single.run([x, w])[0]) for x in examples]), 64)


def test_what_cannot_take_a_batch_is_named():
    with pytest.raises(UnsupportedError, match=r"Scatter.* cannot be run on several examples"):
        batched(build(lambda x, w: builder.apply(Scatter(), x, w, Value.of(PLACES)), floats(4, 3), floats(3, 3)))

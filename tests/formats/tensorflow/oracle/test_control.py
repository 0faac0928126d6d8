"""Loops, branches and lists agree with TensorFlow, as its first version spells them and as its second does."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")

from support.tensorflow_oracle import check_function, check_graph, v1  # noqa: E402

import tensorkiln  # noqa: E402

WEIGHTS = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
RUNS = [
    (np.random.default_rng(n).normal(size=(rows, 3)).astype(np.float32), np.int32(n))
    for rows, n in ((4, 3), (2, 0), (5, 1))
]
SHAPES = [(None, 3), ()]


def repeated(x, n):
    return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, tf.tanh(y @ WEIGHTS) + x), (0, x))


def nested_loops(x, n):
    return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, repeated(y, i)[1] * 0.5), (0, x))[1]


def branches(x, n):
    def inner():
        return tf.cond(n > 2, lambda: (x * 2, 1.0), lambda: (x[:1], 2.0))

    return tf.cond(n > 0, inner, lambda: (-x, tf.reduce_sum(x)))


def branch_in_loop(x, n):
    def turn(i, y):
        return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: y + x, lambda: y @ WEIGHTS)

    return tf.while_loop(lambda i, y: i < n + 1, turn, (0, x))[1]


def loop_in_branch(x, n):
    return tf.cond(n > 1, lambda: repeated(x, n)[1], lambda: x + 1)


def cases(x, n):
    return tf.switch_case(n, [lambda: x + 1, lambda: x * 2, lambda: -x]), tf.switch_case(n - 1, [lambda: x, lambda: -x])


def scan(x, n):
    return tf.scan(lambda state, row: tf.tanh(state * 0.5 + row), x), tf.map_fn(lambda row: row[:2] * 2, x)


def growing_array(x, n):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False)
    _, array = tf.while_loop(
        lambda i, a: i <= n, lambda i, a: (i + 1, a.write(i, x * tf.cast(i, tf.float32))), (0, array)
    )
    return array.stack(), array.size(), array.concat()


def array_that_is_read(x, n):
    array = tf.TensorArray(tf.float32, n + 2, clear_after_read=False).write(0, x)
    _, array = tf.while_loop(lambda i, a: i <= n, lambda i, a: (i + 1, a.write(i + 1, a.read(i) @ WEIGHTS)), (0, array))
    return array.gather([1, 0]), array.read(n + 1)


def array_in_branch(x, n):
    def turn(i, a):
        return i + 1, tf.cond(i > 0, lambda: a.write(i, x), lambda: a.write(i, -x))

    return tf.while_loop(lambda i, a: i <= n, turn, (0, tf.TensorArray(tf.float32, n + 1)))[1].stack()


def growing_tensor(x, n):
    shapes = tf.TensorShape(()), tf.TensorShape((None, 3))
    return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, tf.concat([y, x], 0)), (0, x), shapes)[1]


def stack_of_items(x, n):
    items = tf.raw_ops.EmptyTensorList(element_shape=[-1, 3], max_num_elements=-1, element_dtype=tf.float32)
    _, items = tf.while_loop(
        lambda i, a: i <= n + 1,
        lambda i, a: (i + 1, tf.raw_ops.TensorListPushBack(input_handle=a, tensor=x + tf.cast(i, tf.float32))),
        (0, items),
    )
    items, last = tf.raw_ops.TensorListPopBack(input_handle=items, element_shape=[-1, 3], element_dtype=tf.float32)
    return last, tf.raw_ops.TensorListStack(input_handle=items, element_shape=[-1, 3], element_dtype=tf.float32)


def calls(x, n):
    inner = tf.function(lambda y: tf.math.top_k(y, 2))
    return tf.function(lambda y: (inner(y)[1], inner(-y)[0], repeated(y, n)[1]))(x)


PROGRAMS = [
    *(repeated, nested_loops, branches, branch_in_loop, loop_in_branch, cases, scan, growing_array),
    *(array_that_is_read, array_in_branch, growing_tensor, stack_of_items, calls),
]


@pytest.fixture
def first_version():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


@pytest.mark.parametrize("program", PROGRAMS)
def test_first_version(program, first_version):
    assert not check_graph(program, *RUNS, shapes=SHAPES, backend="cpu", tolerance=1e-5).fallbacks


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_second_version(program, lower):
    check_function(program, [tf.TensorSpec(SHAPES[0]), tf.TensorSpec((), tf.int32)], *RUNS, lower=lower)


def test_what_is_not_frozen_is_refused(tmp_path):
    module = tf.Module()
    module.weights = tf.Variable(WEIGHTS)
    module.call = tf.function(lambda x: x @ module.weights, input_signature=[tf.TensorSpec((1, 3))])
    tf.saved_model.save(module, str(tmp_path / "saved"), module.call)
    graph = module.call.get_concrete_function().graph
    tf.io.write_graph(graph, str(tmp_path), "function.pb", as_text=False)
    tf.io.write_graph(graph, str(tmp_path), "text.pb", as_text=True)
    with tf.Graph().as_default() as graph:
        v1.placeholder(tf.float32, (1, 3)) @ v1.Variable(WEIGHTS, use_resource=False)
        v1.train.Saver().export_meta_graph(str(tmp_path / "model.meta"))
    tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=False)
    causes = {
        "saved": "SavedModel",
        "saved/saved_model.pb": "SavedModel",
        "text.pb": "in text",
        "model.meta": "checkpoint\\.",
    }
    for name, cause in (causes | dict.fromkeys(("function.pb", "graph.pb"), "still has variables")).items():
        with pytest.raises(tensorkiln.UnsupportedError, match=f"(?s){cause}.*convert_variables_to_constants"):
            tensorkiln.load(tmp_path / name)

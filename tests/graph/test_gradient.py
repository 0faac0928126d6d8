"""`graph.gradient`."""

import numpy as np
import pytest
from support.onnx_models import assert_same

import tensorkiln
from tensorkiln import graph

X, W = np.float32([[0.5, -1, 2], [1, 0.25, -0.5]]), np.float32([[1, 2], [-1, 0.5], [0.25, 1]])
ROWS = graph.input("float32", ("n", 3))


def result(function):
    return graph.build(function, x=ROWS, backend="reference").run({"x": X})["output"]


def test_it_runs_at_any_size_and_is_saved(tmp_path):
    def slopes(x, w):
        return dict(zip(("dx", "dw"), graph.gradient(graph.tanh(x @ w).mean(), [x, w]), strict=True))

    model = graph.build(slopes, x=ROWS, w=graph.input("float32", (3, 2)))
    model.save(path := tmp_path / "slopes.kiln")
    for each, x in ((model, X), (model, X[:1]), (tensorkiln.load(path, backend="reference"), X)):
        got, inner = each.run({"x": x, "w": W}), (1 - np.tanh(x @ W) ** 2) / (2 * len(x))
        assert_same(got["dx"], inner @ W.T)
        assert_same(got["dw"], x.T @ inner)


def test_a_gradient_has_a_gradient():
    assert_same(result(lambda x: graph.gradient(graph.gradient(graph.sin(x) * x, x), x)), 2 * np.cos(X) - X * np.sin(X))


def test_an_inner_value_has_one_and_passes_it_on():
    def both(x):
        return graph.stack(graph.gradient((inner := x * x) * x, [inner, x]))

    assert_same(result(both), np.stack([X, 3 * X * X]))


def test_what_does_not_matter_has_zeros_and_the_result_itself_ones():
    assert_same(result(lambda x: graph.gradient(x * 2, x + 1)), np.zeros_like(X))
    assert_same(result(lambda x: graph.gradient(x, x)), np.ones_like(X))


def test_an_operator_of_the_user_has_one_unless_it_is_in_numpy():
    composed = graph.operator("acme", "Cube")(lambda x: x * x * x)
    assert_same(result(lambda x: graph.gradient(composed(x), x)), 3 * X * X)
    opaque = graph.operator("acme", "Cube", types=lambda x: x)(lambda x: x**3)
    with pytest.raises(tensorkiln.UnsupportedError, match=r"no rule for the gradient of .*Cube"):
        result(lambda x: graph.gradient(opaque(x), x))


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: graph.gradient(x @ W, W), "an array is a constant"), (lambda x: graph.gradient(x > 0, x), "floats")],
)
def test_what_has_none_is_refused(function, message):
    with pytest.raises(tensorkiln.ModelError, match=message):
        result(function)

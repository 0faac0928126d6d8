"""ONNX's Gradient, beyond the standard's cases in test_conformance.py."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.onnx_models import assert_gives, make_model

import tensorkiln

FEEDS = {name: np.float32([at + 1, 0.5 - at]) for at, name in enumerate("abcd")}
A, B, C, D = FEEDS.values()
FORWARD = [make_node("Mul", ["a", "b"], ["ab"]), make_node("Mul", ["ab", "a"], ["y"])]


def gradient(inputs, outputs, **attributes):
    return make_node("Gradient", inputs, outputs, domain="ai.onnx.preview.training", **attributes)


def test_it_is_taken_at_the_values_that_it_is_given():
    nodes = [*FORWARD, gradient(["c", "d"], ["slope"], xs=["a"], zs=["b"], y="y")]
    assert_gives(make_model(nodes, FEEDS, ["y", "slope"]), FEEDS, [A * A * B, 2 * C * D])


def test_weights_and_inner_tensors_have_one_and_an_output_may_be_left_out():
    nodes = [*FORWARD, gradient(["a", "b"], ["", "db"], xs=["a", "b"], y="y")]
    nodes.append(gradient(["ab", "a"], ["dab"], xs=["ab"], zs=["a"], y="y"))
    assert_gives(make_model(nodes, {"a": A}, ["db", "dab"], {"b": B}), {"a": A}, [A * A, A])


@pytest.mark.parametrize(("inputs", "y"), [(["a"], "missing"), (["a", "b"], "y"), (["a"], 3)])
def test_a_malformed_one_is_refused(inputs, y):
    with pytest.raises(tensorkiln.Error):
        tensorkiln.load(make_model([*FORWARD, gradient(inputs, ["slope"], xs=["a"], y=y)], FEEDS, ["slope"]))

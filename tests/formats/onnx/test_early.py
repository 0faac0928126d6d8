"""The first opsets, and the experimental operators of early converters."""

import numpy as np
import onnx
import pytest
from support.onnx_models import assert_saved_gives, assert_saved_like_onnxruntime, single_node
from support.peers import run_onnxruntime
from support.tflite_models import floats

import tensorkiln

X, CHANNELS = floats(2, 3, 4, 5), floats(3)
SEQUENCE = floats(4, 2, 3), floats(1, 6, 3), floats(1, 6, 2)
NORM = X, CHANNELS, CHANNELS + 1, CHANNELS - 1, CHANNELS**2


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Affine", [X], {"alpha": 2.0, "beta": -1.0}),
        ("Scale", [X], {"scale": 0.3}),
        ("ScaledTanh", [X], {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", [X], {"alpha": 2.0, "beta": 0.5}),
        ("ImageScaler", [X], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", [X], {"border": [2, 1, 1, 0]}),
        ("Crop", [X], {"border": [1, 2, 0, 0], "scale": [2, 3]}),
        ("DynamicSlice", [X, np.int64([1, -3]), np.int64([9, -1]), np.int64([1, 3])], {}),
        ("MeanVarianceNormalization", [X], {"across_channels": 0, "normalize_variance": 1}),
        ("MeanVarianceNormalization", [X], {"across_channels": 1, "normalize_variance": 1}),
        ("MeanVarianceNormalization", [X], {"across_channels": 1, "normalize_variance": 0}),
    ],
)
def test_experimental_operators(operator, inputs, attributes):
    assert_saved_like_onnxruntime(*single_node(operator, *inputs, opset=7, **attributes))


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "later_inputs", "later_attributes"),
    [
        ("Relu", [X], {"consumed_inputs": [0]}, [X], {}),
        ("BatchNormalization", NORM, {"consumed_inputs": [0, 0, 0, 1, 1], "is_test": 1, "spatial": 0}, NORM, {}),
        ("Reshape", [X], {"shape": [0, -1], "consumed_inputs": [0]}, [X, np.int64([0, -1])], {}),
        ("Cast", [X], {"to": "INT32"}, [X], {"to": 6}),
        (
            "Pad",
            [X],
            {"paddings": [0, 0, 1, 2, 0, 0, 3, 0], "value": 2.0},
            [X],
            {"pads": [0, 0, 1, 2, 0, 0, 3, 0], "value": 2.0},
        ),
        ("Selu", [X], {}, [X], {"alpha": 1.6732, "gamma": 1.0507}),
        ("Tile", [X, np.float32(3), np.float32(2)], {}, [X, np.int64([1, 1, 3, 1])], {}),
        ("Split", [X, np.float32([3])], {"axis": 1}, [X], {"axis": 1, "split": [3]}),
        (
            "Upsample",
            [X],
            {"height_scale": 2.0, "width_scale": 3.0, "mode": "bilinear"},
            [X],
            {"scales": [1.0, 1.0, 2.0, 3.0], "mode": "linear"},
        ),
        ("GRU", SEQUENCE, {"hidden_size": 2, "output_sequence": 1}, SEQUENCE, {"hidden_size": 2}),
    ],
)
def test_first_versions(operator, inputs, attributes, later_inputs, later_attributes):
    expected = run_onnxruntime(*single_node(operator, *later_inputs, opset=7, **later_attributes))
    assert_saved_gives(*single_node(operator, *inputs, opset=1, **attributes), expected)


def test_fills():
    filled = single_node(
        "ConstantFill", np.int64([2, 3]), opset=6, input_as_shape=1, extra_shape=[4], value=2.0, dtype=7
    )
    assert_saved_gives(*filled, [np.full((2, 3, 4), 2)])
    assert_saved_gives(*single_node("ConstantFill", X, opset=6), [np.zeros_like(X)])
    given = single_node("GivenTensorFill", opset=6, shape=[2, 1], values=[1.0, 2.0])
    assert_saved_gives(*given, [np.float32([[1], [2]])])


def test_fully_connected():
    weights = floats(3, 4, 5)
    expected = np.einsum("abij,cij->abc", X, weights) + CHANNELS
    assert_saved_gives(*single_node("FC", X, weights, CHANNELS, opset=2, axis=2), [expected])


def test_gru_unit():
    state, gates = floats(1, 2, 3), floats(1, 2, 9)
    kept = 1 / (1 + np.exp(-gates[..., 3:6]))
    expected = np.where([[True], [False]], state * kept + np.tanh(gates[..., 6:]) * (1 - kept), state)
    assert_saved_gives(*single_node("GRUUnit", state, gates, np.int32([3, 2]), np.int32(2), opset=6), [expected])


def test_attributes_without_types():
    model, feeds = single_node("Transpose", X, perm=[0, 2, 3, 1])
    old = onnx.load_from_string(model)
    old.ir_version = 1
    old.ClearField("opset_import")
    old.graph.node[0].attribute[0].ClearField("type")
    assert_saved_gives(old.SerializeToString(), feeds, [X.transpose(0, 2, 3, 1)])


def test_a_crop_beyond_the_picture():
    with pytest.raises(tensorkiln.ModelError, match="4 elements from 1 on do not lie within 4"):
        tensorkiln.load(single_node("Crop", X, opset=7, border=[0, 1, 0, 0], scale=[4, 2])[0])

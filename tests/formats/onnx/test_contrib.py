"""ONNX Runtime's other forms of standard operators, and the rarer options of its attentions."""

import math

import numpy as np
import pytest
from support.onnx_models import assert_saved_gives, assert_saved_like_onnxruntime, single_node
from support.peers import run_onnxruntime
from support.tflite_models import floats, integers

import tensorkiln

X, TOKENS = floats(2, 3, 4, 5), floats(2, 3, 16)
BOXES = np.float32([[0, 0, 1, 1], [0.8, -0.2, 0.1, 0.7]]), np.int32([1, 0])
ANGLES = np.cos(floats(9, 4)), np.sin(floats(9, 4))
POSITIONS = np.abs(integers(np.int64, 3, 2, 3, within=8))


def node(operator, *inputs, **attributes):
    return single_node(operator, *inputs, domain="com.microsoft", **attributes)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("GridSample", [X, floats(2, 3, 2, 2)], {"padding_mode": "border"}),
        ("Inverse", [floats(2, 3, 4, 4)], {"open_axes": [0]}),
        ("Inverse", [np.float32([[0, 2], [4, 0]])], {}),
        ("Trilu", [X, np.int64(1)], {"upper": 0}),
        ("GatherND", [X, np.int32([[1, 2], [0, 1]])], {}),
        ("Range", [np.int32([2]), np.int32([7])], {}),
        ("Pad", [X, np.int64([[0, 0, 1, 2, 0, 0, 0, -1]]), np.float32([3])], {}),
        ("Unique", [np.float32([2, 1, 1, 3, 4, 3])], {"outputs": 3}),
        ("ExpandDims", [X, np.int32(-2)], {}),
        ("TransposeMatMul", [X, floats(4, 2)], {"transA": 1, "alpha": 0.5}),
        ("MatMulInteger16", [integers(np.int16, 2, 3, within=9999), integers(np.int16, 3, 4)], {}),
        ("CDist", [floats(4, 3), floats(5, 3)], {"metric": "euclidean"}),
        ("CDist", [floats(4, 3), floats(5, 3)], {"metric": "sqeuclidean"}),
        ("UnfoldTensor", [X], {"dim": 2, "size": 2, "step": 2}),
        ("NhwcMaxPool", [integers(np.uint8, 1, 5, 6, 3)], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
        ("CropAndResize", [X, *BOXES, np.int32([3, 4])], {"extrapolation_value": 7.0}),
        ("CropAndResize", [X, *BOXES, np.int32([1, 3])], {"mode": "nearest"}),
        ("ConvTransposeWithDynamicPads", [X, floats(3, 2, 3, 3), np.int64([1, 0, 1, 2])], {"strides": [2, 2]}),
        (
            "CausalConvWithState",
            [TOKENS, floats(3, 1, 4), floats(3), floats(2, 3, 3)],
            {"ndim": 1, "activation": "silu", "outputs": 2},
        ),
        (
            "LinearAttention",
            [TOKENS, TOKENS / 4, floats(2, 3, 6)],
            {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear", "outputs": 2},
        ),
        (
            "LinearAttention",
            [floats(2, 3, 8), TOKENS / 4, floats(2, 3, 6)],
            {"q_num_heads": 1, "kv_num_heads": 2, "update_rule": "linear", "outputs": 2},
        ),
        ("LinearAttentionGate", [TOKENS, floats(16), floats(16, seed=1), -TOKENS], {"outputs": 2}),
        ("GatedRMSNorm", [TOKENS, floats(8), TOKENS[::-1]], {}),
        ("MRotaryEmbedding", [TOKENS, POSITIONS, *ANGLES], {"mrope_section": [1, 2, 1], "scale": 0.5, "num_heads": 2}),
        (
            "MRotaryEmbedding",
            [TOKENS, POSITIONS, *ANGLES],
            {"mrope_section": [2, 1, 1], "mrope_layout": 1, "interleaved": 1, "num_heads": 2},
        ),
    ],
)
def test_like_onnxruntime(operator, inputs, attributes):
    assert_saved_like_onnxruntime(*node(operator, *inputs, **attributes))


def test_operators_that_onnxruntime_has_only_for_a_gpu():
    bias, weights, skip = floats(16), floats(16, 16), floats(2, 5)
    linear, gate = np.split(TOKENS + bias, 2, -1)
    gated = linear * gate * (1 + np.vectorize(math.erf)(gate / 2**0.5)) / 2
    assert_saved_gives(*node("BiasSplitGelu", TOKENS, bias), [np.float32(gated)])
    assert_saved_gives(*node("BiasAdd", TOKENS, bias, 2 * TOKENS), [3 * TOKENS + bias])
    assert_saved_gives(*node("TorchEmbedding", weights, np.int64([[3, 1]]), np.int64(1)), [weights[None, [3, 1]]])
    assert_saved_gives(
        *node("GemmFastGelu", TOKENS, weights, bias), run_onnxruntime(*node("FastGelu", TOKENS @ weights, bias))
    )
    total = X + skip[:, None, None]
    normal = (total - total.mean((1, 2), keepdims=True)) / np.sqrt(total.var((1, 2), keepdims=True) + 1e-5)
    model = node("SkipGroupNorm", X, *skip, skip, groups=5, activation=0, outputs=2)
    assert_saved_gives(*model, [normal * skip[0] + skip[1], total])


def test_a_file_that_was_optimised_for_one_cpu():
    with pytest.raises(tensorkiln.UnsupportedError, match=r"com\.microsoft\.nchwc.*use the original file"):
        tensorkiln.load(single_node("ReorderInput", X, domain="com.microsoft.nchwc")[0])


def test_attention_with_a_mask_of_all_positions():
    mask, past = integers(np.int32, 2, 1, 7, 7, within=1) ** 2, floats(2, 2, 2, 2, 8)
    inputs, attributes = (TOKENS, floats(16, 48) / 4, floats(48)), {"num_heads": 2, "outputs": 2}
    expected = run_onnxruntime(*node("Attention", *inputs, mask[:, 0, 2:5, :5], past, **attributes))
    assert_saved_gives(*node("Attention", *inputs, mask, past, **attributes), expected)


def test_rotary_attention_whose_past_has_room():
    weights, past, used = floats(16, 48) / 4, floats(2, 2, 2, 6, 8), 2
    angles = np.float32(np.arange(6)[:, None] / 10000 ** (np.arange(2) / 2))
    *turning, values = np.split(TOKENS @ weights, 3, -1)
    tables = np.int64([used]), np.cos(angles), np.sin(angles)
    turned = [
        run_onnxruntime(*node("RotaryEmbedding", x, *tables, num_heads=2, rotary_embedding_dim=4))[0] for x in turning
    ]
    options = {"num_heads": 2, "unidirectional": 1}
    plain = node("MultiHeadAttention", *turned, values, None, None, None, *past[:, :, :, :used], outputs=3, **options)
    output, *present = run_onnxruntime(*plain)
    options |= {"do_rotary": 1, "rotary_embedding_dim": 4, "past_present_share_buffer": 1}
    model = node("Attention", TOKENS, weights, None, None, past, None, np.int32(used), fed=7, outputs=2, **options)
    assert_saved_gives(*model, [output, np.concatenate([present, past[:, :, :, 5:]], 3)])


@pytest.mark.parametrize("operator", ["MultiHeadAttention", "DecoderMaskedMultiHeadAttention"])
def test_beams_that_share_a_buffer(operator):
    new, past, beams = floats(3, 4, 1, 16), floats(2, 4, 2, 6, 8), integers(np.int32, 2, 2, 6, within=1) ** 2
    rows = beams.reshape(4, 1, 6, 1) + np.int32([0, 0, 2, 2]).reshape(4, 1, 1, 1)
    followed = [np.take_along_axis(each, rows, 0)[:, :, :3] for each in past]
    [output, *_] = run_onnxruntime(
        *node("MultiHeadAttention", *new, None, None, None, *followed, num_heads=2, outputs=3)
    )
    present = past.copy()
    present[:, :, :, 3] = new[1:].reshape(2, 4, 2, 8)
    if operator == "MultiHeadAttention":
        inputs, options = (*new, None, None, None, *past, np.int32([3]), beams), {}
    else:
        inputs, options = (
            (*new, None, None, *past, np.int32([3]), np.int32([2]), beams),
            {"past_present_share_buffer": 1},
        )
    assert_saved_gives(*node(operator, *inputs, fed=10, num_heads=2, outputs=3, **options), [output, *present])

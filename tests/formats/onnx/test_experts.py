"""Mixtures of experts, and the rarer forms of packed weights."""

import numpy as np
import pytest
from support.onnx_models import assert_saved_gives, assert_saved_like_onnxruntime, single_node
from support.peers import run_onnxruntime
from support.tflite_models import floats, integers

EXPERTS, WIDTH, INNER = 4, 32, 64
X, SCORES = floats(2, 3, WIDTH), floats(6, EXPERTS)
GATED = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.702,
    "activation_beta": 1.0,
    "swiglu_limit": 2.0,
}


def node(operator, *inputs, **attributes):
    return single_node(operator, *inputs, domain="com.microsoft", **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"k": 2, "activation_type": "gelu"},
        {"k": 3, "activation_type": "silu", "normalize_routing_weights": 1},
        {"k": 2, **GATED},
    ],
)
def test_mixture(attributes):
    first = INNER * (1 + ("swiglu_fusion" in attributes))
    layers = (
        floats(EXPERTS, first, WIDTH) / 4,
        floats(EXPERTS, first),
        floats(EXPERTS, WIDTH, INNER),
        floats(EXPERTS, WIDTH),
    )
    assert_saved_like_onnxruntime(*node("MoE", X, SCORES, *layers, fed=2, **attributes))


def test_a_third_matrix_and_the_sparse_mixer():
    gate, up, down = *floats(2, EXPERTS, INNER, WIDTH), floats(EXPERTS, WIDTH, INNER)
    x, scores = X[0, :2], np.float32([[1, 3, 0, 2], [2, 1.99, 0, 1.97]])
    near = np.exp(scores[1] - 2)
    shares = np.float32([[0, 1, 0, 1], [near[0] / near[[0, 1, 3]].sum(), near[1] / near[[1, 3]].sum(), 0, 0]])
    gates = np.einsum("tw,eiw->tei", x, gate)
    expected = np.einsum("te,tei,ewi->tw", shares, gates / (1 + np.exp(-gates)) * np.einsum("tw,eiw->tei", x, up), down)
    model = node("MoE", x, scores, gate, None, down, None, up, fed=2, k=2, use_sparse_mixer=1, activation_type="silu")
    assert_saved_gives(*model, [expected])


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "normalises", "has_weights"),
    [
        (4, 0, False, 1, False),
        (8, 0, True, 1, False),
        (4, 16, True, 1, False),
        (2, 0, False, 1, True),
        (4, 32, False, 0, True),
    ],
)
def test_quantized_mixture(bits, block, has_zeros, normalises, has_weights):
    def layer(rows, depth):
        shape = (EXPERTS, rows, depth // block) if block else (EXPERTS, rows)
        zeros = integers(np.uint8, *shape[:-1], -(-shape[-1] * bits // 8)) if has_zeros else None
        return (
            integers(np.uint8, EXPERTS, rows, depth * bits // 8),
            floats(*shape) / 2**bits,
            floats(EXPERTS, rows),
            zeros,
        )

    first, second = layer(2 * INNER, WIDTH), layer(WIDTH, INNER)
    inputs = (
        X,
        SCORES,
        *first[:3],
        *second[:3],
        None,
        None,
        None,
        first[3],
        second[3],
        None,
        SCORES**2 if has_weights else None,
    )
    attributes = {"k": 2, "expert_weight_bits": bits, "normalize_routing_weights": normalises, **GATED}
    model = node("QMoE", *inputs, fed=2, open_axes=[0], **attributes, **({"block_size": block} if block else {}))
    loaded = assert_saved_like_onnxruntime(*model, compiled=block == 16)
    assert block != 16 or not loaded.fallbacks


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.parametrize(("depth", "block"), [(64, 32), (48, 64), (10, 16), (7, 16)])
def test_bitsandbytes(code, depth, block):
    stored = integers(np.uint8, -(-19 * depth // 2)), np.abs(floats(-(-19 * depth // block)))
    model = node("MatMulBnb4", floats(2, 3, depth), *stored, K=depth, N=19, block_size=block, quant_type=code)
    assert_saved_like_onnxruntime(*model, 1e-6)


def test_bitsandbytes_without_transposing():
    x, stored = floats(2, 3), (integers(np.uint8, 48), np.abs(floats(6)))
    sizes = {"K": 32, "N": 3, "block_size": 16, "quant_type": 1}
    [weights] = run_onnxruntime(*node("MatMulBnb4", np.eye(32, dtype=np.float32), *stored, **sizes))
    assert_saved_gives(*node("MatMulBnb4", x, *stored, transB=0, **sizes), [x @ weights.T])


@pytest.mark.parametrize("is_even", [False, True])
def test_blocks_that_each_input_names(is_even):
    generator = np.random.default_rng(0)
    groups = np.int32(generator.permutation(64) // 16 if is_even else generator.integers(4, size=64))
    stored = integers(np.uint8, 5, 4, 8), floats(20), floats(20) + 8, groups
    assert_saved_like_onnxruntime(*node("MatMulNBits", floats(3, 64), *stored, K=64, N=5, bits=4, block_size=16))

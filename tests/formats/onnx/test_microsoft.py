import numpy as np
import onnx
import pytest
from support.onnx_models import assert_gives, assert_like_onnxruntime, single_node
from support.peers import run_onnxruntime

DOMAIN = "com.microsoft"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def integers(*items):
    return np.array(items, np.int32)


def assert_node(operator, *inputs, domain=DOMAIN, **keywords):
    assert_like_onnxruntime(
        *single_node(operator, *inputs, fed=len(inputs), open_axes="all", domain=domain, **keywords)
    )


@pytest.mark.parametrize(
    ("operator", "others", "attributes"),
    [
        ("Gelu", [], {}),
        ("BiasGelu", [normal(4)], {}),
        ("FastGelu", [], {}),
        ("FastGelu", [normal(4)], {}),
        ("QuickGelu", [], {}),
        ("QuickGelu", [], {"alpha": 0.5}),
        ("FusedMatMul", [normal(4)], {"alpha": 0.5, "transB": 1}),
        ("FusedMatMul", [normal(5, 3)], {"transA": 1, "transB": 1}),
        ("FusedMatMul", [normal(4, 3, 5)], {"transBatchA": 1, "transBatchB": 1}),
        ("FusedMatMul", [normal(5, 3, 2)], {"transBatchA": 1, "transBatchB": 1, "transA": 1, "transB": 1}),
        ("SkipLayerNormalization", [normal(3, 4), normal(4)], {}),
        ("SkipLayerNormalization", [normal(1, 3, 4), *normal(3, 4)], {"epsilon": 0.1, "outputs": 4}),
        ("SkipSimplifiedLayerNormalization", [normal(1, 3, 4), *normal(2, 4)], {"epsilon": 0.1, "outputs": 4}),
        ("SimplifiedLayerNormalization", [normal(3, 4)], {"axis": 1, "domain": "", "outputs": 2}),
    ],
)
def test_fused(operator, others, attributes):
    assert_node(operator, normal(2, 3, 4) * 2, *others, **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation": "Relu"},
        {"activation": "Softplus"},
        {"activation": "LeakyRelu", "activation_alpha": 0.3},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        {"activation": "Selu", "activation_alpha": 0.3, "activation_gamma": 2.0},
        {"activation": "ScaledTanh", "activation_alpha": 0.3, "activation_beta": 2.0},
        {"activation": "ParametricSoftplus", "activation_alpha": 0.3, "activation_beta": 2.0},
    ],
)
def test_fused_gemm(attributes):
    assert_node("FusedGemm", normal(3, 4), normal(5, 4), normal(5), transB=1, alpha=0.5, beta=2.0, **attributes)


@pytest.mark.parametrize(("channels_last", "activation"), [(1, 1), (0, 0)])
def test_group_norm(channels_last, activation):
    x, (gamma, beta) = normal(2, 3, 5, 6), normal(2, 6)
    groups = x.reshape(2, 15, 2, 3)
    y = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    y = y.reshape(x.shape) * gamma + beta
    y = y / (1 + np.exp(-y)) if activation else y
    x, y = (array if channels_last else np.moveaxis(array, -1, 1) for array in (x, y))
    attributes = {"groups": 2, "channels_last": channels_last, "activation": activation}
    assert_gives(*single_node("GroupNorm", x, gamma, beta, open_axes="all", domain=DOMAIN, **attributes), [y])


@pytest.mark.parametrize("complete", [False, True])
def test_embed_layer_normalization(complete):
    tokens, flags = integers([1, 8, 3], [0, 2, 2]), integers([1, 1, 0], [1, 0, 0])
    segments, table, *rest = (flags, normal(2, 4), flags, integers([4, 2, 0])) if complete else (None, None)
    inputs = tokens, segments, normal(9, 4), normal(5, 4), table, *normal(2, 4), *rest
    model = single_node("EmbedLayerNormalization", *inputs, outputs=3, open_axes="all", domain=DOMAIN)
    assert_like_onnxruntime(*model)


MASKS = [
    None,
    integers(2, 3),
    integers([0, 1, 1], [0, 0, 0]),
    (normal(2, 3, 3) > 0).astype(np.int32),
    integers(2, 3, 0, 3, 6, 0, 3, 6),
]


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", [*MASKS, integers(2, 3, 1, 0)])
def test_attention_masks(mask, unidirectional):
    inputs = normal(2, 3, 5), normal(5, 22), normal(22), mask, None, normal(1, 2, 3, 3)
    attributes = {"qkv_hidden_sizes": [8, 8, 6], "mask_filter_value": -3.0, "unidirectional": unidirectional}
    assert_node("Attention", *inputs, num_heads=2, **attributes)


@pytest.mark.parametrize("length", [1, 3])
def test_attention_with_a_past(length):
    inputs = normal(2, length, 5), normal(5, 24), normal(24), None, normal(2, 2, 2, 4, 4)
    assert_node("Attention", *inputs, outputs=2, num_heads=2, unidirectional=1, scale=0.2)


@pytest.mark.parametrize("mask", MASKS)
def test_multi_head_attention_masks(mask):
    inputs = *normal(2, 2, 3, 8), normal(2, 3, 6), normal(22), mask, normal(2, 1, 3, 3)
    assert_node("MultiHeadAttention", *inputs, num_heads=2, mask_filter_value=-3.0)


@pytest.mark.parametrize("length", [1, 3])
def test_multi_head_attention_with_a_past(length):
    inputs = *normal(3, 2, length, 8), normal(24), None, None, *normal(2, 2, 2, 5, 4)
    assert_node("MultiHeadAttention", *inputs, outputs=3, num_heads=2, unidirectional=1)


def test_multi_head_attention_shows_its_scores():
    inputs = *normal(3, 2, 3, 8), None, MASKS[2], normal(2, 2, 3, 3)
    attributes = {"num_heads": 2, "mask_filter_value": -3.0}
    model, feeds = single_node("MultiHeadAttention", *inputs, outputs=4, domain=DOMAIN, **attributes)
    proto = onnx.load_from_string(model)
    proto.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_like_onnxruntime(proto.SerializeToString(), feeds)


@pytest.mark.parametrize("length", [1, 3])
def test_causal_cross_attention(length):
    assert_node("MultiHeadAttention", normal(2, length, 8), *normal(2, 2, 5, 8), num_heads=2, unidirectional=1)


def test_cross_attention_with_keys_by_head():
    assert_node("MultiHeadAttention", normal(2, 3, 8), *normal(2, 2, 2, 5, 4), normal(24), num_heads=2)


def test_packed_inputs_equal_separate_ones():
    packed = normal(2, 3, 2, 3, 4)
    separate = [packed[:, :, :, which].reshape(2, 3, 8) for which in range(3)]
    expected = run_onnxruntime(*single_node("MultiHeadAttention", *separate, domain=DOMAIN, num_heads=2))
    for inputs in ([packed], [separate[0], packed[:, :, :, 1:]]):
        assert_gives(*single_node("MultiHeadAttention", *inputs, domain=DOMAIN, num_heads=2), expected)

"""Fused activations, products and normalisations that ONNX Runtime's optimisers write into models."""

from collections.abc import Callable, Mapping
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import activations, normalization
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.onnx.operators.products import gemm
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32, INT32

_FUSED_ACTIVATIONS: Mapping[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Relu": activations.relu,
    "Tanh": builder.tanh,
    "Sigmoid": builder.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Elu": activations.elu,
    "ScaledTanh": activations.scaled_tanh,
    "ParametricSoftplus": activations.parametric_softplus,
    "Celu": lambda x, alpha=1.0: activations.celu(x, alpha),
    "LeakyRelu": lambda x, alpha=0.01: activations.leaky_relu(x, alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: activations.thresholded_relu(x, alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: activations.hard_sigmoid(x, alpha, beta),
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: activations.selu(x, alpha, gamma),
}


def _total(first: Value, *others: Value | None) -> Value:
    """The widened sum of those that are given."""
    return sum((builder.widened(x) for x in others if x is not None), builder.widened(first))


@imports("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return builder.narrowed(activations.gelu(_total(x, bias)), x.dtype)


@imports("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return builder.narrowed(activations.gelu(_total(x, bias), approximate=True), x.dtype)


@imports("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return builder.narrowed(fast_gelu(builder.matmul(builder.widened(x), builder.widened(weights)), bias), x.dtype)


@imports("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Value, bias: Value) -> Value:
    linear, gate = builder.split(_total(x, bias), -1, [x.shape[-1] // 2] * 2)
    return builder.narrowed(linear * activations.gelu(gate), x.dtype)


@imports("BiasAdd", domain=MICROSOFT)
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return builder.narrowed(_total(x, bias, skip), x.dtype)


@imports("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.silu(x, alpha)


@imports("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        if rows_first:
            x = builder.move_axis(x, 0, -2)
        return builder.widened(builder.move_axis(x, -1, -2) if transposed and x.rank > 1 else x)

    product = builder.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return builder.narrowed(product if alpha == 1 else product * alpha, a.dtype)


@imports("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    if activation not in _FUSED_ACTIVATIONS:
        raise UnsupportedError(f"activation={activation!r}")
    options = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    product = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, opset=13)
    return _FUSED_ACTIVATIONS[activation](product, **{name: x for name, x in options.items() if x is not None})


@imports("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    groups: int,
    activation: Literal[0, 1],
    channels_last: Literal[0, 1] = 1,
    epsilon: float = 1e-5,
) -> Value:
    channel_axis = -1 if channels_last else 1
    result = normalization.group_norm(builder.widened(x), gamma, beta, groups, epsilon, channel_axis=channel_axis)
    return builder.narrowed(activations.silu(result) if activation else result, x.dtype)


@imports("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    groups: int,
    activation: Literal[0, 1],
    channels_last: Literal[1] = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    total = _total(x, builder.unsqueeze(skip, (1, 2)) if skip.rank == 2 else skip, bias)
    result = group_norm(total, gamma, beta, groups=groups, activation=activation, epsilon=epsilon)
    return [builder.narrowed(each, x.dtype) for each in (result, total)]


@imports("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    """Each run of the scale's length is normalised alone."""
    runs = builder.reshape(builder.widened(x), (*x.shape[:-1], x.shape[-1] // scale.shape[0], scale.shape[0]))
    opened = (builder.sigmoid if activation == "sigmoid" else activations.silu)(builder.widened(gate))
    return builder.narrowed(
        builder.reshape(normalization.rms_norm(runs, scale, [-1], epsilon), x.shape) * opened, x.dtype
    )


@imports("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None) -> list[Value]:
    decay = builder.narrowed(activations.softplus(_total(a, dt_bias)) * decay_scale, a.dtype)
    return [decay, builder.sigmoid(b)] if b else [decay]


def _inverse_root(square: Value, epsilon: float) -> Value:
    return builder.cast(1 / builder.sqrt(square + epsilon), FLOAT32)


@imports("SimplifiedLayerNormalization")
@imports("SimplifiedLayerNormalization", domain=MICROSOFT)
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> list[Value]:
    axes, wide = range(builder.axis_of(x, axis), x.rank), builder.widened(x)
    result = builder.narrowed(normalization.rms_norm(wide, scale, axes, epsilon), scale.dtype)
    return [result, _inverse_root(builder.mean(wide * wide, axes), epsilon)]


@imports("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _total(x, skip, bias)
    mean, variance = normalization.moments(total, [-1])
    result = builder.narrowed(normalization.layer_norm(total, gamma, beta, [-1], epsilon), x.dtype)
    return [result, builder.cast(mean, FLOAT32), _inverse_root(variance, epsilon), builder.narrowed(total, x.dtype)]


@imports("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _total(x, skip, bias)
    result, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return [result, builder.full(inverse.shape, 0, FLOAT32), inverse, builder.narrowed(total, x.dtype)]


@imports("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> list[Value]:
    if input_ids.rank != 2 or (segment_ids is None) != (segment_embedding is None):
        raise ModelError("the tokens are a matrix, and segments come together with their embedding")
    batch, length = input_ids.shape
    total = _total(
        builder.gather(word_embedding, input_ids),
        builder.gather(position_embedding, position_ids or builder.iota(length)),
        builder.gather(segment_embedding, segment_ids) if segment_embedding and segment_ids else None,
    )
    lengths = builder.full((batch,), 0, INT32)
    if mask is not None:
        lengths = builder.reduce("add", builder.cast(builder.equal(mask, 1), INT32), [1], keep=False)
    result = normalization.layer_norm(total, gamma, beta, [-1], epsilon)
    return [builder.narrowed(result, word_embedding.dtype), lengths, builder.narrowed(total, word_embedding.dtype)]

"""Mixtures of experts. The tokens are sorted by expert, so that only the weights of those that are chosen are read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import activations, indexing, reductions, selection
from tensorkiln.composites.weights import packed
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.importer import Attributes
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT32
from tensorkiln.ops.packed import GroupedMatMul, NarrowMatMul

Bits = Literal[2, 4, 8]
Product = Callable[[Value, Value], Value]
"""Of rows that are sorted by expert, and where each expert's begin."""

_MIXER_REACH = 0.02
_ACTIVATIONS: Mapping[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": activations.relu,
    "relu2": lambda x: activations.relu(x) * x,
    "silu": activations.silu,
    **dict.fromkeys(("gelu", "geglu"), partial(activations.gelu, approximate=True)),
}


@dataclass(frozen=True, kw_only=True)
class Options(Attributes):
    k: int = 1
    normalize_routing_weights: Literal[0, 1] = 0
    use_sparse_mixer: Literal[0, 1] = 0
    activation_type: Literal["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"] = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: Literal[0, 1, 2] = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: Literal[0, 1] = 0

    def activated(self, x: Value, linear: Value | None) -> Value:
        """A gated activation without a third matrix finds both its operands in `x`."""
        if linear is None and self.activation_type in ("swiglu", "geglu"):
            inner = x.shape[1] // 2
            step, second = (1, inner) if self.swiglu_fusion == 2 else (2, 1)
            x, linear = (builder.take_ranges(x, {1: (start, step, inner)}) for start in (0, second))
        if linear is None or self.activation_type != "swiglu":
            x = _ACTIVATIONS[self.activation_type](x)
            return x if linear is None else x * linear
        limit, alpha = self.swiglu_limit, self.activation_alpha
        if self.swiglu_limit_after_activation:
            gate = builder.minimum(activations.silu(x, alpha), limit)
        else:
            gate = activations.silu(builder.minimum(x, limit), alpha)
        return gate * (builder.clip(linear, -limit, limit) + self.activation_beta)


def _sparse_shares(scores: Value, best: Value, choices: Value) -> Value:
    """Phi's mixer: a choice's softmax is over the experts that score nearly as well, and were not chosen before it."""
    scores, best = builder.unsqueeze(scores, 1), builder.unsqueeze(best, 2)
    chosen = indexing.one_hot(choices, scores.shape[2], 2, builder.tensor(1, FLOAT32), 0)
    is_taken = reductions.cumulative("add", chosen, 1, exclusive=True) > 0
    is_far = (best - scores) / builder.maximum(builder.absolute(scores), best) > _MIXER_REACH
    shares = builder.softmax(builder.where(is_taken | is_far, -math.inf, scores), 2)
    return builder.reduce("add", shares * chosen, [2], keep=False)


def _routed(scores: Value, given: Value | None, options: Options) -> tuple[Value, Value]:
    """Each token's shares and its experts, as [tokens, k]."""
    builder.require(symbols.less_equal(options.k, scores.shape[1]), "there are only {} experts", scores.shape[1])
    scores = builder.cast(scores, FLOAT32)
    best, choices = selection.top_k(scores, options.k)
    if options.use_sparse_mixer:
        return _sparse_shares(scores, best, choices), choices
    if given is None and options.normalize_routing_weights:
        return builder.softmax(best, 1), choices
    weights = builder.softmax(scores, 1) if given is None else builder.cast(given, FLOAT32)
    shares = builder.gather(weights, indexing.element_positions(weights, choices, 1))
    if options.normalize_routing_weights:
        total = builder.reduce("add", shares, [1])
        shares = builder.where(builder.equal(total, 0), 0, shares / total)
    return shares, choices


def _mixed(
    x: Value, scores: Value, given: Value | None, layers: list[tuple[Product, Value | None]], options: Options
) -> Value:
    """Each of the two or three layers is a product and its biases. The second comes last."""
    if x.rank < 2 or scores.rank != 2 or options.k < 1:
        raise ModelError(f"{options.k} experts cannot be chosen for {x.type} by {scores.type}")
    tokens = builder.flatten(builder.cast(x, FLOAT32), -1)
    count = builder.active().equal(tokens.shape[0], scores.shape[0], "the numbers of tokens and of their scores")
    shares, choices = _routed(builder.reshape(scores, (count, scores.shape[1])), given, options)
    experts = builder.reshape(choices, (count * options.k,))
    order, inverse, bounds = selection.sort_into_groups(experts, *builder.fixed(scores.shape[1]))

    def layer(rows: Value, product: Product, bias: Value | None) -> Value:
        result = product(rows, bounds)
        return result + builder.cast(builder.gather(bias, builder.gather(experts, order)), FLOAT32) if bias else result

    rows, (first, last, *third) = builder.gather(tokens, order / options.k), layers
    results = layer(options.activated(layer(rows, *first), layer(rows, *third[0]) if third else None), *last)
    by_token = builder.gather(results, builder.reshape(inverse, (count, options.k)))
    total = builder.reduce("add", by_token * builder.unsqueeze(shares, 2), [1])
    return builder.narrowed(builder.reshape(total, x.shape), x.dtype)


def _by_row(weights: Value, length: Size) -> Value:
    """Older files name the last two sizes in the other order, for the same bytes."""
    if weights.rank != 3:
        raise ModelError(f"{weights.type} is not a matrix for each expert")
    return builder.reshape(weights, (weights.shape[0], -1, length))


@imports("MoE", domain=MICROSOFT)
def mixture(
    x: Value,
    scores: Value,
    fc1: Value,
    fc1_bias: Value | None,
    fc2: Value,
    fc2_bias: Value | None = None,
    fc3: Value | None = None,
    fc3_bias: Value | None = None,
    *,
    options: Options,
) -> Value:
    def product(weights: Value, rows: Value, bounds: Value) -> Value:
        return builder.apply(GroupedMatMul(NarrowMatMul()), rows, _by_row(weights, rows.shape[1]), bounds)

    stacks = (fc1, fc1_bias), (fc2, fc2_bias), (fc3, fc3_bias)
    return _mixed(x, scores, None, [(partial(product, weights), bias) for weights, bias in stacks if weights], options)


@imports("QMoE", domain=MICROSOFT)
def quantized_mixture(
    x: Value,
    scores: Value,
    fc1: Value,
    fc1_scales: Value,
    fc1_bias: Value | None,
    fc2: Value,
    fc2_scales: Value,
    fc2_bias: Value | None = None,
    fc3: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zeros: Value | None = None,
    fc2_zeros: Value | None = None,
    fc3_zeros: Value | None = None,
    router_weights: Value | None = None,
    *of_float_codes: Value | None,
    options: Options,
    expert_weight_bits: Bits = 4,
    fc1_expert_weight_bits: Bits | None = None,
    fc2_expert_weight_bits: Bits | None = None,
    fc3_expert_weight_bits: Bits | None = None,
    block_size: int = 0,
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,
    accuracy_level: int = 0,
) -> Value:
    """The scales tell the size of a block. Level 4 permits rounding the data to bytes."""
    if any(of_float_codes):
        raise UnsupportedError("global scales, and scales of activations")

    def product(
        weights: Value, scales: Value | None, zeros: Value | None, bits: int, rows: Value, bounds: Value
    ) -> Value:
        codes = _by_row(weights, rows.shape[1] * bits // 8)
        if scales is None or scales.rank not in (2, 3):
            raise ModelError("the weights need a scale for each row or each block")
        shape, may_round = (*codes.shape[:2], (*scales.shape, 1)[2]), accuracy_level == 4 and scales.rank == 3
        if scales.rank == 3 and block_size > 0:
            builder.active().equal(shape[2] * block_size, rows.shape[1], "the lengths of the blocks and of a row")
        zeros = builder.reshape(packed.unpacked(zeros, scales.shape[-1], bits), shape) if zeros else None
        factors = builder.reshape(scales, shape), zeros or builder.full((1, 1, 1), 2 ** (bits - 1), FLOAT32)
        scales, zeros = (builder.cast(each, FLOAT32) for each in factors)
        codes = builder.reshape(codes, (*shape, -1))
        return packed.grouped_block_linear(rows, bounds, codes, scales, zeros, bits, may_round=may_round)

    stacks = (
        (fc1, fc1_scales, fc1_zeros, fc1_expert_weight_bits, fc1_bias),
        (fc2, fc2_scales, fc2_zeros, fc2_expert_weight_bits, fc2_bias),
        (fc3, fc3_scales, fc3_zeros, fc3_expert_weight_bits, fc3_bias),
    )
    layers: list[tuple[Product, Value | None]] = [
        (partial(product, weights, scales, zeros, bits or expert_weight_bits), bias)
        for weights, scales, zeros, bits, bias in stacks
        if weights
    ]
    return _mixed(x, scores, router_weights, layers, options)

"""Normalisations."""

from typing import Literal

from tensorkiln import builder
from tensorkiln.composites import normalization
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.onnx.dtypes import dtype_of
from tensorkiln.formats.onnx.table import imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT64

StashType = Literal[1, 10, 11, 16]


def _stashed(x: Value, stash_type: StashType) -> Value:
    """The stash type is taken as the least precision to compute in."""
    return builder.cast(x, FLOAT64) if dtype_of(stash_type) == FLOAT64 else builder.widened(x)


@imports("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: Literal[0, 1] = 1,
    is_test: int = 0,
    opset: int,
    output_count: int,
) -> list[Value]:
    """Before opset 14, asking for the statistics is what selects training."""

    def aligned(parameter: Value) -> Value:
        if spatial or parameter.shape == x.shape[1:2]:  # MXNet writes spatial=0 for parameters of channels too
            return builder.along(parameter, 1, x.rank)
        return builder.reshape(parameter, (1, *x.shape[1:]))

    scale, bias = aligned(scale), aligned(bias)
    if not (training_mode if opset >= 14 else output_count > 1 and not is_test):
        return [normalization.batch_norm(x, scale, bias, aligned(mean), aligned(variance), epsilon)]
    if not spatial:
        raise UnsupportedError("spatial=0 in training")
    current = normalization.moments(x, [axis for axis in range(x.rank) if axis != 1])
    result = normalization.batch_norm(x, scale, bias, *current, epsilon)
    new_mean, new_variance = (builder.reshape(moment, mean.shape) for moment in current)
    running = [
        builder.cast(old, new.dtype) * momentum + new * (1 - momentum)
        for old, new in ((mean, new_mean), (variance, new_variance))
    ]
    saved = [new_mean, 1 / builder.sqrt(new_variance + epsilon)] if opset < 14 else []
    return [result, *(builder.narrowed(statistic, mean.dtype) for statistic in running + saved)]


@imports("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return normalization.instance_norm(x, scale, bias, epsilon)


@imports("GroupNormalization")
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
    opset: int,
) -> Value:
    if opset < 21:  # the parameters have an element for each group
        shape = (num_groups, symbols.quotient(x.shape[1], num_groups))
        scale, bias = (builder.expand(builder.unsqueeze(vector, 1), shape) for vector in (scale, bias))
    result = normalization.group_norm(_stashed(x, stash_type), scale, bias, num_groups, epsilon)
    return builder.narrowed(result, x.dtype)


@imports("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
    output_count: int,
) -> list[Value]:
    axes, wide = range(builder.axis_of(x, axis), x.rank), _stashed(x, stash_type)
    results = [builder.narrowed(normalization.layer_norm(wide, scale, bias, axes, epsilon), x.dtype)]
    if output_count > 1:
        mean, variance = normalization.moments(wide, axes)
        results += [builder.cast(item, dtype_of(stash_type)) for item in (mean, 1 / builder.sqrt(variance + epsilon))]
    return results


@imports("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: StashType = 1
) -> Value:
    axes = range(builder.axis_of(x, axis), x.rank)
    return builder.narrowed(normalization.rms_norm(_stashed(x, stash_type), scale, axes, epsilon), scale.dtype)


@imports("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    return normalization.lp_normalize(x, axis, p)


@imports("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Value, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    return normalization.mean_variance_norm(x, axes or range(x.rank), epsilon)


@imports("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return normalization.local_response_norm(x, 1, size, bias, alpha / size, beta)

"""Losses and optimisers."""

from collections.abc import Callable, Sequence
from typing import Literal

from tensorkiln import builder
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT64, INT64

TRAINING = "ai.onnx.preview.training"
LossReduction = Literal["none", "sum", "mean"]


@imports("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: LossReduction = "mean",
) -> Value:
    builder.active().same_shape(target.shape, x.shape[:1] + x.shape[2:], "the targets and the samples")
    classes, axes = builder.cast(target, INT64), range(target.rank)
    ignored = None if ignore_index is None else builder.equal(classes, ignore_index)

    def unless_ignored(value: Value) -> Value:
        return value if ignored is None else builder.where(ignored, 0, value)

    classes = unless_ignored(classes)
    samples, *places = (builder.along(builder.iota(target.shape[axis]), axis, target.rank) for axis in axes)
    losses = -builder.widened(builder.gather(x, [samples, classes, *places]))
    weights = builder.full(target.shape, 1, losses.dtype)
    if weight is not None:
        weights = builder.gather(builder.widened(weight), classes)
        losses = losses * weights
    losses = unless_ignored(losses)
    if reduction != "none":
        losses = builder.reduce("add", losses, axes, keep=False)
    if reduction == "mean":
        losses = losses / builder.reduce("add", unless_ignored(weights), axes, keep=False)
    return builder.narrowed(losses, x.dtype)


@imports("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: LossReduction = "mean",
) -> list[Value]:
    logarithms = builder.softmax(builder.widened(scores), 1, logarithm=True)
    loss = negative_log_likelihood(logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return [builder.narrowed(result, scores.dtype) for result in (loss, logarithms)]


def _update_each(
    update: Callable[..., Sequence[Value]], rate: Value, tensors: Sequence[Value], kinds: int, norm_coefficient: float
) -> list[Value]:
    """Inputs and results are listed by kind. `update` takes the rate, a tensor, its gradient, and its histories."""
    count, left_over = divmod(len(tensors), kinds)
    if left_over or not count:
        raise ModelError(f"it takes {kinds} inputs for each tensor, and got {len(tensors)}")
    results = []
    for first in range(count):
        x, gradient, *histories = tensors[first::count]
        results.append(update(builder.cast(rate, x.dtype), x, gradient + x * norm_coefficient, *histories))
    return [value for kind in zip(*results, strict=True) for value in kind]


def _scalar(x: Value) -> Value:
    return builder.cast(builder.reshape(x, ()), FLOAT64)


@imports("Adagrad", domain=TRAINING)
def adagrad(
    rate: Value,
    step: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    def update(decayed: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
        squares = squares + gradient * gradient
        return [x - decayed * gradient / (builder.sqrt(squares) + epsilon), squares]

    return _update_each(update, _scalar(rate) / (_scalar(step) * decay_factor + 1), tensors, 3, norm_coefficient)


@imports("Adam", domain=TRAINING)
def adam(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float = 0.8999999761581421,
    beta: float = 0.9990000128746033,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def update(corrected: Value, x: Value, gradient: Value, velocity: Value, squares: Value) -> list[Value]:
        velocity = velocity * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        moved = x - corrected * velocity / (builder.sqrt(squares) + epsilon)
        return [moved * (1 - norm_coefficient_post), velocity, squares]

    step = _scalar(step)
    first, second = (1 - builder.elementwise("power", decay, step) for decay in (alpha, beta))
    correction = builder.where(step > 0, builder.sqrt(second) / first, 1)
    return _update_each(update, _scalar(rate) * correction, tensors, 4, norm_coefficient)


@imports("Momentum", domain=TRAINING)
def momentum(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> list[Value]:
    def update(rate: Value, x: Value, gradient: Value, velocity: Value) -> list[Value]:
        velocity = velocity * alpha + builder.where(_scalar(step) > 0, gradient * beta, gradient)
        return [x - rate * (gradient + velocity * alpha if mode == "nesterov" else velocity), velocity]

    return _update_each(update, _scalar(rate), tensors, 3, norm_coefficient)

"""How far a correct sum, product, extreme or order may lie from the reference's."""

import math

import numpy as np

from support.differential.balls import UndecidedError, distance, epsilon_of, tiny_of, unless
from tensorkiln.codegen.scalar.summation import LONGEST_PRODUCT_RUN, LONGEST_RUN
from tensorkiln.ir.types import FLOAT32, FLOAT64, is_float
from tensorkiln.ops.indexing import Resize, Scatter
from tensorkiln.ops.matmul import MatMul
from tensorkiln.ops.reduction import Cumulative
from tensorkiln.ops.windows import Conv, ConvTranspose, ConvWeightGradient

_HEADROOM = 2.0**-16  # a sum this near to overflow may overflow once its factors are regrouped
_WINOGRAD_CHANNELS, _WINOGRAD_GROWTH = 16, 4


def _finite_sizes(ball):
    """The magnitudes at the centre and at the far end. An exact infinity or NaN counts as zero."""
    size = np.nan_to_num(np.abs(ball.centre), posinf=0)
    return size, np.where(np.isinf(ball.radius), np.nan, size + ball.radius)


def _may_take_winograd(operator, weights):
    if not isinstance(operator, Conv | ConvTranspose) or max(operator.window.taps) == 1:
        return False
    if isinstance(operator, ConvTranspose):  # its phases are further columns
        return weights.value.shape[-2] >= _WINOGRAD_CHANNELS
    return max(operator.window.strides) == 1 and min(weights.value.shape[-2:]) >= _WINOGRAD_CHANNELS


def _sum_radius(operator, combine, balls, value):
    """The error of a sum is relative to the sum of its own terms' magnitudes, and grows as the root of their number.

    Like terms also drift, in proportion to their sum. Neither grows beyond the length of a run.
    """
    sizes, reaches = zip(*map(_finite_sizes, balls), strict=True)
    reach, is_odd = combine(*reaches), [~np.isfinite(ball.centre) for ball in balls]
    radius = 0.0 if all(ball.is_exact for ball in balls) else np.abs(reach - combine(*sizes))
    depth = combine(*(np.ones(size.shape) for size in sizes)).max(initial=0)
    run = depth if isinstance(operator, Cumulative | Scatter) else min(depth, LONGEST_PRODUCT_RUN + LONGEST_RUN)
    error = (8 + 2 * math.sqrt(run)) * reach * (_WINOGRAD_GROWTH if _may_take_winograd(operator, balls[-1]) else 1)
    drift = run / 4 * np.nan_to_num(np.abs(value.astype(FLOAT64)), posinf=0)
    radius = radius + epsilon_of(value.dtype) * np.maximum(error, drift) + (depth + 1) * tiny_of(value.dtype)
    undecided = reach > _HEADROOM * float(np.finfo(value.dtype).max)
    if isinstance(operator, Conv | ConvTranspose):  # a weight may meet the zeros of a padding, or skip them
        undecided |= is_odd[1].any(tuple(range(value.ndim - 1)))
    if isinstance(operator, Resize):
        undecided |= ~np.isfinite(value)
    elif isinstance(operator, MatMul | Conv | ConvWeightGradient) and any(
        mask.any() for mask in is_odd
    ):  # zero times infinity
        odd, zero = [mask * 1.0 for mask in is_odd], [ball.holds_zero * 1.0 for ball in balls]
        undecided |= combine(odd[0], zero[1]) + combine(zero[0], odd[1]) > 0
    return unless(undecided, radius)


def _product_radius(combine, balls, value):
    """A partial product may overflow or underflow in one order and not in another."""
    sizes, reaches = zip(*map(_finite_sizes, balls), strict=True)
    reach, limits = combine(*reaches), np.finfo(value.dtype)
    count = np.log2(combine(*(np.full(size.shape, 2.0) for size in sizes)))
    largest = combine(*(np.maximum(each, 1) for each in reaches))
    smallest = combine(*(np.where(each > 0, np.minimum(each, 1), 1) for each in reaches))
    radius = np.abs(reach - combine(*sizes)) + count * limits.eps * reach + limits.tiny * largest
    is_odd = ~np.isfinite(value) & (
        combine(*(np.where(ball.holds_zero, 0.0, 1.0) for ball in balls)) * smallest < limits.tiny
    )
    return unless(is_odd | (largest > limits.max / 2), radius)


def combined_radius(operator, balls, value):
    places = {Scatter: [0, 1], Resize: range(0, len(balls), 2)}.get(type(operator), range(len(balls)))
    if not all(ball.is_exact for place, ball in enumerate(balls) if place not in places):
        raise UndecidedError

    def combine(*arrays):
        given = dict(zip(places, arrays, strict=True))
        return np.asarray(operator.evaluate([given.get(place, x.value) for place, x in enumerate(balls)])[0], FLOAT64)

    data, combiner = (
        [balls[place] for place in places],
        getattr(operator, "combiner", getattr(operator, "combine", "add")),
    )
    if combiner == "replace":
        return combine(*(ball.radius for ball in data))
    if not is_float(value.dtype):
        if all(ball.is_exact for ball in data):
            return 0.0
        return unless(np.isnan(combine(*(np.where(ball.radius > 0, np.nan, 0) for ball in data))))
    if combiner == "add":
        return _sum_radius(operator, combine, data, value)
    if combiner == "multiply":
        return _product_radius(combine, data, value)
    low, high = (combine(*ends) for ends in zip(*(ball.ends for ball in data), strict=True))
    radius = np.maximum(distance(low, value), distance(high, value)) + np.where(value == 0, tiny_of(value.dtype), 0)
    return unless(np.isnan(combine(*(np.where(np.isinf(ball.radius), np.nan, 0) for ball in data))), radius)


def ranks_in_doubt(x, axis, sign):
    """For each rank of `sign * x`, the largest first, whether rounding may put another element there."""
    centre, radius = (np.moveaxis(each, axis, -1) for each in (sign * x.centre, x.radius))
    is_doubtful = np.isinf(radius) | (np.isnan(centre) & radius.any(-1, keepdims=True))
    order = np.argsort(-centre, kind="stable")
    low, high = (np.take_along_axis(end, order, -1) for end in (centre - radius, centre + radius))
    overlaps = np.minimum.accumulate(low, -1)[..., :-1] <= np.maximum.accumulate(high[..., ::-1], -1)[..., -2::-1]
    doubt = np.zeros(centre.shape, bool)
    doubt[..., :-1] |= overlaps
    doubt[..., 1:] |= overlaps
    return np.moveaxis((doubt & radius.any(-1, keepdims=True)) | is_doubtful.any(-1, keepdims=True), -1, axis)


def sorted_radii(operator, x, values):
    if x.is_exact:
        return [0.0, 0.0]
    low, high = (operator.evaluate([end])[0] for end in x.ends)
    centre = values[0].astype(FLOAT64)
    radius = np.maximum(distance(low, centre), distance(high, centre)) + (centre == 0) * tiny_of(FLOAT32)
    doubt = ranks_in_doubt(x, -1, 1 if operator.largest else -1)[..., : centre.shape[-1]]
    return [unless(np.isinf(x.radius).any(-1, keepdims=True), radius), unless(doubt)]

"""Holds the rules of differentiation to finite differences, both computed in float64."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from tensorkiln import builder
from tensorkiln.backends.reference import ReferenceBackend
from tensorkiln.ir import symbols
from tensorkiln.ir.cuts import copied
from tensorkiln.ir.types import FLOAT32, FLOAT64, TensorType, is_float
from tensorkiln.ops.elementwise import Cast
from tensorkiln.passes.differentiation import gradients
from tensorkiln.passes.differentiation.table import RULES

_STEP = 1e-6
_TOLERANCE = 1e-5  # a rule's constants are rounded to float32
_NOISE = 1e-14  # of a result, after all its roundings


def with_gradients(results, inputs):
    """The results, each element with a weight of its own, and then their sum's gradient for each float input."""
    weighted, total = [], builder.tensor(0, FLOAT64)
    for y in results:
        phases = builder.cast(builder.iota(symbols.product(y.shape)) * 37 % 101, y.dtype)
        weighted.append(y * builder.reshape(phases / 32 - 1.4, y.shape))
        total += builder.cast(builder.reduce("add", weighted[-1], range(y.rank), keep=False), FLOAT64)
    return [*weighted, *gradients(total, [x for x in inputs if is_float(x.dtype)])]


def name_of(key):
    return " ".join(filter(None, ("rule", key[0].__name__, key[1])))


@contextmanager
def counting_rules():
    counts = Counter()

    def counted(key, rule):
        return lambda step: counts.update([name_of(key)]) or rule(step)

    with mock.patch.dict(RULES, {key: counted(key, rule) for key, rule in RULES.items()}):
        yield counts


def _in_float64(graph):
    wide, twins = copied(list(graph), graph.inputs, graph.outputs)
    for value in twins.values():
        if value.dtype == FLOAT32:
            value.type = TensorType(FLOAT64, value.shape)
            value.constant = None if value.constant is None else value.constant.astype(FLOAT64)
    for node in wide:
        if isinstance(node.operator, Cast) and node.operator.dtype == FLOAT32:
            node.operator = replace(node.operator, dtype=FLOAT64)
    return wide


def check_slopes(graph, feeds):
    """Of a graph that ends `with_gradients`, along a random direction of each input. Counts how each came out.

    Nothing is decided at a kink or a jump. Results and slopes that are not finite are left out.
    """
    run, random = ReferenceBackend().compile(_in_float64(graph)).run, np.random.default_rng(0)
    feeds = [array.astype(FLOAT64) if is_float(array.dtype) else array for array in feeds]
    places, counts = [at for at, array in enumerate(feeds) if is_float(array.dtype)], Counter()

    def moved(at, change):
        results = run([np.asarray(x + change) if place == at else x for place, x in enumerate(feeds)])
        return np.concatenate(results[: -len(places)], axis=None)

    outputs = run(feeds)
    centre = np.concatenate(outputs[: -len(places)], axis=None)
    for at, gradient in zip(places, outputs[-len(places) :], strict=True):
        assert gradient.shape == feeds[at].shape
        is_finite = np.isfinite(gradient)
        direction = random.standard_normal(gradient.shape) * is_finite
        terms, above, below = (
            np.where(is_finite, gradient, 0) * direction,
            *(moved(at, sign * _STEP * direction) for sign in (1, -1)),
        )
        with np.errstate(all="ignore"):
            kept = np.isfinite(above - below + centre)
            slopes, bends = (above - below)[kept] / (2 * _STEP), (above + below - 2 * centre)[kept] / _STEP
            size = np.linalg.norm(terms) + np.linalg.norm(slopes)
            allowed = _TOLERANCE * size + _NOISE / _STEP * (1 + np.linalg.norm(centre[kept]))
            is_smooth = np.linalg.norm(bends) <= 100 * allowed and (kept == np.isfinite(centre)).all()
        if abs(terms.sum() - slopes.sum()) <= allowed < np.inf:
            counts["slopes agree" if terms.any() and is_finite.all() else "slopes zero or partly infinite"] += 1
        else:
            assert not is_smooth or not kept.all(), f"input {at} has the slope {terms.sum()}, not {slopes.sum()}"
            counts["slopes undecided"] += 1
    return counts

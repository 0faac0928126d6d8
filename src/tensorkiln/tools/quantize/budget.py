"""Finds the layers to leave in floats, with one compiled model in which inputs switch each layer's quantisation."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterator, Mapping

from tensorkiln.model.layers import Layer
from tensorkiln.model.model import Model
from tensorkiln.tools.quantize.boxes import Gauge
from tensorkiln.tools.quantize.measuring import Tally, answers, compare
from tensorkiln.tools.quantize.rewriting import Recipe
from tensorkiln.tools.quantize.samples import Samples

_TIGHTENING = 0.9
_MOST_TIGHTENINGS = 4


def sensitivities(
    recipe: Recipe, exact: Model, switched: Model, samples: Samples, gauge: Gauge | None
) -> dict[Layer, float]:
    """The output's error when one layer alone is quantised."""
    tallies = {layer: Tally(len(exact.outputs), gauge) for layer in recipe.layers}
    for name, feeds in samples.stream("Ranking the layers"):
        wanted = answers(exact, name, feeds)
        for layer, own in tallies.items():
            own.add(feeds, wanted, answers(switched, name, feeds | recipe.switches(set(recipe.layers) - {layer})))
    return {layer: own.error for layer, own in tallies.items()}


def candidates(
    recipe: Recipe,
    models: tuple[Model, Model],
    samples: Samples,
    gauge: Gauge | None,
    errors: Mapping[Layer, float],
    costs: Mapping[Layer, int],
    budget: float,
) -> Iterator[set[Layer]]:
    """Sets to keep, for the real model to confirm: each meets a tighter budget, and the last is every layer."""

    def error_keeping(kept: Collection[Layer]) -> float:
        return compare(*models, samples, f"Trying {len(kept)} layers in floats", gauge, recipe.switches(kept)).error

    for attempt in range(_MOST_TIGHTENINGS):
        yield _fewest(errors, costs, error_keeping, budget * _TIGHTENING**attempt)
    yield set(recipe.layers)


def _fewest(
    errors: Mapping[Layer, float],
    costs: Mapping[Layer, int],
    error_keeping: Callable[[Collection[Layer]], float],
    budget: float,
) -> set[Layer]:
    """Keeps those with most error for their cost, then gives back those that the budget has room for."""
    order = sorted(errors, key=lambda layer: -(errors[layer] ** 2) / max(costs[layer], 1))
    count = bisect.bisect_left(range(len(order)), True, key=lambda count: error_keeping(order[:count]) <= budget)
    kept = set(order[:count])
    error = error_keeping(kept)
    for layer in sorted(order[:count], key=errors.__getitem__):
        if error**2 + errors[layer] ** 2 <= budget**2 and (trial := error_keeping(kept - {layer})) <= budget:
            kept, error = kept - {layer}, trial
    return kept

"""Runs a network on a sample while it is being built, to learn which of a layer's inputs are large.

Rounding that spares those halves the error of 4-bit weights. A few hundred tokens of any mixed text are enough.
"""

from __future__ import annotations

import importlib.resources

import numpy as np

from tensorkiln.builder import Builder
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.interpreter import run_graph
from tensorkiln.ir.types import Array
from tensorkiln.passes.specialise import resolve_node

_FLOOR = 0.05  # of the median: a channel that the sample leaves quiet may not be so in other texts


def sample_text() -> str:
    return importlib.resources.files(__package__).joinpath("calibration.txt").read_text("utf-8")


class Calibration:
    def __init__(self) -> None:
        self.inputs: dict[Value, Array] = {}
        self._known: dict[Value, Array] = {}

    def importance(self, x: Value) -> Array:
        """Of each channel, from 0 to 1."""
        array = self._computed(x)
        squares = np.nan_to_num(np.square(array, dtype=float).reshape(-1, array.shape[-1]).mean(0), posinf=0)
        squares += _FLOOR * np.median(squares) + np.finfo(float).tiny
        return np.asarray(squares / squares.max())

    def keep_only(self, x: Value) -> None:
        """Others are computed again if they are needed."""
        self._known = {x: self._computed(x)}

    def _computed(self, x: Value) -> Array:
        for known in (x.constant, self.inputs.get(x), self._known.get(x)):
            if known is not None:
                return known
        node = x.producer
        assert node
        operands = [Value.of(self._computed(each)) for each in node.inputs]
        with Builder(graph := Graph()).active():
            results = resolve_node(node, operands)
        graph.set_outputs(list(results.values()))
        self._known.update(zip(results, run_graph(graph, [], {}), strict=True))
        return self._known[x]

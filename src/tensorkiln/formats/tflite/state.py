"""Variables are ordinary values inside a run. These nodes fetch them at its start and keep them at its end."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tensorkiln import compose
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.types import INT8, UnknownType
from tensorkiln.ops.unresolved import Unresolved

_MOST_ELEMENTS = 2**31


class Effect(Unresolved):
    """It is kept though nothing uses its results."""

    has_effect: ClassVar[bool] = True


def _add(graph: Graph, kind: type[Unresolved], build: Callable[..., Any], name: str, *inputs: Value) -> Value:
    operator = kind(f"the variable {name!r}", build, (True,) * len(inputs), {})
    return graph.insert(Node(operator, inputs, [UnknownType()])).output


def fetch(graph: Graph, name: str, declared: Tensor) -> Value:
    """A variable that nothing initialises starts as zero: for a variable tensor of int8, as its zero point."""

    def build() -> Value:
        if math.prod(declared.shape) > _MOST_ELEMENTS:
            raise ModelError(f"its shape is {declared.shape}")
        initial = np.zeros(declared.shape, declared.dtype) if declared.constant is None else declared.constant
        if declared.constant is None and declared.is_variable and declared.dtype == INT8 and declared.quantization:
            initial = initial + declared.quantization.zero_point
        return compose.builder().read_state(name, initial)

    return _add(graph, Unresolved, build, name)


def fetch_initialised(graph: Graph, name: str, initial: Value) -> Value:
    def build(value: Value) -> Value:
        if value.constant is None:
            raise UnsupportedError("a first value that is not a constant")
        return compose.builder().read_state(name, value.constant)

    return _add(graph, Unresolved, build, name, initial)


def keep(graph: Graph, name: str, fetched: Value, latest: Value) -> None:
    def build(_: Value, value: Value) -> Value:
        compose.builder().write_state(name, value)
        return value

    _add(graph, Effect, build, name, fetched, latest)

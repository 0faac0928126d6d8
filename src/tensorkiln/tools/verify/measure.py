"""How far one answer is from another, and how far it may be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.types import FLOAT64, Array, DType, TensorType, is_float, is_integer, is_narrow_float, value_range
from tensorkiln.ops.elementwise import Dequantize, Quantize

Arrays = Mapping[str, Array]

FLOAT_TOLERANCE, NARROW_TOLERANCE, COARSE_TOLERANCE = 1e-3, 2e-2, 5e-2
_SMALLEST_SCALE = 1e-30  # near the subnormals, floats have too few bits for a relative error
_LARGEST_ERROR = 1e300  # JSON has no infinity


@dataclass(frozen=True)
class Comparison:
    """`error` is None where no number says how far apart they are, and `detail` then says what differs."""

    name: str
    is_same: bool
    error: float | None
    steps: float | None = None
    detail: str = ""


@dataclass
class Measure:
    """The largest difference, over the largest expected magnitude or, for a quantised tensor, over its range."""

    tolerance: float
    is_quantised: bool = False
    """Then integers of up to 16 bits count as quantised; other integers must be equal."""
    is_coarse: bool = False
    """Whether the model computes with fewer bits than float32 has."""
    grids: dict[str, tuple[float, int]] = field(default_factory=dict)
    """For float tensors that were quantised: the step, and how many steps the range has."""

    @staticmethod
    def for_graph(graph: Graph, tolerance: float | None, precision: str) -> Measure:
        nodes = list(graph.walk())
        quantised = [node.inputs[2].dtype for node in nodes if isinstance(node.operator, Quantize)]
        types = [value.type for node in nodes for value in node.outputs]
        usual = FLOAT_TOLERANCE
        if quantised or any(isinstance(type, TensorType) and is_narrow_float(type.dtype) for type in types):
            usual = NARROW_TOLERANCE
        if precision != "f32" or any(dtype.itemsize == 1 for dtype in quantised):
            usual = COARSE_TOLERANCE
        return Measure(usual if tolerance is None else tolerance, bool(quantised), usual != FLOAT_TOLERANCE)

    def note_grid(self, name: str, value: Value) -> None:
        while (node := value.producer) and node.operator.moves_data and len(node.inputs) == 1:
            value = node.inputs[0]
        if node and isinstance(node.operator, Dequantize) and self.is_quantised:
            x, scale, _ = node.inputs
            if scale.constant is not None and scale.constant.size and x.dtype.itemsize <= 2:
                self.grids[name] = float(np.abs(scale.constant).max()), _step_count(x.dtype)

    def compare_all(self, got: Arrays, expected: Arrays) -> list[Comparison]:
        return [
            self.compare(name, got[name], expected[name])
            if name in got and name in expected
            else Comparison(name, False, None, detail="it is not expected" if name in got else "it is missing")
            for name in {**got, **expected}
        ]

    def compare(self, name: str, got: Array, expected: Array) -> Comparison:
        if got.shape != expected.shape:
            return Comparison(name, False, None, detail=f"its shape is {got.shape}, not {expected.shape}")
        has_steps = self.is_quantised and is_integer(got.dtype) and got.dtype.itemsize <= 2
        is_text = got.dtype.kind in "OSU" or expected.dtype.kind in "OSU"
        if is_text or not (has_steps or _is_inexact(got)):
            count = np.count_nonzero(got.astype(object) != expected.astype(object) if is_text else got != expected)
            detail = f"{count:,} of {got.size:,} elements differ" if count else ""
            return Comparison(name, not count, None if count else 0.0, detail=detail)

        grid = (1.0, _step_count(got.dtype)) if has_steps else self.grids.get(name)
        return self._compare_numbers(name, _widened(got), _widened(expected), grid)

    def _compare_numbers(self, name: str, got: Array, expected: Array, grid: tuple[float, int] | None) -> Comparison:
        finite = np.isfinite(got) & np.isfinite(expected)
        if count := np.count_nonzero(~(finite | (got == expected) | (np.isnan(got) & np.isnan(expected)))):
            detail = f"{count:,} of {got.size:,} elements differ by a NaN or an infinity"
            return Comparison(name, False, None, detail=detail)
        got, expected = got[finite], expected[finite]
        largest = float(np.abs(got / 2 - expected / 2).max(initial=0))  # halves cannot overflow
        scale = abs(grid[0] * grid[1]) if grid else float(np.abs(expected).max(initial=0))
        error = min(largest / (max(scale, _SMALLEST_SCALE) if scale else 1) * 2, _LARGEST_ERROR)
        steps = round(error * grid[1], 2) if grid else None
        return Comparison(name, error <= self.tolerance, error, steps)


def differing(comparisons: Iterable[Comparison]) -> list[Comparison]:
    return [each for each in comparisons if not each.is_same]


def flattened(name: str, result: Any) -> dict[str, Array]:
    """With the names that `tensorkiln run` gives to the parts of sequences and maps."""
    if not isinstance(result, list | dict | None):
        return {name: np.asarray(result)}
    items: list[Any] = [result] if isinstance(result, dict) else result or []
    if items and isinstance(items[0], dict):
        return {f"{name}[{key}]": np.array([item[key] for item in items]) for key in items[0]}
    return {f"{name}[{position}]": item for position, item in enumerate(items)}


def non_finite_kinds(array: Any) -> list[str]:
    if not isinstance(array, np.ndarray) or not _is_inexact(array) or np.isfinite(array).all():
        return []
    return [kind for kind, test in (("nan", np.isnan), ("infinity", np.isinf)) if test(array).any()]


def _is_inexact(array: Array) -> bool:
    return array.dtype.kind == "c" or (array.dtype.kind not in "SU" and is_float(array.dtype))


def _widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else FLOAT64)


def _step_count(dtype: DType) -> int:
    lowest, highest = value_range(dtype)
    return int(highest - lowest)

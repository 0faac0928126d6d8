"""A model's outputs, of whatever kind, as arrays by name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import Error, InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import Array


def stacked(runs: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """The outputs of several runs get a new first axis."""
    try:
        return runs[0] if len(runs) == 1 else {name: np.stack([each[name] for each in runs]) for name in runs[0]}
    except (KeyError, ValueError):
        raise InputError("the outputs' shapes differ between the sound's windows: give a shorter sound") from None


def flattened(results: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Array]:
    """A sequence becomes its elements, `name[0]`, `name[1]` and so on; an empty optional becomes nothing."""
    arrays = {name: result for name, result in results.items() if not isinstance(result, list | dict | None)}
    for name, port in {port.name: port for port in ports}.items():
        for position, element in _elements(results[name], port):
            if arrays.setdefault(f"{name}[{position}]", element) is not element:
                raise Error(f"an element of the sequence {name!r} and another output are both '{name}[{position}]'")
    return arrays


def _elements(result: Any, port: Port) -> Iterable[tuple[Any, Array]]:
    """Maps give an array for each key, with an element for each map."""
    maps: list[Any] = [result] if isinstance(result, dict) else result if isinstance(result, list) else []
    if not maps or not isinstance(maps[0], dict):
        return enumerate(maps)
    return [(key, np.array([item[key] for item in maps], port.dtype)) for key in maps[0]]

"""What the user has asked for."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sized
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from tensorkiln.backends import Backend
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.model.loading import choose_backend
from tensorkiln.model.preprocessing.options import Preprocessing

Progress: TypeAlias = Callable[[str, int, int], None]

READING = ("shapes", "outputs", "signature", "operators", "inputs")
PREPARING = ("preprocessing", *(field.name for field in fields(Preprocessing)))
EMBEDDING = ("weights", "pooling")
COMPILING = ("backend", "threads", "target", "device")
_RANGES = {
    "augmentations": (0, 64),
    "epochs": (1, 10**6),
    "batch_size": (1, 4096),
    "seed": (0, 2**63),
    "layers": (0, 10**6),
}


@dataclass(frozen=True)
class Settings:
    layers: int | str
    tensor: str | None
    holdout: float
    augmentations: int
    flip: bool
    epochs: int
    batch_size: int
    learning_rate: float | None
    seed: int
    size: int | tuple[int, int] | None
    progress: Progress
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if unknown := sorted(self.options.keys() - {*READING, *PREPARING, *EMBEDDING, *COMPILING}):
            raise TypeError(f"there is no option {unknown[0]!r}")
        for name, (least, most) in _RANGES.items():
            given = getattr(self, name)
            is_within = isinstance(given, numbers.Integral) and least <= int(given) <= most
            if not is_within and (name, given) != ("layers", "all"):
                other = ", or 'all'" * (name == "layers")
                raise InputError(f"{name}={given!r}: it must be a whole number from {least} to {most:,}{other}")
        for name, limit in (("holdout", 1.0), ("learning_rate", math.inf)):
            is_within = isinstance(given := getattr(self, name), numbers.Real) and 0 < float(given) < limit
            if not is_within and (name, given) != ("learning_rate", None):
                raise InputError(f"{name}={given!r}: it must be above 0 and below {limit:g}")

    def backend(self) -> Backend:
        name, threads, target, device = map(self.options.get, COMPILING)
        return choose_backend(name or "cpu", threads, "f32", target, device)

    def chosen(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in names and value is not None}

    def refuse_all_but(self, names: Collection[str], noun: str) -> None:
        """What does not apply to a kind of examples is not ignored."""
        own = {"layers": self.layers, "tensor": self.tensor, "flip": self.flip, "size": self.size}
        for name, value in (own | dict(self.options)).items():
            is_unset = value is None or (isinstance(value, Sized) and not len(value)) or (name in own and not value)
            if not is_unset and name not in (*names, *COMPILING):
                raise UnsupportedError(f"the option {name!r} does not apply to {noun}")

"""A task's model, opened as far as the compile cache needs: nothing is built yet."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from tensorkiln.backends import Backend
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.source import Source
from tensorkiln.ir.program import Program
from tensorkiln.model.stores import cached
from tensorkiln.model.variants import Variants
from tensorkiln.storage.cache import Cache

WEIGHT_FORMATS = {"f32": None, "int8": "q8_0"}


class Described(Protocol):
    def to_metadata(self) -> dict[str, str]: ...


Description = TypeVar("Description", bound=Described, covariant=True)


@dataclass(frozen=True)
class Opened(Generic[Description]):
    description: Description
    read: Callable[[], Program]
    sources: Sequence[Source]
    recipe: object = None
    """What else the program depends on."""

    def save(self, path: str | os.PathLike[str]) -> None:
        from tensorkiln.model.saving import save_program

        program = self.read()
        save_program(replace(program, metadata={**program.metadata, **self.description.to_metadata()}), path)

    def compile(self, backend: Backend, use: object, fit: Callable[[Program], Program] = lambda same: same) -> Variants:
        """`use` tells what `fit` makes of the program from whatever else is cached for it."""
        cache, (first, *others) = Cache.from_environment(), self.sources
        options = use, self.recipe, [source.digest(None, cache) for source in others]
        variants = Variants(lambda: fit(self.read()), backend.caching_kernels(), cached(first, options, backend))
        variants.forget_program()
        return variants


def weight_format(weights: str | None, formats: Mapping[str, str | None] = WEIGHT_FORMATS) -> str | None:
    if weights not in (None, *formats):
        raise UnsupportedError(f"weights={weights!r}: it must be one of {', '.join(map(repr, formats))}")
    return formats[weights or "f32"]


def keep_weights(name: str, weights: str | None) -> None:
    if weights is not None:
        raise UnsupportedError(
            f"weights={weights!r} applies to float checkpoints: {name} keeps the weights that it has"
        )

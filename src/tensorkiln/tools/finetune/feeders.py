"""What pictures and arrays have in common."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tensorkiln.ir.program import Program
from tensorkiln.ir.types import Array
from tensorkiln.tools.finetune.examples import HELD_OUT, Example, Sorted
from tensorkiln.tools.finetune.settings import Settings


class Feeder(ABC):
    """Turns examples into a model's inputs."""

    program: Program
    """Its metadata tells how that is done."""
    copies = 1
    """Of each example that is learnt."""

    @abstractmethod
    def digest(self, example: Example) -> bytes:
        """Raises InputError for one that cannot be read."""

    @abstractmethod
    def feeds(self, example: Example, random: np.random.Generator) -> Iterator[list[Array]]:
        """As it is, and then each of the other copies."""

    @abstractmethod
    def answer(self, saved: Path, examples: Sequence[Example]) -> Array:
        """The probabilities that a result gives."""

    def all_feeds(self, data: Sorted, settings: Settings, activity: str) -> Iterator[tuple[int, int, list[Array]]]:
        """Of those that are learnt, with the numbers of the example and of its copy. Every call gives the same."""
        for number, (example, fold) in enumerate(zip(data.examples, data.folds, strict=True)):
            settings.progress(activity, number, len(data.examples))
            feeds = self.feeds(example, np.random.default_rng([settings.seed, number]))
            for copy, arrays in enumerate(itertools.islice(feeds, 0 if fold == HELD_OUT else self.copies)):
                yield number, copy, arrays

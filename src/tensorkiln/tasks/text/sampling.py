"""Chooses the next token. A token may take a millisecond, so the vocabulary is not sorted where that can be helped."""

from __future__ import annotations

import math
import numbers
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, ModelError
from tensorkiln.ir.types import Array

_GROUPS = 1024
_FIRST_CANDIDATES = 64
_COLDEST = 1e-6  # below it, quotients could overflow, and the likeliest token wins in any case
_BANNED = -1e9  # finite, so that a grammar which allows nothing else still gets its token
_BOUNDS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


def check_count(name: str, count: object, least: int, most: float = math.inf) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not least <= int(count) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} is {count!r:.80}: it must be an integer {bounds}")


@dataclass(frozen=True)
class Sampling:
    """The steps apply as in transformers: biases and penalties, the temperature, top-k, top-p, then min-p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_count("top_k", self.top_k, 0)
        for name, bounds in _BOUNDS.items():
            _check_number(name, getattr(self, name), *bounds)


def _check_number(name: str, value: object, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise InputError(f"{name} is {value!r:.80}: it must be a number from {least} to {most}")


def read_biases(biases: Mapping[Any, Any], vocabulary: int) -> dict[int, float]:
    """JSON has the tokens' numbers as strings. A bias of -100 bans its token."""
    if not isinstance(biases, Mapping):
        raise InputError(f"logit_bias is {biases!r:.80}: it must map the numbers of tokens to numbers")
    for token, bias in biases.items():
        if not re.fullmatch(r"[0-9]{1,9}", str(token)) or int(token) >= vocabulary:
            raise InputError(f"logit_bias names the token {token!r:.80}: their numbers are below {vocabulary}")
        _check_number(f"the logit_bias of token {token}", bias, -100, 100)
    return {int(token): _BANNED if bias == -100 else bias for token, bias in biases.items()}


def seed_for(seed: int | None, choice: int) -> int | None:
    """Of one of several replies. It is hashed, as Python's generator gives 3 and 3 + 2**33 the same numbers."""
    return random.Random(f"{int(seed) % 2**64} {choice}").getrandbits(64) if choice and seed is not None else seed


def log_probabilities(logits: Array) -> Array:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum(dtype=float)), logits.dtype)


class Sampler:
    def __init__(
        self, sampling: Sampling, seed: int | None, prompt: Sequence[int], biases: Mapping[int, float] | None = None
    ) -> None:
        self._sampling, self._random = sampling, random.Random(None if seed is None else int(seed) % 2**64)
        self._seen = np.unique(prompt) if sampling.repetition_penalty != 1 else None
        self._biases, self._chosen = dict(biases or {}), set[int]()

    def choose(self, logits: Array, banned: Array | None = None) -> int:
        """Overwrites the logits."""
        if (seen := self._seen) is not None:
            repeated, penalty = logits[seen], self._sampling.repetition_penalty
            logits[seen] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
        if self._biases:
            logits[list(self._biases)] += list(self._biases.values())
        if banned is not None:
            np.putmask(logits, banned, -np.inf)
        token = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(highest := logits.item(token)):
            raise ModelError(f"the model computes a logit of {highest}: its weights may be damaged")
        if self._sampling.temperature >= _COLDEST:
            token = self._sample(logits, highest)
        if seen is not None and token not in seen:
            self._seen = np.append(seen, token)
        if penalty := self._sampling.frequency_penalty + self._sampling.presence_penalty * (token not in self._chosen):
            self._biases[token] = self._biases.get(token, 0) - penalty
        self._chosen.add(token)
        return token

    def _weights(self, logits: Array, highest: float) -> Array:
        logits -= highest
        logits *= 1 / self._sampling.temperature
        np.exp(logits, out=logits)
        return logits

    def _sample(self, logits: Array, highest: float) -> int:
        top_k, top_p, min_p = self._sampling.top_k, self._sampling.top_p, self._sampling.min_p
        if top_k:
            tokens = largest(logits, top_k)
            weights = self._weights(logits[tokens], highest)
            sums = weights.cumsum(dtype=float)
            return int(tokens[self._draw(sums, min(top_p * sums[-1], sums[(weights >= min_p).sum() - 1]))])
        weights = self._weights(logits, highest)
        if min_p:
            [tokens] = (weights >= min_p).nonzero()
            sums = weights[tokens := tokens[(-weights[tokens]).argsort(kind="stable")]].cumsum(dtype=float)
            return int(tokens[self._draw(sums, min(top_p * weights.sum(dtype=float), sums[-1]))])
        totals = np.add.reduceat(weights, np.arange(0, len(weights), _GROUPS)).cumsum(dtype=float)
        if top_p == 1:
            start = _GROUPS * self._draw(totals, totals[-1])
            sums = weights[start : start + _GROUPS].cumsum(dtype=float)
            return start + self._draw(sums, sums[-1])
        count, mass = _FIRST_CANDIDATES, top_p * totals[-1]
        while True:
            tokens = largest(weights, count)
            sums = weights[tokens].cumsum(dtype=float)
            if sums[-1] >= mass or count >= len(weights):
                return int(tokens[self._draw(sums, min(mass, sums[-1]))])
            count *= 8

    def _draw(self, sums: Array, mass: float) -> int:
        """A position among the fewest first ones whose running sum reaches `mass`."""
        return int(sums.searchsorted((1 - self._random.random()) * sums[sums.searchsorted(mass)]))


def largest(values: Array, count: int) -> Array:
    """Their positions, in descending order of value. The `count`-th largest of the groups' maxima bounds them.

    Those that are banned are left out.
    """
    if count <= _GROUPS <= len(values):
        maxima = values[: len(values) - len(values) % _GROUPS].reshape(-1, _GROUPS).max(0)
    else:
        maxima = values.copy()
    maxima.partition(place := max(len(maxima) - count, 0))
    [candidates] = (values >= max(maxima[place], np.finfo(values.dtype).min)).nonzero()
    return np.asarray(candidates[(-values[candidates]).argsort(kind="stable")[:count]])

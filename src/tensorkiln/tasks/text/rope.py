"""The frequencies of a rotary position embedding, from its parameters as transformers names them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.system.documents import typed, without_nulls

_Positive = Annotated[float, Meta(gt=0)]
_IDLE_PARAMETERS = {"type", "finetuned"}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """In radians a position, for each pair."""
    magnitude: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    """LongRoPE's, for all the positions of a text of more than `long_after` tokens."""
    long_after: int = 0


class _Parameters(Struct):
    rope_theta: Annotated[float, Meta(gt=1)]
    original_max_position_embeddings: Annotated[int, Meta(ge=2)]
    rope_type: str = "default"
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None
    attention_factor: _Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: float = 0.0
    beta_slow: float = 0.0
    truncate: bool = True
    short_factor: list[_Positive] | None = None
    long_factor: list[_Positive] | None = None
    divisors: list[_Positive] | None = None
    """Of the frequencies: GGUF files have Llama 3's scaling so."""

    def required(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise KeyError(name)
        return value


def _floats(frequencies: Array) -> tuple[float, ...]:
    if not frequencies.max() < np.finfo(FLOAT32).max:
        raise ValueError(f"RoPE's factors give the frequency {frequencies.max()}")
    return tuple(frequencies.astype(FLOAT32).tolist())


def _blended(plain: Array, kept: Array | float, factor: float) -> tuple[float, ...]:
    return _floats(plain * (kept + (1 - kept) / factor))


def _divided(plain: Array, divisors: list[float]) -> tuple[float, ...]:
    if len(divisors) != len(plain):
        raise ValueError(f"RoPE has {len(divisors)} factors for {len(plain)} frequencies")
    return _floats(plain / divisors)


def _llama3(given: _Parameters, plain: Array, stretch: float) -> Rope:
    """Waves that turned often within the first context are kept, and slow ones stretched."""
    turns = given.original_max_position_embeddings * plain / math.tau
    kept = np.interp(turns, [given.required("low_freq_factor"), given.required("high_freq_factor")], [0, 1])
    return Rope(_blended(plain, kept, given.required("factor")))


def _yarn(given: _Parameters, plain: Array, stretch: float) -> Rope:
    factor, first_context = given.factor or stretch, given.original_max_position_embeddings
    low, high = (
        len(plain) * math.log(first_context / (turns * math.tau), given.rope_theta)
        for turns in (given.beta_fast or 32, given.beta_slow or 1)
    )
    low, high = (math.floor(low), math.ceil(high)) if given.truncate else (low, high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    kept = 1 - np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    weights = (given.mscale, given.mscale_all_dim) if given.mscale and given.mscale_all_dim else (1, 0)
    above, below = (1 + 0.1 * weight * math.log(max(factor, 1)) for weight in weights)
    return Rope(_blended(plain, kept, factor), given.attention_factor or above / below)


def _longrope(given: _Parameters, plain: Array, stretch: float) -> Rope:
    first_context = given.original_max_position_embeddings
    magnitude = given.attention_factor or math.sqrt(1 + math.log(max(given.factor or stretch, 1), first_context))
    short, long = (_divided(plain, given.required(name)) for name in ("short_factor", "long_factor"))
    return Rope(short, magnitude, long, first_context)


_SCALINGS: dict[str, Callable[[_Parameters, Array, float], Rope]] = {
    "default": lambda given, plain, stretch: Rope(_floats(plain)),
    "linear": lambda given, plain, stretch: Rope(_blended(plain, 0, given.required("factor"))),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def read_rope(parameters: Mapping[str, Any], head_size: int, context: int, *, may_be_partial: bool = False) -> Rope:
    if nested := [name for name, content in parameters.items() if isinstance(content, dict)]:
        raise UnsupportedError(f"RoPE parameters for each kind of layer ({', '.join(nested)}) are not supported")
    defaults = {"rope_type": parameters.get("type") or "default", "original_max_position_embeddings": context}
    given = typed(defaults | (parameters := without_nulls(dict(parameters))), _Parameters)
    if given.rope_type not in _SCALINGS:
        raise UnsupportedError(f"the RoPE scaling {given.rope_type!r} is not one of {', '.join(_SCALINGS)}")
    if unknown := sorted(parameters.keys() - _IDLE_PARAMETERS - set(given.__struct_fields__)):
        raise UnsupportedError(f"the RoPE parameter {unknown[0]!r} is not supported")
    if (part := given.partial_rotary_factor) != 1 and not may_be_partial:
        raise UnsupportedError(f"this family has no RoPE on a part of each head (partial_rotary_factor {part})")
    size = int(head_size * part + 1e-6)
    if not size or size % 2:
        raise ValueError(f"RoPE cannot turn {size} elements of a head")
    exponents = np.arange(0, size, 2, dtype=FLOAT32) / FLOAT32.type(size)  # rounded as when the models were trained
    plain = 1 / (given.rope_theta ** exponents.astype(float)).astype(FLOAT32).astype(float)
    plain = np.array(_divided(plain, given.divisors)) if given.divisors else plain
    return _SCALINGS[given.rope_type](given, plain, context / given.original_max_position_embeddings)

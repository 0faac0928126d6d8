"""Random tensors, from a hash of each element's position and of a key that changes with every draw."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import builder
from tensorkiln.builder.loops import Step
from tensorkiln.composites.reductions import cumulative
from tensorkiln.errors import ModelError
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.program import ENTROPY_STATE, fresh_entropy
from tensorkiln.ir.symbols import Shape, Size
from tensorkiln.ir.types import FLOAT32, FLOAT64, INT32, INT64, UINT32, DType, is_float

_GOLDEN_RATIO = 0x9E3779B9  # in 32 bits; it is odd, so a counter that steps by it visits every value
_SEED_MODULUS = 2**53 - 111  # a prime that float64 holds exactly


def _scrambled(x: Value) -> Value:
    """A permutation of uint32 in which every bit affects every other, with MurmurHash3's constants."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def _run_counter(*, seeded: bool) -> Value:
    """Two words that advance once a run. Entropy lives here, so that the graph is the same in every process."""
    root = builder.active().root
    name = "random.seeded" if seeded else ENTROPY_STATE
    initial = np.array([1, 2], UINT32) if seeded else fresh_entropy()
    if name not in root.states:
        counter = root.read_state(name, initial)
        with root.active():
            root.write_state(name, counter + _GOLDEN_RATIO)
    return root.read_state(name, initial)


def _random_words(shape: Shape, seed: float | None) -> Value:
    active = builder.active()
    active.root.random_streams += 1
    seed_words = np.array([seed or 0], FLOAT64).view(UINT32).tolist()
    key = _scrambled(_run_counter(seeded=seed is not None))
    for word in (*seed_words, active.root.random_streams, *active.loop_indices):
        key = _scrambled(key + builder.tensor(word, UINT32))
    positions = builder.reshape(builder.cast(builder.iota(symbols.product(shape)), UINT32), shape)
    return _scrambled(_scrambled(positions + builder.pick(key, 0, 0)) ^ builder.pick(key, 0, 1))


def fractions(shape: Shape, dtype: DType, seed: float | None) -> Value:
    """Uniform in [0, 1): float64 for that type, and float32 for every other float."""
    if not is_float(dtype):
        raise ModelError(f"expected a type of floats, not {dtype}")

    def whole(bits: int, wide: DType) -> Value:
        return builder.cast(builder.bitcast(_random_words(shape, seed) >> (32 - bits), INT32), wide)

    if dtype == FLOAT64:
        return (whole(26, FLOAT64) * 2.0**27 + whole(27, FLOAT64)) * 2.0**-53
    return whole(24, FLOAT32) * 2.0**-24


def uniform(shape: Shape, dtype: DType, low: float, high: float, seed: float | None) -> Value:
    numbers = builder.cast(fractions(shape, dtype, seed) * (high - low) + low, dtype)
    if low >= high:
        return numbers
    return builder.minimum(numbers, np.nextafter(np.array(high, dtype), np.array(low, dtype)))  # rounding may reach it


def normal(shape: Shape, dtype: DType, mean: float, deviation: float, seed: float | None) -> Value:
    """By the Box-Muller transform."""
    radius = builder.sqrt(builder.log(1 - fractions(shape, dtype, seed)) * -2)
    cosine = builder.elementwise("cos", fractions(shape, dtype, seed) * math.tau)
    return builder.narrowed(radius * cosine * deviation + mean, dtype)


def bernoulli(probabilities: Value, seed: float | None) -> Value:
    return fractions(probabilities.shape, probabilities.dtype, seed) < builder.widened(probabilities)


def multinomial(logits: Value, count: Size, seed: float | None) -> Value:
    """`count` int64 classes for each row of unnormalised log-probabilities."""
    if logits.rank != 2:
        raise ModelError(f"{logits.type} is not a matrix")
    batch, classes = logits.shape
    builder.require(symbols.less(0, classes), "there are no classes to draw from")
    totals = cumulative("add", builder.softmax(builder.cast(logits, FLOAT64), 1), 1)
    targets = fractions((batch, count), FLOAT64, seed) * builder.narrow(totals, 1, classes - 1, 1)
    rows, bits = builder.along(builder.iota(batch), 0, 2), symbols.upper_bound(classes).bit_length()

    def bisect(index: Size, carried: list[Value]) -> Step:
        """Settles one bit of the number of totals that the target has reached, from the highest."""
        [found] = carried
        candidate = builder.minimum(found + (builder.tensor(1 << bits, INT64) >> (index + 1)), classes - 1)
        return None, [builder.where(builder.gather(totals, [rows, candidate - 1]) <= targets, candidate, found)], []

    return builder.loop(bits, [builder.full((batch, count), 0, INT64)], bisect)[0]


def combined_seed(seed: int, seed2: int) -> float | None:
    """Two zeros ask for no seed."""
    return float(((seed << 64) + seed2) % _SEED_MODULUS) if seed or seed2 else None

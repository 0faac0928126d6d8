"""StableHLO's random bits, which are a function of a key and a counter: Salmon and others' Threefry and Philox."""

import math
from typing import Literal

from tensorkiln import builder
from tensorkiln.errors import ModelError
from tensorkiln.formats.tflite.operators.casts import declared_dtype
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import UINT32, UINT64

_ROTATIONS, _PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def _halves(x: Value) -> list[Value]:
    return [builder.cast(x & 0xFFFFFFFF, UINT32), builder.cast(x >> 32, UINT32)]


def _threefry(key: list[Value], counter: list[Value]) -> list[Value]:
    schedule, (a, b) = [*key, key[0] ^ key[1] ^ _PARITY], (word + part for word, part in zip(counter, key, strict=True))
    for group in range(5):
        for turn in _ROTATIONS[group % 2]:
            a = a + b
            b = ((b << turn) | (b >> (32 - turn))) ^ a
        a, b = a + schedule[(group + 1) % 3], b + schedule[(group + 2) % 3] + (group + 1)
    return [a, b]


def _philox(key: list[Value], words: list[Value]) -> list[Value]:
    for _ in range(10):
        first, second = (_halves(builder.cast(x, UINT64) * m) for x, m in zip(words[::2], _MULTIPLIERS, strict=True))
        words = [second[1] ^ words[1] ^ key[0], second[0], first[1] ^ words[3] ^ key[1], first[0]]
        key = [part + step for part, step in zip(key, _KEY_STEPS, strict=True)]
    return words


@imports("STABLEHLO_RNG_BIT_GENERATOR", raw=True)
def random_bits(
    state: Value, *, algorithm: Literal["DEFAULT", "PHILOX", "THREEFRY"] = "DEFAULT", output_tensors: tuple[Tensor, ...]
) -> list[Value]:
    """The state is the key and the counter, and for Philox perhaps the counter's upper half, which is else the key."""
    result, [length] = output_tensors[1], builder.fixed(state.shape)
    dtype = declared_dtype(result)
    if state.dtype != UINT64 or length not in (2, 3) or dtype.itemsize < 4:
        raise ModelError(f"{state.type} is not the state of a generator of {dtype}")
    key, counter, *upper = (builder.pick(state, 0, place) for place in range(length))
    count, width = math.prod(result.shape), 2 if algorithm == "THREEFRY" else 4
    turns = -(-count * dtype.itemsize // (4 * width))
    counters = _halves(builder.cast(builder.iota(turns), UINT64) + counter)
    if algorithm == "THREEFRY":
        words = _threefry(_halves(key), counters)
    else:
        words = _philox(_halves(key), [*counters, *_halves((*upper, key)[0])])
    if dtype.itemsize == 8:
        words = [
            builder.cast(low, UINT64) | builder.cast(high, UINT64) << 32
            for low, high in zip(words[::2], words[1::2], strict=True)
        ]
    bits = builder.narrow(builder.reshape(builder.stack(words, 1), (turns * len(words),)), 0, 0, count)
    return [
        builder.stack([key, counter + turns, *upper], 0),
        builder.reshape(builder.bitcast(bits, dtype), result.shape),
    ]

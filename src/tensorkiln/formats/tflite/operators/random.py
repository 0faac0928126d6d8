"""Random tensors. A seed makes them repeatable, but they are not LiteRT's numbers."""

from tensorkiln import builder
from tensorkiln.composites import random
from tensorkiln.composites.slicing import extents
from tensorkiln.formats.tflite.operators.casts import declared_dtype
from tensorkiln.formats.tflite.operators.convolutions import require_real
from tensorkiln.formats.tflite.table import imports
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir.graph import Value


@imports("RANDOM_UNIFORM")
def uniform(shape: Value, *, seed: int = 0, seed2: int = 0, output_tensors: tuple[Tensor, ...]) -> Value:
    return random.uniform(extents(shape), declared_dtype(output_tensors[0]), 0, 1, random.combined_seed(seed, seed2))


@imports("RANDOM_STANDARD_NORMAL")
def normal(shape: Value, *, seed: int = 0, seed2: int = 0, output_tensors: tuple[Tensor, ...]) -> Value:
    return random.normal(extents(shape), declared_dtype(output_tensors[0]), 0, 1, random.combined_seed(seed, seed2))


@imports("MULTINOMIAL")
def multinomial(
    logits: Value, count: Value, *, seed: int = 0, seed2: int = 0, output_tensors: tuple[Tensor, ...]
) -> Value:
    require_real(logits)
    [draws] = extents(count, 1)
    return builder.cast(
        random.multinomial(logits, draws, random.combined_seed(seed, seed2)), declared_dtype(output_tensors[0])
    )

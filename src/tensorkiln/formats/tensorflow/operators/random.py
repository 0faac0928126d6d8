"""Random tensors. A seed makes them repeatable, but they are not TensorFlow's numbers."""

from tensorkiln import builder
from tensorkiln.composites import random
from tensorkiln.composites.slicing import extents
from tensorkiln.formats.tensorflow.dtypes import dtype_of
from tensorkiln.formats.tensorflow.table import imports
from tensorkiln.ir.graph import Value


@imports("RandomUniform")
def uniform(shape: Value, *, dtype: str, seed: int = 0, seed2: int = 0) -> Value:
    return random.uniform(extents(shape), dtype_of(dtype), 0, 1, random.combined_seed(seed, seed2))


@imports("RandomStandardNormal")
def normal(shape: Value, *, dtype: str, seed: int = 0, seed2: int = 0) -> Value:
    return random.normal(extents(shape), dtype_of(dtype), 0, 1, random.combined_seed(seed, seed2))


@imports("Multinomial")
def multinomial(logits: Value, count: Value, *, seed: int = 0, seed2: int = 0, output_dtype: str = "int64") -> Value:
    [draws] = extents(count, 1)
    return builder.cast(random.multinomial(logits, draws, random.combined_seed(seed, seed2)), dtype_of(output_dtype))

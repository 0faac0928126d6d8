"""Moving blocks of an image into its channels or its batch, and back."""

from tensorkiln.composites import batch_blocks, windows
from tensorkiln.errors import ModelError
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir.graph import Value


def _image(x: Value, block_size: int) -> Value:
    if x.rank != 4 or block_size < 1:
        raise ModelError(f"{x.type} has no blocks of size {block_size}")
    return x


@imports("SPACE_TO_DEPTH")
def space_to_depth(x: Value, *, block_size: int) -> Value:
    return windows.space_to_depth(_image(x, block_size), block_size)


@imports("DEPTH_TO_SPACE")
def depth_to_space(x: Value, *, block_size: int) -> Value:
    return windows.depth_to_space(_image(x, block_size), block_size)


imports("SPACE_TO_BATCH_ND")(batch_blocks.space_to_batch)


imports("BATCH_TO_SPACE_ND")(batch_blocks.batch_to_space)

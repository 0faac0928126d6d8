"""Random weights in GGML's formats."""

import numpy as np

from support.graphs import random_array
from tensorkiln.ops.ggml import LAYOUTS

DEPTH = 512


def random_blocks(generator, format, *rows):
    layout = LAYOUTS[format]
    blocks = random_array(generator, (*rows, DEPTH // layout.elements, layout.size), np.uint8)
    largest = np.abs(np.array(layout.levels or 2**layout.codes.width)).max() * (32 if layout.group_scales else 1)
    for place in {layout.scale, layout.offset} - {None}:
        blocks[..., place : place + 2] = np.float16(generator.normal(0, 1 / largest, (*blocks.shape[:-1], 1))).view(
            np.uint8
        )
    return blocks.reshape(*rows, -1)

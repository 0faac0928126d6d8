"""`tensorkiln demo`."""

from importlib import resources

import numpy as np

import tensorkiln
from tensorkiln.cli.options import BackendName
from tensorkiln.cli.terminal import progress, show
from tensorkiln.ir.types import Array

_SHADES = " .+#"
_SIDE = 8
_DIGITS_A_LINE = 5
_DRAWINGS = """
|  .##.  |   +#.  |  +##.  | .###+  |   .#.  | .####+ |   +#+  | .#####.|  +##+  |  +##+  |
|  #++#  |  .##+  | .#.+#  | .+ .#. |   #+   | .#.    |  +#.   |     +#.| .#  #. | .#..#+ |
| .#  #. | .###+  |    .#  |    +#  |  +#  . | .#+.   |  #+    |    .#+ | .#..#. | .#  #+ |
| +#  +# |   +#+  |    +#  |   ##.  | .#. +# | .####. | .#.    |  +####.|  +##+  |  #++#+ |
| +#  +# |   +#+  |   .#.  |    +#+ | +#..#+ |     +# | .####+ |  .+#+. |  +##+  |   ++#+ |
| .#  +# |   +#+  |  .#+   |     +# | +#####.|     .# | .#+ .#+|   +#   | .#  +# |     ++ |
|  #..#. |   +#+  |  ##... | .+..#+ |    +#  | .+..#+ |  #+ .#+|   #+   | .#..+# |  . .#+ |
|  .##+  |   +#+  |  +####+|  +##+  |    #+  |  +##+  |  .+##+ |  .#    |  +###. |  +##+  |
"""


def demo(backend: BackendName = "cpu") -> None:
    """Read ten drawn digits with a small bundled model."""
    with progress("Compiling the digit classifier"):
        model = tensorkiln.load(resources.files(__package__).joinpath("digits.onnx").read_bytes(), backend=backend)
    drawings = list(zip(*(line.strip("|").split("|") for line in _DRAWINGS.strip().splitlines()), strict=True))
    probabilities = model.run({"images": np.stack([_pixels(drawing) for drawing in drawings])})["probabilities"]

    panels = [
        [*("".join(2 * shade for shade in row) for row in drawing), f"reads {chances.argmax()}, {chances.max():.0%}"]
        for drawing, chances in zip(drawings, probabilities, strict=True)
    ]
    show(f"A small convolutional network reads ten drawings on the {backend} backend:")
    for first in range(0, len(panels), _DIGITS_A_LINE):
        show("")
        for parts in zip(*panels[first : first + _DIGITS_A_LINE], strict=True):
            show("".join(part.center(2 * _SIDE) for part in parts).rstrip())


def _pixels(drawing: tuple[str, ...]) -> Array:
    """One channel, from 0 for paper to 1 for ink."""
    return np.array([[list(map(_SHADES.index, row)) for row in drawing]], np.float32) / (len(_SHADES) - 1)

"""An output that has the shape of a picture, as a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import UINT8, Array
from tensorkiln.model.preprocessing.geometry import Placement
from tensorkiln.tasks.vision.classes import real_outputs
from tensorkiln.tasks.vision.drawing import class_colour

_OVERSHOOT, _OUTLIERS = 0.05, 0.01
"""A range holds the values if no more than the second share of them lie beyond it by the first share of its span."""


class Painting(NamedTuple):
    picture: Image.Image
    output: str
    legend: str
    """What the pixels mean."""


def paint(
    arrays: Mapping[str, Array], ports: Sequence[Port], placement: Placement | None, *, is_bgr: bool = False
) -> Painting:
    """`placement` is that of the picture among the inputs, if there is one."""
    canvas = placement.canvas if placement else None
    shaped = {name: _planes(array, canvas) for name, array in real_outputs(arrays, ports).items()}
    if len(found := {name: planes for name, planes in shaped.items() if planes is not None}) > 1:
        raise InputError(f"{', '.join(map(repr, found))} all have the shape of a picture: give --output-tensor NAME")
    if not found:
        shapes = ", ".join(f"{name!r} has the shape {array.shape}" for name, array in arrays.items())
        raise InputError(f"no output has the shape of a picture: {shapes}. Write the arrays to a .npz file")
    [(name, planes)] = found.items()
    is_plain = not any(port.scale for port in ports if port.name == name)
    are_numbers = is_plain and len(planes) == 1 and arrays[name].dtype.kind in "iu" and arrays[name].itemsize > 1
    if are_numbers or len(planes) not in (1, 3):
        picture = _of_classes(planes[0] if are_numbers else np.nan_to_num(planes, nan=-np.inf).argmax(0))
        kernel, legend = Image.Resampling.NEAREST, "a colour for each class, and black for class 0"
    else:
        black, white = _ends(planes, are_bytes=is_plain and arrays[name].dtype == UINT8)
        levels = np.rint(np.nan_to_num((planes - black) / (white - black)).clip(0, 1) * 255).astype(UINT8)
        picture = Image.fromarray(levels[0] if len(levels) == 1 else np.dstack(list(levels[:: -1 if is_bgr else 1])))
        kernel, legend = Image.Resampling.BILINEAR, f"{black:.4g} is black and {white:.4g} is white"
    is_placed = placement and _is_proportional(planes, placement.canvas)
    return Painting(_placed(picture, placement, kernel) if placement and is_placed else picture, name, legend)


def _planes(array: Array, canvas: tuple[int, int] | None) -> Array | None:
    """[channels, height, width]. Beside a picture, a matrix or many channels need its proportions to count as one."""
    has_channels = array.ndim > 3
    while array.ndim > 3 and len(array) == 1:
        array = array[0]
    if array.ndim not in (2, 3) or not array.size:
        return None
    readings = [array[None]] if array.ndim == 2 else [array, np.moveaxis(array, -1, 0)]
    readings = [planes for planes in readings if min(planes.shape[1:]) > 1]
    if canvas:
        others = [planes for planes in readings if has_channels and len(planes) in (1, 3)]
        readings = [planes for planes in readings if _is_proportional(planes, canvas)] or others
    return min(readings, key=len, default=None)


def _is_proportional(planes: Array, canvas: tuple[int, int]) -> bool:
    """But for the rounding of strides."""
    _, height, width = planes.shape
    return bool(abs(height * canvas[1] - width * canvas[0]) <= max(canvas))


def _of_classes(numbers: Array) -> Image.Image:
    present, places = np.unique(numbers.astype(int), return_inverse=True)
    colours = np.array([class_colour(number) if number else (0, 0, 0) for number in present.tolist()], UINT8)
    return Image.fromarray(colours[places.reshape(numbers.shape)])


def _ends(planes: Array, *, are_bytes: bool) -> tuple[float, float]:
    """The values that are black and white."""
    values = planes[np.isfinite(planes)]
    usual = [(0, 1), (-1, 1), (0, 255)] if len(planes) == 3 else [(0, 1), (0, 255)] if are_bytes else [(0, 1)]
    for low, high in usual:
        beyond = np.abs(values - values.clip(low, high)) / (high - low)
        if np.count_nonzero(beyond > _OVERSHOOT) <= _OUTLIERS * values.size and not (beyond > 0.5).any():
            return low, high
    least, most = float(values.min()), float(values.max())
    return least, most if most > least else least + max(1, abs(least))


def _placed(output: Image.Image, placement: Placement, kernel: Image.Resampling) -> Image.Image:
    """Without the padding. What the model did not see is black. One that is larger than the input is not shrunk."""
    scale = np.divide(output.size, placement.canvas[::-1])
    start, size = np.array(placement.target.start[::-1]), np.array(placement.target.size[::-1])
    left, top, right, bottom = np.minimum([start * scale, (start + size) * scale], output.size).ravel().tolist()
    if scale.min() > 1:
        return output.crop((left, top, right, bottom))
    picture, source = Image.new(output.mode, placement.picture[::-1]), placement.source
    picture.paste(output.resize(source.size[::-1], kernel, (left, top, right, bottom)), source.start[::-1])
    return picture

"""Where a picture lands in a model's input. Pairs are (height, width).

The sizes are ints, or stand-ins for those that only the running model knows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Pair = tuple[Any, Any]


@dataclass(frozen=True)
class Window:
    start: Pair
    size: Pair


@dataclass(frozen=True)
class Placement:
    """The `source` window of the picture is resized to the `target` window of the `canvas`, whose rest is padding."""

    picture: Pair
    source: Window
    canvas: Pair
    target: Window


def _clamped(size: int, most: int) -> int:
    return max(1, min(size, most))


def place(picture: Pair, canvas: Pair, resize: str, clamped: Callable[[Any, Any], Any] = _clamped) -> Placement:
    """`clamped(size, most)` brings a size between 1 and `most`."""

    def centred(outline: Pair, within: Pair) -> Window:
        """The largest window that has the outline's proportions."""
        height = clamped((outline[0] * within[1] + outline[1] // 2) // outline[1], within[0])
        width = clamped((outline[1] * within[0] + outline[0] // 2) // outline[0], within[1])
        return Window(((within[0] - height) // 2, (within[1] - width) // 2), (height, width))

    source = centred(canvas, picture) if resize == "crop" else Window((0, 0), picture)
    target = centred(picture, canvas) if resize.startswith("letterbox") else Window((0, 0), canvas)
    return Placement(picture, source, canvas, Window((0, 0), target.size) if resize == "letterbox-corner" else target)

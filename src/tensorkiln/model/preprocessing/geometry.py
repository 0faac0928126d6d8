"""Where a picture lands in a model's input. Pairs are (height, width).

The sizes are ints, or stand-ins for those that only the running model knows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Pair = tuple[Any, Any]
Clamp = Callable[[Any, Any], Any]
"""`clamped(size, most)` brings a size between 1 and `most`."""

RESIZES = ("crop", "stretch", "letterbox", "letterbox-corner")
_PARTS = 1000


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


def _scaled(size: Any, above: Any, below: Any, *, truncates: bool = False) -> Any:
    return (size * above if truncates else size * above + below // 2) // below


def _centre(size: Pair, within: Pair) -> Window:
    return Window(((within[0] - size[0]) // 2, (within[1] - size[1]) // 2), size)


def place(
    picture: Pair,
    canvas: Pair,
    resize: str,
    share: Pair = (1, 1),
    clamped: Clamp = _clamped,
    *,
    truncates: bool = False,
) -> Placement:
    """Only the central `share` of the source window is used. A side is rounded, unless it `truncates`."""

    def largest(outline: Pair, within: Pair) -> Pair:
        """The size that has the outline's proportions."""
        height, width = (_scaled(outline[at], within[1 - at], outline[1 - at], truncates=truncates) for at in (0, 1))
        return clamped(height, within[0]), clamped(width, within[1])

    taken = largest(canvas, picture) if resize == "crop" else picture
    if share != (1, 1):
        parts = (_scaled(size, round(part * _PARTS), _PARTS) for size, part in zip(taken, share, strict=True))
        height, width = map(clamped, parts, picture)
        taken = height, width
    source = Window((0, 0), picture) if taken is picture else _centre(taken, picture)
    target = _centre(largest(taken, canvas), canvas) if resize.startswith("letterbox") else Window((0, 0), canvas)
    return Placement(picture, source, canvas, Window((0, 0), target.size) if resize == "letterbox-corner" else target)


def within_edges(picture: Pair, edges: tuple[int, int], clamped: Clamp = _clamped, multiple: int | None = None) -> Pair:
    """The largest size of the picture's proportions whose shorter and longer edges are at most these.

    With a `multiple`, the sides are cut down to multiples of it.
    """
    (shortest, longest), shorter = edges, clamped(*picture)

    def side(size: Any, other: Any) -> Any:
        free = _scaled(size, shortest, shorter, truncates=bool(multiple))
        whole = clamped(clamped(free, _scaled(size, longest, other)), longest)
        return clamped(whole // multiple, longest) * multiple if multiple and multiple > 1 else whole

    return side(*picture), side(*picture[::-1])

"""Compiles preprocessing into a program, so that it takes frames of any size.

The nodes' arithmetic on shapes becomes symbolic sizes, so one compilation serves every frame.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Operand, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import UINT8, is_float, value_range
from tensorkiln.model.preprocessing.geometry import Placement, Window, place, within_edges
from tensorkiln.model.preprocessing.options import Configured
from tensorkiln.model.preprocessing.picture_input import PADDING, PictureInput, frame_dimensions, picture_input
from tensorkiln.passes.specialise import specialise_if_possible

_LUMA = (0.299, 0.587, 0.114)  # BT.601
_LUMA_FLOOR, _LUMA_RANGE, _CHROMA_ZERO, _CHROMA_RANGE = 16.0, 219, 128.0, 224


def computed_outputs(program: Program) -> list[Port]:
    """Detectors' files often declare no shapes for their outputs, or wrong ones."""
    return (specialise_if_possible(program) or program).outputs


def take_frames(program: Program, chosen: Configured) -> None:
    """Changes the program in place. The input keeps its name, its position and its batch axis."""
    preprocessing = chosen.preprocessing
    metadata = None if chosen.configs is None else {**chosen.configs, **program.metadata}
    wanted = chosen.settled or picture_input(program.inputs, computed_outputs(program), preprocessing, metadata)
    is_open = [isinstance(size, str) for size in wanted.layout.size]
    if any(is_open) and (preprocessing.resize or not all(is_open)):
        raise InputError(f"input {wanted.name!r} has an open height or width: give shapes= the size to resize to")
    position = [port.name for port in program.inputs].index(wanted.name)
    frame = program.graph.inputs[position]
    users = list(frame.users)
    with NativeBuilder(program.graph, program.graph.end.following).active() as build:
        elements = _Preprocessor(build, wanted, frame).elements(preprocessing.frames)
    for user in users:
        user.replace_input(frame, elements)
    program.tensors = {name: elements if value is frame else value for name, value in program.tensors.items()}
    program.inner_ports = [*program.inner_ports, program.inputs[position]]
    height, width = frame_dimensions(preprocessing.frames)
    sizes = (height, width, 3) if preprocessing.frames in ("rgb", "bgr") else (height, width)
    program.inputs[position] = Port(wanted.name, UINT8, (*wanted.layout.batch, *sizes))


class _Preprocessor:
    """Does what `fit_picture` does, by the input's `resampling`. Planes are float32: (..., height, width)."""

    def __init__(self, build: NativeBuilder, wanted: PictureInput, frame: Value) -> None:
        self._build, self._wanted, self._frame = build, wanted, frame
        build.origin = "preprocessing"
        self._batch = self._extents(*range(len(wanted.layout.batch)))

    def elements(self, frames: str) -> Value:
        build, wanted = self._build, self._wanted
        placement, planes = self._from_yuv(frames) if frames in ("nv12", "i420") else self._unpacked()
        planes = planes[::-1] if frames == "bgr" else planes
        if wanted.layout.channels == 1:
            planes = [_mixed(planes, _LUMA)]
        planes = planes[::-1] if wanted.normalisation.channel_order == "bgr" else planes
        means, scales = (
            np.broadcast_to(numbers, len(planes)) for numbers in (wanted.normalisation.mean, wanted.normalisation.scale)
        )
        axis, channels = -3 if wanted.layout.is_planar else -1, []
        for plane, mean, scale in zip(planes, means, scales, strict=True):
            values = (self._padded(plane, placement) - float(mean)) * float(scale)
            channels.append(build("unsqueeze", self._encoded(values), axes=(axis,)))
        return build("concat", *channels, axis=axis)

    def _extents(self, *axes: int) -> list[Value]:
        return [self._build("size", self._frame, axis=axis) for axis in axes]

    def _clip(self, x: Operand, lowest: Operand, highest: Operand) -> Value:
        return self._build("maximum", self._build("minimum", x, highest), lowest)

    def _place(self, height: Value, width: Value) -> Placement:
        def clamped(size: Operand, most: Operand) -> Value:
            return self._clip(size, 1, most)

        size, fitting, multiple = (height, width), self._wanted.fitting, self._wanted.resampling.multiple
        if isinstance(self._wanted.layout.size[0], str):
            canvas = within_edges(size, fitting.edges, clamped, multiple) if fitting.edges else size
            return place(size, canvas, "stretch")
        return place(size, self._wanted.layout.size, fitting.resize, fitting.share, clamped, truncates=bool(multiple))

    def _unpacked(self) -> tuple[Placement, list[Value]]:
        placement = self._place(*self._extents(-3, -2))
        return placement, self._resized(self._frame, 3, placement.source, placement)

    def _from_yuv(self, frames: str) -> tuple[Placement, list[Value]]:
        """The colours are mixed after resizing, when there are fewer pixels."""
        build, (rows, width) = self._build, self._extents(-2, -1)
        height = rows // 3 * 2
        placement, halves = self._place(height, width), (rows // 3, width // 2)
        luma = build("unsqueeze", build("narrow", self._frame, 0, height, axis=-2), axes=(-1,))
        shape = (*halves, 2) if frames == "nv12" else (2, *halves, 1)
        build.origin = f"chroma of the {frames} frame, whose height and width must be even"
        chroma = build("reshape", build("narrow", self._frame, height, rows - height, axis=-2), *self._batch, *shape)
        build.origin = "preprocessing"
        (top, left), (tall, wide) = placement.source.start, placement.source.size
        window = Window((top // 2, left // 2), ((tall + 1) // 2, (wide + 1) // 2))
        [y] = self._resized(luma, 1, placement.source, placement)
        if frames == "nv12":
            u, v = self._resized(chroma, 2, window, placement)
        else:
            [u], [v] = (self._resized(build("gather", chroma, at, axis=-4), 1, window, placement) for at in (0, 1))
        black = (_LUMA_FLOOR, _CHROMA_ZERO, _CHROMA_ZERO)
        mixed = (_mixed([y, u, v], row) - float(np.dot(black, row)) for row in _rgb_from_yuv())
        return placement, [self._clip(plane, 0.0, 255.0) for plane in mixed]

    def _resized(self, pixels: Value, channels: int, window: Window, placement: Placement) -> list[Value]:
        """From bytes with channels last."""
        build, (height, width) = self._build, placement.target.size
        for axis, start, count in zip((-3, -2), window.start, window.size, strict=True):
            pixels = build("narrow", pixels, start, count, axis=axis)
        pixels, passes = build("cast", pixels, dtype="float32"), [(-3, height), (-2, width)]
        rounds = self._wanted.resampling.rounds and channels == 3
        for axis, length in passes[::-1] if rounds else passes:
            pixels = self._along(pixels, axis, length)
            pixels = build("floor", pixels + 0.5) if rounds else pixels
        return [build("gather", pixels, at, axis=-1) for at in range(channels)]

    def _along(self, x: Value, axis: int, length: Operand) -> Value:
        is_cubic = self._wanted.fitting.is_cubic
        plain = {} if self._wanted.resampling.antialiases or is_cubic else {"antialias": False}
        resized = self._build("resize", x, length, axis=axis, cubic=is_cubic, **plain)
        return self._clip(resized, 0.0, 255.0) if is_cubic else resized

    def _padded(self, plane: Value, placement: Placement) -> Value:
        if not self._wanted.fitting.resize.startswith("letterbox") or isinstance(self._wanted.layout.size[0], str):
            return plane
        sides = zip(placement.canvas, placement.target.start, placement.target.size, strict=True)
        after = [whole - start - size for whole, start, size in sides]
        padded = self._build("pad", plane, float(PADDING), *placement.target.start, *after)
        return self._build("reshape", padded, *self._batch, *placement.canvas)  # makes the sizes constants

    def _encoded(self, values: Value) -> Value:
        wanted = self._wanted
        if not is_float(wanted.dtype):
            steps = self._build("round", values / float(wanted.step)) + float(wanted.zero_point)
            values = self._clip(steps, *map(float, value_range(wanted.dtype)))
        return self._build("cast", values, dtype=wanted.dtype.name)


def _mixed(planes: Sequence[Value], weights: Sequence[float]) -> Value:
    return functools.reduce(
        operator.add, (x * float(weight) for x, weight in zip(planes, weights, strict=True) if weight)
    )


def _rgb_from_yuv() -> list[tuple[float, float, float]]:
    """The weights of Y, U and V in red, in green and in blue, for video's limited range."""
    red, green, blue = _LUMA
    y, u, v = 255 / _LUMA_RANGE, 510 * (1 - blue) / _CHROMA_RANGE, 510 * (1 - red) / _CHROMA_RANGE
    return [(y, 0, v), (y, -u * blue / green, -v * red / green), (y, u, 0)]

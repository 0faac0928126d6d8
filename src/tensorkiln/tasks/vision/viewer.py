"""Runs a model on pictures, whose preparation is compiled in once for each format of frames."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import Array
from tensorkiln.model.model import Model
from tensorkiln.model.preprocessing.detectors import family_of
from tensorkiln.model.preprocessing.geometry import Placement
from tensorkiln.model.preprocessing.options import Configured
from tensorkiln.model.preprocessing.picture_input import Layout, PictureInput, picture_input
from tensorkiln.system.forks import new_lock
from tensorkiln.tasks.vision.frames import Frame, are_several, frame_of
from tensorkiln.tasks.vision.subject import MASK_INPUT, SIZES_INPUT, Subject

Answer = TypeVar("Answer")


class Viewer:
    """For any number of threads."""

    def __init__(self, subject: Subject, head: str | None) -> None:
        self._location, self._options, self._preprocessing = subject.location, subject.options, subject.preprocessing
        self.wanted = wanted = wanted_by(subject, head)
        self._others = [port for port in subject.program.inputs if port.name != wanted.name]
        if unknown := [port.name for port in self._others if port.name not in (MASK_INPUT, SIZES_INPUT)]:
            raise UnsupportedError(f"the model needs {', '.join(map(repr, unknown))} beside the picture: use `load`")
        self._models: dict[str, Model] = {}
        self._compiling = new_lock()
        self.model(self._preprocessing.frames)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_models": {}, "_compiling": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _compiling=new_lock())

    def model(self, frames: str) -> Model:
        if frames not in self._models:
            with self._compiling:
                if frames not in self._models:
                    configured = Configured(replace(self._preprocessing, frames=frames), {}, self.wanted)
                    selection = replace(self._options.selection, preprocessing=configured)
                    self._models[frames] = replace(self._options, selection=selection).load(self._location)
        return self._models[frames]

    def each(self, pictures: Any, frames: str | None, answer: Callable[[Frame], Answer]) -> Answer | list[Answer]:
        """For one picture, or for each of several."""
        format = self._preprocessing.frames if frames is None else replace(self._preprocessing, frames=frames).frames

        def one(picture: Any) -> Answer:
            return answer(frame_of(picture, format, is_grey_model=self.wanted.layout.channels == 1))

        return list(map(one, pictures)) if are_several(pictures, format) else one(pictures)

    def run(self, frame: Frame) -> tuple[dict[str, Array], Placement]:
        feeds, placement = frame_feeds(frame, self.wanted, self._others)
        return self.model(frame.format).run(feeds), placement


def frame_feeds(frame: Frame, wanted: PictureInput, others: Iterable[Port]) -> tuple[dict[str, Array], Placement]:
    """For a viewer's model."""
    batch, placement = tuple(map(int, wanted.layout.batch)), wanted.placed(frame.size)
    feeds = {port.name: side_input(port, batch[0] if batch else 1, placement.canvas) for port in others}
    feeds[wanted.name] = (
        frame.pixels[None] if batch == (1,) else np.broadcast_to(frame.pixels, batch + frame.pixels.shape)
    )
    return feeds, placement


def wanted_by(subject: Subject, head: str | None) -> PictureInput:
    wanted = picture_input(subject.program.inputs, subject.outputs, subject.preprocessing, subject.metadata, head)
    return replace(wanted, resampling=family_of(head, subject.metadata).resampling) if head else wanted


def side_inputs(ports: Sequence[Port], layout: Layout, picture: tuple[int, ...]) -> dict[str, Array]:
    """For those of the ports that are such, beside a picture's array of this shape."""
    count = picture[0] if layout.batch else 1
    sides = [port for port in ports if port.name in (MASK_INPUT, SIZES_INPUT)]
    return {port.name: side_input(port, count, canvas_of(layout, picture)) for port in sides}


def canvas_of(layout: Layout, picture: tuple[int, ...]) -> tuple[int, int]:
    height, width = picture[-2:] if layout.is_planar else picture[-3:-1]
    return height, width


def side_input(port: Port, count: int, canvas: tuple[int, int]) -> Array:
    """No pixel is masked, and boxes are to come in the pixels of the input."""
    if port.name == SIZES_INPUT:
        return np.array([canvas[::-1]] * count, port.dtype)
    sizes = zip(port.shape or ("", "", ""), (count, *canvas), strict=False)
    return np.ones([own if isinstance(own, int) else size for own, size in sizes], port.dtype)

"""A model that takes pictures, read but not compiled."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.formats.configs import Configs
from tensorkiln.formats.source import Location
from tensorkiln.ir.program import Port, Program
from tensorkiln.model.loading import Options
from tensorkiln.model.preprocessing.declared import LARGEST_SIDE
from tensorkiln.model.preprocessing.frames import computed_outputs
from tensorkiln.model.preprocessing.metadata import declared_for
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.preprocessing.picture_input import Layout, picture_port
from tensorkiln.model.reading import open_source
from tensorkiln.tasks.text.folders import EXPORTS, names_folder, open_folder

MASK_INPUT, SIZES_INPUT = "pixel_mask", "orig_target_sizes"
"""What the DETRs take beside the picture."""


@dataclass(frozen=True)
class Subject:
    """An open batch is fixed at one picture, and an open size at that which is given or declared."""

    location: Location
    options: Options
    preprocessing: Preprocessing
    program: Program
    outputs: list[Port]
    """With the shapes that they really have."""
    layout: Layout
    metadata: Mapping[str, str]

    @staticmethod
    def open(source: Location, size: int | tuple[int, int] | None, given: Mapping[str, Any]) -> Subject:
        """`given` are keywords of `Preprocessing` and of `load`."""
        rest = dict(given)
        preparing = {field.name: rest.pop(field.name) for field in fields(Preprocessing) if field.name in rest}
        if not isinstance(preprocessing := rest.pop("preprocessing", None) or Preprocessing(), Preprocessing):
            raise UnsupportedError(f"preprocessing={preprocessing!r}: it must be a tensorkiln.Preprocessing")
        options = Options.of(rest)
        return Subject.read(_file_of(source), options, replace(preprocessing, **preparing), size)

    @staticmethod
    def read(
        location: Location, options: Options, preprocessing: Preprocessing, size: int | tuple[int, int] | None = None
    ) -> Subject:
        program = options.selection.read(open_source(location), options.operators)
        metadata = {**Configs(location).read(), **program.metadata}
        candidates = [port for port in program.inputs if port.name != MASK_INPUT]
        port, layout = picture_port(candidates, preprocessing.input)
        sides = layout.size if size is None else _sides(size)
        if all(isinstance(side, str) for side in sides):
            fitting = declared_for(port.name, metadata, is_needed=False).fitting
            sides = (fitting and fitting.size) or sides
        if any(isinstance(own, int) and own != side for own, side in zip(layout.size, sides, strict=True)):
            raise InputError(f"size={size!r}, but the model takes pictures of the height and width {layout.size}")
        batch = [count if isinstance(count, int) else 1 for count in layout.batch]
        shape = (*batch, *((layout.channels, *sides) if layout.is_planar else (*sides, layout.channels)))
        program.inputs = [replace(each, shape=shape) if each is port else each for each in program.inputs]
        if all(isinstance(count, int) for count in shape) and shape != port.shape:
            shapes = (options.selection.shapes or {}) | {port.name: tuple(map(int, shape))}
            options = replace(options, selection=replace(options.selection, shapes=shapes))
        layout = replace(layout, batch=tuple(batch), size=sides)
        chosen = replace(preprocessing, input=port.name)
        return Subject(location, options, chosen, program, computed_outputs(program), layout, metadata)


def _file_of(source: Location) -> Location:
    if not isinstance(source, str | os.PathLike) or not (
        names_folder(name := os.fsdecode(source)) or os.path.isdir(name)
    ):
        return source
    if not (file := open_folder(name).export()):
        raise ModelError(f"{name} has neither {' nor '.join(EXPORTS)}: name an ONNX, TFLite, .pt2 or .kiln file")
    return file


def _sides(size: Any) -> tuple[int, int]:
    try:
        height, width = map(operator.index, size if isinstance(size, tuple | list) else (size, size))
    except (TypeError, ValueError):
        height = width = 0
    if not 0 < min(height, width) <= max(height, width) <= LARGEST_SIDE:
        raise InputError(f"size={size!r}: it must be a side, or a height and a width, from 1 to {LARGEST_SIDE}")
    return height, width

"""Pictures as examples."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.source import Location
from tensorkiln.ir.types import Array
from tensorkiln.model.preprocessing.metadata import recorded
from tensorkiln.model.preprocessing.picture_input import picture_input
from tensorkiln.model.reading import read_program
from tensorkiln.tasks.vision.decoding import decode_picture
from tensorkiln.tasks.vision.pictures import fit_picture
from tensorkiln.tasks.vision.subject import Subject
from tensorkiln.tools.finetune.augmenting import augmented
from tensorkiln.tools.finetune.examples import Example
from tensorkiln.tools.finetune.feeders import Feeder
from tensorkiln.tools.finetune.report import classified
from tensorkiln.tools.finetune.settings import COMPILING, PREPARING, READING, Settings

_USUAL_SIDE, _LONGEST_SIDE = 224, 1 << 12
_SPARE = 1.5  # times the model's size is enough for the part of a picture that is taken


class Pictures(Feeder):
    def __init__(self, source: Location, settings: Settings) -> None:
        settings.refuse_all_but(("layers", "tensor", "flip", "size", *READING, *PREPARING), "pictures")
        subject = Subject.open(source, settings.size, options := settings.chosen(READING + PREPARING))
        height, width = (side if isinstance(side, int) else _USUAL_SIDE for side in subject.layout.size)
        if subject.layout.size != (height, width):
            subject = Subject.open(source, (height, width), options)
        if others := [port.name for port in subject.program.inputs if port.name != subject.preprocessing.input]:
            raise UnsupportedError(f"the model needs {', '.join(map(repr, others))} beside the picture")
        wanted = picture_input(subject.program.inputs, subject.outputs, subject.preprocessing, subject.metadata)
        self._wanted, self._side, self._flips = wanted, max(height, width), settings.flip
        self._loading = settings.chosen((*COMPILING, "operators"))
        self.program = read_program(subject.location, **settings.chosen(READING))
        facts = recorded(wanted.name, wanted.normalisation, replace(wanted.fitting, size=(height, width), edges=None))
        self.program.metadata, self.copies = {**self.program.metadata, **facts}, 1 + settings.augmentations

    def digest(self, example: Example) -> bytes:
        picture = decode_picture(example.content)
        return hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).digest()

    def feeds(self, example: Example, random: np.random.Generator) -> Iterator[list[Array]]:
        yield [fit_picture(picture := decode_picture(example.content), self._wanted)[0]]
        factor = min(_SPARE * self._side / min(picture.size), _LONGEST_SIDE / max(picture.size))
        width, height = (max(round(side * factor), 1) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
        while True:
            yield [fit_picture(augmented(picture, random, flips=self._flips), self._wanted)[0]]

    def answer(self, saved: Path, examples: Sequence[Example]) -> Array:
        return classified(saved, [example.content for example in examples], self._loading)

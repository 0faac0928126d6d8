"""How the model takes pictures and gives boxes: what the samples need, and what the result remembers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.formats.source import Location
from tensorkiln.ir.program import HEAD_KEY, Program
from tensorkiln.ir.types import is_float
from tensorkiln.model.preprocessing.metadata import recorded
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.preprocessing.picture_input import PictureInput
from tensorkiln.tasks.vision.detector import Head
from tensorkiln.tasks.vision.matching import evident_head, unless_named
from tensorkiln.tasks.vision.subject import MASK_INPUT, SIZES_INPUT, Subject
from tensorkiln.tasks.vision.viewer import wanted_by
from tensorkiln.tools.quantize.boxes import Gauge
from tensorkiln.tools.quantize.samples import Feeds, is_picture


@dataclass
class Sight:
    pictures: PictureInput | None = None
    head: Head | None = None
    named_head: str | None = None
    names: Sequence[str] = ()
    """Of the outputs. Empty unless there are photos, on which alone boxes are measured."""
    warnings: list[str] = field(default_factory=list)

    @staticmethod
    def of(
        location: Location,
        wanted: Mapping[str, Any],
        program: Program,
        preprocessing: Preprocessing,
        named_head: str | None,
        paths: Sequence[Path],
    ) -> Sight:
        has_photos = any(map(is_picture, paths))
        is_alone = sum(port.name not in (MASK_INPUT, SIZES_INPUT) for port in program.inputs) == 1
        if not named_head and not (is_alone and (has_photos or preprocessing != Preprocessing())):
            return Sight()
        subject, notes = Subject.open(location, None, {**wanted, "preprocessing": preprocessing}), list[str]()
        head = evident_head(subject, named_head, notes.append)
        names = [port.name for port in program.outputs if has_photos]
        return Sight(wanted_by(subject, head.name if head else None), head, named_head, names, notes)

    def gauge(self, runs: Iterable[tuple[Feeds, Sequence[Any]]], threshold: float) -> Gauge | None:
        """From the float model's runs on the samples that are measured. None if they have no box to match."""
        if not (self.head and self.pictures and self.names):
            return None
        gauge, telling = Gauge(self.head, self.pictures, self.names, threshold), None
        for feeds, outputs in runs:
            try:
                telling = (feeds, outputs) if gauge.boxes(feeds, outputs) else telling
            except InputError as error:
                self.warnings.append(unless_named(error, self.named_head))
                self.head = None
                return None
        if not telling:
            silent = f"the float model finds no box with a score of {threshold:g} in the measured pictures"
            advice = "give pictures of what it detects, or a lower --threshold"
            self.warnings.append(f"the error is that of the raw outputs, since {silent}: {advice}")
            return None
        unread = gauge.matcher(telling[0]).unread(gauge.named(telling[1]))
        return replace(gauge, unread=[at for at, name in enumerate(self.names) if name in unread])

    def record(self) -> dict[str, str]:
        """The result suits pictures that are prepared as the samples were, so its metadata says how that is."""
        said = {HEAD_KEY: self.head.name} if self.head else {}
        if (pictures := self.pictures) and is_float(pictures.dtype):
            said |= recorded(pictures.name, pictures.normalisation, pictures.fitting)
        return said

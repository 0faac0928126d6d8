"""The work of a detector or a classifier: a picture in, and its boxes or classes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.preprocessing.picture_input import PictureInput
from tensorkiln.tasks.vision.answers import Question, Reader, can_view, picture_reader, records
from tensorkiln.tasks.vision.frames import frame_of
from tensorkiln.tasks.vision.subject import Subject
from tensorkiln.tasks.vision.viewer import Viewer, frame_feeds
from tensorkiln.tools.batch.cells import cell_value
from tensorkiln.tools.batch.columns import Columns
from tensorkiln.tools.batch.items import Item
from tensorkiln.tools.batch.listing import InputFile, is_array
from tensorkiln.tools.batch.models import labels_digest
from tensorkiln.tools.batch.pictures import picture_settings
from tensorkiln.tools.batch.results import another_job
from tensorkiln.tools.batch.rows import Column, PlainColumn
from tensorkiln.tools.batch.tensors import ANSWER, ModelWork, Tensors
from tensorkiln.tools.batch.work import Answer, Unsettled, Work

_NAMED = [("class", pa.int64()), ("label", pa.string()), ("score", pa.float64())]
_POINTS = pa.list_(pa.list_(pa.float64()))
ANSWER_TYPES = {
    "detections": pa.struct([*_NAMED, ("box", pa.list_(pa.float64())), ("keypoints", _POINTS), ("corners", _POINTS)]),
    "classes": pa.struct([*_NAMED, ("probability", pa.float64())]),
}


@dataclass(frozen=True)
class PictureModel(Unsettled):
    """It is compiled only once it is known whether its items are pictures, and whether they get an answer."""

    subject: Subject
    question: Question
    preprocessing: Preprocessing
    keep_batch_axis: bool
    load_tensors: Callable[[], Tensors]

    @property
    def inputs(self) -> Sequence[Port]:
        """What a viewer makes for itself needs no column."""
        ports, name = self.subject.program.inputs, self.subject.preprocessing.input
        is_made = can_view(self.subject)
        return [replace(port, kind="optional") if is_made and port.name != name else port for port in ports]

    def settle(
        self, files: Sequence[InputFile], columns: Columns | None, earlier: Mapping[str, Any] | None, folder: Path
    ) -> tuple[Work, dict[str, Any]]:
        subject, question = self.subject, self.question
        if columns:
            are_pictures = list(columns.fed) == columns.pictures == [subject.preprocessing.input]
        else:
            are_pictures = not any(is_array(file.name) for file in files)
        has_only_outputs = earlier is not None and not earlier["settings"].get(ANSWER)
        is_wanted = question.is_asked or (are_pictures and can_view(subject) and not has_only_outputs)
        if not is_wanted or not (reader := picture_reader(subject, question)):
            return self.load_tensors().settle(files, columns, earlier, folder)
        if not are_pictures:
            raise InputError("--labels, --top, --threshold, --head and --overlap need items that are each one picture")
        if has_only_outputs:
            raise another_job(folder, ANSWER, None, reader.key)
        viewer, keeps = Viewer(subject, reader.head), (question.labels, question.top, question.threshold) == (None,) * 3
        work = Seeing(viewer.model("rgb"), self.keep_batch_axis, viewer.wanted, reader, question.is_asked, keeps)
        return work, {
            ANSWER: reader.key,
            **picture_settings(self.preprocessing, [viewer.wanted]),
            "the labels' digest": labels_digest(reader.labels),
            **{f"--{name}": getattr(reader, name) for name in ("top", "threshold", "head", "overlap")},
            "whether the outputs are stored": keeps,
            "--keep-batch-axis": self.keep_batch_axis,
        }


@dataclass(frozen=True)
class Seeing(ModelWork):
    """The model is a viewer's. Unless an answer `is_asked` for, outputs that cannot be read fail no item."""

    wanted: PictureInput
    reader: Reader
    is_asked: bool
    keeps_outputs: bool

    @property
    def _name(self) -> str:
        """An output keeps its own."""
        name = self.reader.key
        while self.keeps_outputs and any(port.name == name for port in self.model.outputs):
            name = f"decoded_{name}"
        return name

    def _columns(
        self, samples: Sequence[Mapping[str, Any]], recorded: Sequence[Mapping[str, Any]] | None
    ) -> Sequence[Column]:
        outputs = super()._columns(samples, recorded and recorded[:-1]) if self.keeps_outputs else []
        return [*outputs, PlainColumn(self._name, pa.list_(ANSWER_TYPES[self.reader.key]))]

    def _answer(self, item: Item) -> Answer:
        others = (port for port in self.model.inputs if port.name != self.wanted.name)
        feeds, placement = frame_feeds(frame_of(self._file(item), "rgb"), self.wanted, others)
        results = self.model.run(feeds, self.model.new_state())
        kept = results if self.keeps_outputs else {}
        try:
            return Answer({**kept, self._name: records(self.reader.read(results, placement))})
        except InputError as error:
            if self.is_asked:
                raise
            return Answer({**kept, self._name: None}, f"items have only their outputs, as {error}")

    def _file(self, item: Item) -> str | bytes:
        if item.piece.fed is None:
            return item.regular_path()
        column = item.piece.fed[self.wanted.name][0]
        if not isinstance(value := cell_value(item.piece.rows.cells[column], item.position), bytes):
            raise InputError(f"column {column!r}: the cell holds no picture's file")
        return value

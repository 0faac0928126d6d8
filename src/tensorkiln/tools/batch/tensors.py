"""The work of any model that `load` reads: arrays, pictures or cells in, and a column for each output."""

from __future__ import annotations

import functools
import io
import itertools
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import STRING
from tensorkiln.model.model import Model
from tensorkiln.model.preprocessing.metadata import Metadata
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.preprocessing.picture_input import PictureInput, picture_port
from tensorkiln.system.deadlines import Deadline
from tensorkiln.tasks.vision.pictures import read_picture
from tensorkiln.tools.batch.cells import as_element, as_input, cell_value
from tensorkiln.tools.batch.columns import Columns
from tensorkiln.tools.batch.items import Item
from tensorkiln.tools.batch.listing import InputFile, is_array
from tensorkiln.tools.batch.pictures import settle_pictures
from tensorkiln.tools.batch.rows import Column, OutputColumn, describe_outputs
from tensorkiln.tools.batch.work import FEWEST_TASKS, Answer, Pending, Plan, Unsettled, Work, attempt

Feeds = dict[str, Any]

ANSWER = "what is read from the outputs"
"""A setting: "detections", "classes" or None."""
_SAMPLES = 8
_TASK_SECONDS, _TASK_BYTES = 0.25, 8 << 20
_SHORTEST_THREADED_SECONDS = 300e-6
"""Quicker items are mostly Python, and threads would only contend for its lock."""


@dataclass(frozen=True)
class ModelWork(Work):
    """Each item runs alone and from a fresh state."""

    model: Model
    keep_batch_axis: bool

    def plan(self, pending: Pending, recorded: Sequence[Mapping[str, Any]] | None) -> Plan:
        samples, seconds = self._survey(pending)
        outputs = self._columns(samples, recorded)
        results = itertools.chain.from_iterable(sample.values() for sample in samples)
        size = 1 + sum(result.nbytes for result in results if isinstance(result, np.ndarray)) // max(len(samples), 1)
        count = min(_TASK_SECONDS / seconds, _TASK_BYTES / size, pending.count / FEWEST_TASKS)
        return Plan(outputs, max(1, int(count)), seconds >= _SHORTEST_THREADED_SECONDS)

    def run(self, items: Sequence[Item], deadline: Deadline | None) -> Iterable[Answer | Exception]:
        return (attempt(self._answer, item) for item in items)

    def _columns(
        self, samples: Sequence[Mapping[str, Any]], recorded: Sequence[Mapping[str, Any]] | None
    ) -> Sequence[Column]:
        if recorded is not None:
            return [OutputColumn(**column) for column in recorded]
        return describe_outputs(self.model.inputs, self.model.outputs, samples, keep_batch_axis=self.keep_batch_axis)

    def _survey(self, pending: Pending) -> tuple[list[Mapping[str, Any]], float]:
        """The outputs of the first items that run, and the seconds that one takes."""
        samples: list[Mapping[str, Any]] = []
        times = []
        for tried, item in enumerate(pending.items):
            if tried - len(samples) > pending.room:
                break
            started = time.perf_counter()
            if not item.failure and isinstance(answer := attempt(self._answer, item), Answer):
                samples.append(answer.outputs)
                times.append(time.perf_counter() - started)
            if len(samples) == _SAMPLES:
                break
        return samples, float(np.median(times or [1e-3]))

    @abstractmethod
    def _answer(self, item: Item) -> Answer: ...


@dataclass(frozen=True)
class Tensors(ModelWork, Unsettled):
    preprocessing: Preprocessing
    read_arrays: Callable[[str, Sequence[Port]], Feeds]
    read_metadata: Callable[[], Metadata]
    pictures: Mapping[str, PictureInput] = field(default_factory=dict)
    """By input, once they are settled."""

    @property
    def inputs(self) -> Sequence[Port]:
        return self.model.inputs

    def settle(
        self, files: Sequence[InputFile], columns: Columns | None, earlier: Mapping[str, Any] | None, folder: Path
    ) -> tuple[Work, dict[str, Any]]:
        ports = self.model.inputs
        if columns:
            groups = [[port] for port in ports if port.name in columns.pictures]
        else:
            groups = [] if all(is_array(file.name) for file in files) else [ports]
        pictures, settings = settle_pictures(
            groups, self.model.outputs, self.preprocessing, self.read_metadata, earlier, folder
        )
        return replace(self, pictures=pictures), settings | {"--keep-batch-axis": self.keep_batch_axis, ANSWER: None}

    def _answer(self, item: Item) -> Answer:
        return Answer(self.model.run(self._feeds(item), self.model.new_state()))

    @functools.cached_property
    def _ports(self) -> dict[str, Port]:
        return {port.name: port for port in self.model.inputs}

    def _feeds(self, item: Item) -> Feeds:
        if (fed := item.piece.fed) is not None:
            feeds = {name: self._input(item, self._ports[name], columns) for name, columns in fed.items()}
        elif is_array(path := item.regular_path()):
            feeds = self.read_arrays(path, self.model.inputs)
        else:
            return self._picture(path, self.model.inputs)
        return {name: _with_batch_axis(value, self._ports.get(name)) for name, value in feeds.items()}

    def _input(self, item: Item, port: Port, columns: Sequence[str]) -> Any:
        commas, elements = item.piece.file.has_decimal_commas, []
        for column in columns:
            try:
                value = cell_value(item.piece.rows.cells[column], item.position)
                if len(columns) > 1:
                    elements.append(as_element(value, port, has_decimal_commas=commas))
                elif value is None and port.kind.startswith("optional"):
                    return None
                elif isinstance(value, bytes) and port.dtype != STRING:
                    return self._picture(io.BytesIO(value), [port])[port.name]
                else:
                    return as_input(value, port, has_decimal_commas=commas)
            except InputError as error:
                raise InputError(f"column {column!r}: {error}") from None
        return as_input(elements, port, has_decimal_commas=commas)

    def _picture(self, file: str | IO[bytes], ports: Sequence[Port]) -> Feeds:
        wanted = self.pictures[picture_port(ports, None)[0].name]
        return {wanted.name: read_picture(file, wanted)}


def _with_batch_axis(value: Any, port: Port | None) -> Any:
    if not port or not port.shape or not isinstance(value, np.ndarray) or value.ndim != len(port.shape) - 1:
        return value
    return value[np.newaxis] if port.shape[0] == 1 or isinstance(port.shape[0], str) else value

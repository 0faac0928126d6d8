"""The inputs of `tensorkiln verify`: arrays, pictures and what is made up, as one case for each run."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorkiln.cli import files
from tensorkiln.cli.bench import complete_feeds
from tensorkiln.cli.media_inputs import picture_summary
from tensorkiln.cli.options import ModelOptions
from tensorkiln.cli.summaries import Summary
from tensorkiln.errors import InputError
from tensorkiln.ir.program import Program
from tensorkiln.model.feeds import accept_feeds
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.preprocessing.picture_input import PictureInput, layout_of
from tensorkiln.tasks.vision.decoding import PICTURE_SUFFIXES, decode_picture
from tensorkiln.tasks.vision.matching import evident_head
from tensorkiln.tasks.vision.pictures import fit_picture
from tensorkiln.tasks.vision.subject import MASK_INPUT, SIZES_INPUT, Subject
from tensorkiln.tasks.vision.viewer import canvas_of, side_inputs, wanted_by
from tensorkiln.tools.verify.boxes import Judge


@dataclass(frozen=True)
class Case:
    feeds: Mapping[str, Any]
    described: Mapping[str, Any]
    hint: str
    media: list[Summary]
    judge: Judge | None


class Cases:
    """Every file is read at once, so that a bad one is reported before anything is compiled."""

    def __init__(
        self,
        arguments: Iterable[str],
        options: ModelOptions,
        preprocessing: Preprocessing,
        head: str | None,
        threshold: float,
    ) -> None:
        self._options, self._preprocessing, self._head, self._threshold = options, preprocessing, head, threshold
        self._arrays: list[files.GivenArray] = []
        self._pictures: dict[str | None, list[str]] = defaultdict(list)
        for argument in arguments:
            name, path = files.split_argument(argument)
            if os.path.isdir(path) or _is_picture(path):
                self._pictures[name] += _pictures_in(path) if os.path.isdir(path) else [path]
            else:
                self._arrays += files.read_inputs([argument])
        pictures = [path for paths in self._pictures.values() for path in paths]
        self.paths = [*pictures, *(item.path for item in self._arrays)]
        for path in pictures:
            decode_picture(path)
        if not pictures and preprocessing != Preprocessing():
            raise InputError(
                "--normalise, --resize, --channel-order, --mean and --scale need a picture among the inputs"
            )
        if any(len(paths) != len(self) for paths in self._pictures.values()):
            raise InputError("give each input the same number of pictures")

    def __len__(self) -> int:
        return max(map(len, self._pictures.values()), default=1)

    def of(self, program: Program) -> Iterator[Case]:
        given = {item.name for item in self._arrays}
        taking = [port.name for port in program.inputs if port.name != MASK_INPUT and layout_of(port)]
        free = [name for name in taking if name not in given and name not in self._pictures]
        subjects = [self._subject(name or (free[0] if len(free) == 1 else None)) for name in self._pictures]
        if not subjects and (self._head or len(taking) == 1):
            feeds, _, hint = complete_feeds(self._options, program.inputs, self._arrays)
            try:
                accept_feeds(program.inputs, feeds)
                subjects = [self._subject(None, feeds)]
            except InputError as error:
                raise InputError(f"{error}{hint}") from None
        head = evident_head(subjects[0], self._head, warnings.warn) if len(subjects) == 1 else None
        wanted = [wanted_by(subject, head.name if head else None) for subject in subjects] if self._pictures else []
        for paths in zip(*self._pictures.values(), strict=True) if wanted else [()]:
            arrays, media = _prepared(paths, wanted)
            feeds, described, hint = complete_feeds(self._options, program.inputs, [*self._arrays, *arrays])
            judge = None
            if len(subjects) == 1 and isinstance(
                picture := feeds.get(subjects[0].preprocessing.input or ""), np.ndarray
            ):
                layout = subjects[0].layout
                sides = side_inputs(program.inputs, layout, picture.shape) if head else {}
                arrays += [files.GivenArray("", name, array) for name, array in sides.items() if name not in given]
                feeds, described, hint = complete_feeds(self._options, program.inputs, [*self._arrays, *arrays])
                if head and _has_plain_boxes(feeds, sides, picture.shape[: len(layout.batch)]):
                    judge = Judge(head, canvas_of(layout, picture.shape), self._threshold, self._head)
            yield Case(feeds, described, hint, media, judge)

    def _subject(self, name: str | None, feeds: Mapping[str, Any] | None = None) -> Subject:
        """With `feeds`, a model of open sizes is taken at theirs."""
        keywords = self._options.keywords()
        keywords["preprocessing"] = replace(self._preprocessing, input=name)
        keywords["shapes"] |= {key: fed.shape for key, fed in (feeds or {}).items() if isinstance(fed, np.ndarray)}
        return Subject.open(self._options.model, None, keywords)


def _prepared(paths: Sequence[str], wanted: Sequence[PictureInput]) -> tuple[list[files.GivenArray], list[Summary]]:
    arrays, media = [], []
    for path, each in zip(paths, wanted, strict=True):
        array, placement = fit_picture(decode_picture(path), each)
        arrays.append(files.GivenArray(path, each.name, array))
        media.append(picture_summary(path, each, placement))
    return arrays, media


def _has_plain_boxes(feeds: Mapping[str, Any], sides: Mapping[str, Any], batch: Sequence[int]) -> bool:
    """A head reads one picture, whose boxes are in the pixels of the input."""
    if np.prod(batch) != 1:
        warnings.warn("boxes are not compared: the batch is not of one picture", stacklevel=1)
    elif SIZES_INPUT in sides and not np.array_equal(feeds[SIZES_INPUT], sides[SIZES_INPUT]):
        warnings.warn(f"boxes are not compared: {SIZES_INPUT!r} is not the input's size. Leave it out", stacklevel=1)
    else:
        return True
    return False


def _is_picture(path: str) -> bool:
    return path.lower().endswith(PICTURE_SUFFIXES)


def _pictures_in(folder: str) -> list[str]:
    if not (names := sorted(name for name in os.listdir(folder) if _is_picture(name) and not name.startswith("."))):
        raise InputError(f"{folder} holds no pictures")
    return [os.path.join(folder, name) for name in names]

"""From pictures to boxes and classes. Private but for the two `load_` functions, which import the other modules."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorkiln.formats.source import Location
from tensorkiln.tasks.embedding import load_text_classifier
from tensorkiln.tasks.kinds import classifies_texts

if TYPE_CHECKING:
    from tensorkiln.tasks.embedding.classifier import TextClassifier
    from tensorkiln.tasks.vision.classifier import Classifier
    from tensorkiln.tasks.vision.detector import Detector

Labels: TypeAlias = str | os.PathLike[str] | Sequence[str] | Mapping[int, str]
THRESHOLD = 0.4


def load_detector(
    source: Location,
    *,
    labels: Labels | None = None,
    head: str | None = None,
    threshold: float = THRESHOLD,
    overlap: float | None = None,
    size: int | tuple[int, int] | None = None,
    **options: Any,
) -> Detector:
    """Reads a detector, and compiles it with the preparation of pictures. `detect` on the result gives boxes.

    Args:
        source: as for `load`, or a folder or a hub name that has onnx/model.onnx.
        labels: the classes' names, or a file of them; by default the model's own, if it has any.
        head: how the outputs are read, such as "yolov8" or "detr", for a model that does not make that plain.
        threshold: the least score of a box.
        overlap: of two boxes of a class that overlap by more (intersection over union), the better is kept. By
            default as in the model's library: 0.7 for Ultralytics' files and YOLO-NAS, and otherwise 0.45.
        size: the side, or the height and width, for a model that leaves them open.
        options: those of `Preprocessing`, such as `frames="nv12"` and `normalise=`, and those of `load`.
    """
    from tensorkiln.tasks.vision.detector import Detector
    from tensorkiln.tasks.vision.subject import Subject

    return Detector(Subject.open(source, size, options), labels, head, threshold, overlap)


def load_classifier(
    source: Location, *, labels: Labels | None = None, size: int | tuple[int, int] | None = None, **options: Any
) -> Classifier | TextClassifier:
    """Reads a classifier of pictures, whose `classify` gives the best classes. The rest is as for `load_detector`.

    What `finetune` has made of an embedder classifies texts, and takes `max_tokens` and the backend's options.
    """
    if classifies_texts(source):
        if size is not None:
            raise TypeError("a classifier of texts has no option 'size'")
        return load_text_classifier(source, labels, **options)
    from tensorkiln.tasks.vision.classifier import Classifier
    from tensorkiln.tasks.vision.subject import Subject

    return Classifier(Subject.open(source, size, options), labels)

"""What tells a job's model from any other, and how a task's model reaches Ray's workers."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from tensorkiln.backends import Backend
from tensorkiln.errors import ModelError
from tensorkiln.formats.source import Source
from tensorkiln.model.reading import read_program
from tensorkiln.storage.cache import Cache
from tensorkiln.storage.container import is_container
from tensorkiln.tasks.opened import Opened

_Model = TypeVar("_Model")


def model_digest(model: str, signature: str | None) -> str:
    """Of its content and its files of weights, wherever they lie."""
    source = Source(model)
    read_program(source, signature=signature)  # which finds the files beside it
    members = sorted(path for path in source.folder.rglob("*") if path.is_file()) if source.folder else []
    return _joined([*_file_digests(source), *(Source(path).digest() for path in members if path.stat().st_size)])


def labels_digest(labels: Mapping[int, str]) -> str:
    return _joined([ascii(sorted(labels.items()))])


def _opened_digest(opened: Opened[Any]) -> str:
    """Of the weights, the configuration and the tokenizer."""
    if not (first := opened.sources[0]).name.endswith(".safetensors") and not is_container(first.data):
        read_program(first)  # an export, which may have files beside it
    cache, described = Cache.from_environment(), ascii((opened.recipe, opened.description.to_metadata()))
    return _joined([described, *(digest for source in opened.sources for digest in _file_digests(source, cache))])


def _file_digests(source: Source, cache: Cache | None = None) -> list[str]:
    return [source.digest(name, cache) for name in (None, *sorted(source.names_beside))]


def _joined(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


class Loaded(Generic[_Model]):
    """A task's model. Its pickle holds the three functions, and loads it again only if it is still the same."""

    def __init__(
        self,
        open_model: Callable[[], Opened[Any]],
        choose_backend: Callable[[], Backend],
        build: Callable[[Opened[Any], Backend], _Model],
        digest: str | None = None,
    ) -> None:
        self._functions, backend, opened = (open_model, choose_backend, build), choose_backend(), open_model()
        self.digest = _opened_digest(opened)
        if digest not in (None, self.digest):
            raise ModelError(f"the model of {opened.sources[0].name} is not the one that the job began with")
        self.model = build(opened, backend)

    def __reduce__(self) -> tuple[object, ...]:
        return Loaded, (*self._functions, self.digest)

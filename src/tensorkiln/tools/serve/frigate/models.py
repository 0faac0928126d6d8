"""The models that are served. They compile one by one on a thread of their own, while frames are answered."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from tensorkiln.errors import Error
from tensorkiln.formats.mapped import digest_of
from tensorkiln.formats.source import Location
from tensorkiln.model.loading import Options
from tensorkiln.system.faults import contained
from tensorkiln.tools.serve.frigate.detector import FrameDetector
from tensorkiln.tools.serve.frigate.kept import MOST_MODELS, KeptUploads
from tensorkiln.tools.serve.frigate.log import Log

_FRAME_SECONDS = 0.2
Loading = Future[FrameDetector]


class Key(NamedTuple):
    name: str
    digest: str


def has_failed(loading: Loading) -> bool:
    return loading.done() and (loading.cancelled() or loading.exception() is not None)


class Models:
    """Either the one that is `given`, or the last few that were uploaded."""

    def __init__(
        self, given: str | None, options: Options, kept: KeptUploads, log: Log, is_stopping: Callable[[], bool]
    ) -> None:
        self._kept, self._log, self._is_stopping = kept, log, is_stopping
        self._upload_options = replace(options, trust_code=False, cache=True)
        self._compiler = ThreadPoolExecutor(1, "compiler")
        self._models: dict[Key, Loading] = {}  # the latest last
        self.given = None if given is None else Key(given, "")
        if self.given:
            self._models[self.given] = self._compiler.submit(self._load, self.given.name, self.given.name, options)
            return
        for name, model in kept.read():
            self._models[Key(name, digest_of(memoryview(model)))] = self._compiler.submit(self._compile, name, model)

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)

    def get(self, key: Key | None) -> Loading | None:
        return self._models.get(key) if key else None

    def latest(self) -> dict[Key, Loading]:
        """One for each name."""
        keys = {key.name: key for key, loading in self._models.items() if not has_failed(loading)}
        return {key: self._models[key] for key in keys.values()}

    def upload(self, name: str, model: memoryview) -> Key:
        """The same bytes are not compiled again."""
        if (key := Key(name, digest_of(model))) in self.latest():
            return key
        self._models = {each: loading for each, loading in self._models.items() if not has_failed(loading)}
        self._models[key] = self._compiler.submit(self._take, key, bytes(model), self._models.pop(key, None))
        for old in list(self._models)[:-MOST_MODELS]:
            self._models.pop(old).cancel()
        return key

    def _take(self, key: Key, model: bytes, earlier: Loading | None) -> FrameDetector:
        detector = earlier.result() if earlier else self._compile(key.name, model)
        try:
            self._kept.write(*key, model)
        except (Error, OSError) as error:
            self._log.warn(f"{key.name!r:.100} is not kept for a restart: {error}")
        return detector

    def _compile(self, name: str, model: bytes) -> FrameDetector:
        """Bytes have no files beside them."""
        try:
            return self._load(name, model, self._upload_options)
        except Error as error:
            if not self._is_stopping():
                self._log.warn(f"{name!r:.100} cannot be loaded: {error}")
            raise

    @contained("loading the model")
    def _load(self, name: str, location: Location, options: Options) -> FrameDetector:
        detector = FrameDetector(location, options, self._is_stopping)
        self._log.note(f"{name!r:.100} is ready, and takes {detector.seconds * 1000:.0f} ms for a frame")
        if detector.seconds > _FRAME_SECONDS:
            self._log.warn("that is longer than Frigate waits by default: raise its detector's request_timeout_ms")
        return detector

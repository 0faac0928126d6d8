"""The answer to each of Frigate's requests."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Sequence
from pathlib import PurePath

from tensorkiln.errors import Error, InputError
from tensorkiln.ir.types import Array
from tensorkiln.tools.serve.frigate.log import Log
from tensorkiln.tools.serve.frigate.messages import NOTHING, read_body, read_header, read_tensor, verdict
from tensorkiln.tools.serve.frigate.models import Key, Loading, Models, has_failed

_PATIENCE_SECONDS = 25
"""Frigate waits 30 for a handshake, and never repeats a first one that failed."""
_LATE_SECONDS = 1
_MOST_PEERS = 1024
Answer = Generator[None, None, bytes]
"""It yields while it has to wait."""


def _until(is_over: Callable[[], bool], seconds: float) -> Generator[None]:
    end = time.monotonic() + seconds
    while not is_over() and time.monotonic() < end:
        yield


class Protocol:
    """A frame names no model, so it goes to the one that its connection, the `peer`, has asked for."""

    def __init__(self, models: Models, most_upload_bytes: int, log: Log) -> None:
        self._models, self._most_upload_bytes, self._log = models, most_upload_bytes, log
        self._chosen: dict[bytes, Key] = {}

    def answer(self, peer: bytes, parts: Sequence[memoryview]) -> Answer:
        try:
            header = read_header(parts)
            if header.model_request:
                return verdict("model_available", (yield from self._has(peer, header.model_name)))
            if header.model_data:
                return verdict("model_saved", (yield from self._takes(peer, header.model_name, parts)))
            return (yield from self._detected(peer, read_tensor(header, read_body(parts)), header.model_type))
        except Error as error:
            self._log.warn(f"a frame gets no detections: {error}")
            return NOTHING

    def _has(self, peer: bytes, name: str) -> Generator[None, None, bool]:
        """A name says nothing of the content, so each new connection is asked for its file."""
        if given := self._models.given:
            if PurePath(name).stem != PurePath(given.name).stem:
                self._log.warn(f"Frigate asks for {name!r:.100}, and is answered by {given.name}")
            return (yield from self._loads(given))
        key = self._chosen.get(peer)
        return key is not None and key.name == name and (yield from self._loads(key))

    def _takes(self, peer: bytes, name: str, parts: Sequence[memoryview]) -> Generator[None, None, bool]:
        try:
            if self._models.given:
                raise InputError("a server that was given a model takes no other")
            if len(model := read_body(parts)) > self._most_upload_bytes:
                raise InputError(f"it has {len(model)} bytes, and --max-upload-bytes is {self._most_upload_bytes}")
        except InputError as error:
            self._log.warn(f"the upload of {name!r:.100} is refused: {error}")
            return False
        if is_loaded := (yield from self._loads(key := self._models.upload(name, model))):
            self._choose(peer, key)
        return is_loaded

    def _loads(self, key: Key) -> Generator[None, None, bool]:
        """One that is still compiling when Frigate is about to give up counts as loaded."""
        if not (loading := self._models.get(key)):
            return False
        yield from _until(loading.done, _PATIENCE_SECONDS)
        if not loading.done():
            self._log.warn(f"{key.name!r:.100} is still compiling, and nothing is detected until it is ready")
        return not has_failed(loading)

    def _choose(self, peer: bytes, key: Key) -> None:
        self._chosen[peer] = key
        if len(self._chosen) > _MOST_PEERS:
            del self._chosen[next(iter(self._chosen))]

    def _detected(self, peer: bytes, tensor: Array, model_type: str) -> Answer:
        key = self._models.given or self._chosen.get(peer) or (yield from self._only_fit(tensor))
        if not key or not (loading := self._models.get(key)):
            self._log.warn("a frame is for no known model: it is answered late, so that Frigate sends its model again")
            yield from _until(bool, _LATE_SECONDS)
            return NOTHING
        yield from _until(loading.done, _PATIENCE_SECONDS)
        if not _is_ready(loading):
            raise InputError(f"{key.name!r:.100} is not loaded")
        self._chosen.pop(peer, None)  # so that the connections in use are forgotten last
        self._choose(peer, key)
        return loading.result().detect(tensor, model_type).tobytes()

    def _only_fit(self, tensor: Array) -> Generator[None, None, Key | None]:
        """For a connection that shook hands with an earlier run of the server."""
        models = self._models.latest()
        yield from _until(lambda: all(loading.done() for loading in models.values()), _PATIENCE_SECONDS)
        if len(models) > 1:
            models = {key: each for key, each in models.items() if not _is_ready(each) or each.result().takes(tensor)}
        keys = {key.digest: key for key, loading in models.items() if not has_failed(loading)}
        return next(iter(keys.values())) if len(keys) == 1 else None


def _is_ready(loading: Loading) -> bool:
    return loading.done() and not has_failed(loading)

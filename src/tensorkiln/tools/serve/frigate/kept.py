"""Uploads on the disk, for a restart that Frigate does not notice."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tensorkiln.formats.mapped import digest_of
from tensorkiln.storage.cache import Cache
from tensorkiln.system.atomic import replacing
from tensorkiln.tools.serve.frigate.endpoint import Endpoint

MOST_MODELS = 4


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class KeptUploads:
    """The last upload of each name at one endpoint. A file is a line of JSON, and then the model."""

    def __init__(self, endpoint: Endpoint) -> None:
        cache = Cache.from_environment()
        self._folder = cache.folder.with_name("frigate") / _hashed(str(endpoint.path or endpoint.address))
        self._is_on = bool(cache.limit)

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("*.upload"), key=lambda path: path.stat().st_mtime_ns) if self._is_on else []

    def read(self) -> Iterator[tuple[str, bytes]]:
        """Names and models, the oldest first. Those that are damaged are left out."""
        with suppress(OSError):
            for path in self._files():
                line, _, model = path.read_bytes().partition(b"\n")
                with suppress(ValueError, TypeError):
                    name, digest = json.loads(line)
                    if digest == digest_of(memoryview(model)):
                        yield name, model

    def write(self, name: str, digest: str, model: bytes) -> None:
        if not self._is_on:
            return
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        path = self._folder / f"{_hashed(name)}.upload"
        path.unlink(missing_ok=True)  # a stale model must not outlive a write that fails
        with replacing(path) as file:
            file.writelines([json.dumps([name, digest]).encode(), b"\n", model])
        for old in self._files()[:-MOST_MODELS]:
            old.unlink()

"""A file that is mapped, not read, and that knows whether it still holds the bytes that it first held."""

from __future__ import annotations

import hashlib
import math
import mmap
import os
import stat
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from tensorkiln.errors import FileError
from tensorkiln.storage.cache import Cache
from tensorkiln.storage.container import chunks, release_pages

_GIT_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_COARSEST_CLOCK_NS = 2 * 10**9  # FAT's
_FEWEST_REMEMBERED_BYTES = math.inf if os.name == "nt" else 64 << 20  # Windows tells no time of the last change
_SAMPLES = 32
_MOST_COPIED_BYTES = 256 << 20 if os.name == "nt" else 0
"""Windows lets nobody replace or delete a file that is mapped, so there one of this size is read and closed."""


class Stamp(NamedTuple):
    """`cp -p` restores the time of modification, but nothing restores that of the last change."""

    size: int
    modified: int
    changed: int


def digest_of(data: memoryview) -> str:
    digest = hashlib.sha256()
    for chunk in chunks(data):
        digest.update(chunk)
    return digest.hexdigest()


class MappedFile:
    """Stays open, so that a model outlives the deletion or replacement of its file."""

    def __init__(self, path: Path, name: str) -> None:
        """Messages call it by `name`."""
        self._name = name
        self._status_of_copy: os.stat_result | None = None
        try:
            if not stat.S_ISREG(mode := path.stat().st_mode):  # opening a pipe would wait for its writer
                raise FileError(f"{name} is {'a folder, not a model' if stat.S_ISDIR(mode) else 'not a regular file'}")
            self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            close = weakref.finalize(self, os.close, self._descriptor)
            self._stamp = self._current_stamp()
            if not self._stamp.size:
                raise FileError(f"{name} is empty, not a model")
            if self._stamp.size > _MOST_COPIED_BYTES:
                self.data = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))
            else:
                with open(self._descriptor, "rb", closefd=False) as file:
                    file.readinto(pages := mmap.mmap(-1, self._stamp.size))  # aligned, as a mapping is
                self.data, self._status_of_copy = memoryview(pages).toreadonly(), self._status()
                close()
        except (OSError, ValueError) as error:
            raise FileError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
        if self.data[: len(_GIT_LFS_POINTER)] == _GIT_LFS_POINTER:
            raise FileError(f"{name} is a Git LFS pointer, not a model: `git lfs pull` fetches the real file")
        self._digest = ""
        self._is_vouched = False
        """Whether a write since the last hashing must have changed the stamp, as one in the same tick need not."""

    def _status(self) -> os.stat_result:
        return self._status_of_copy or os.fstat(self._descriptor)

    def _current_stamp(self) -> Stamp:
        status = self._status()
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_at(self, path: Path) -> bool:
        return os.path.samestat(self._status(), path.stat())

    def digest(self, cache: Cache | None = None) -> str:
        """Of the bytes that it first held. The cache remembers that of a large file, as hashing takes seconds."""
        if self._digest:
            return self._digest
        if (
            not (cache and cache.limit)
            or len(self.data) < _FEWEST_REMEMBERED_BYTES
            or self._current_stamp() != self._stamp
        ):
            self.check_unchanged()
        elif known := cache.read(key := self._fingerprint(), 0, lambda entry: str(entry.index["digest"])):
            self._digest, self._is_vouched = known, True
        elif self._stamp == self.check_unchanged() and self._is_vouched:
            cache.write(key, 0, 0, lambda writer: writer.index.update(digest=self._digest))
        return self._digest

    def _fingerprint(self) -> str:
        """Samples of the content stand in where a file system keeps no true time of the last change."""
        status = self._status()
        fingerprint = hashlib.sha256(repr((status.st_dev, status.st_ino, self._stamp)).encode())
        for start in range(0, len(self.data), -(-len(self.data) // _SAMPLES)):
            fingerprint.update(self.data[start : start + mmap.PAGESIZE])
        release_pages(self.data)
        return fingerprint.hexdigest()

    def check_unchanged(self) -> Stamp:
        """The first call fixes the content. Later ones accept the same bytes, whatever was done to the file."""
        now, stamp = time.time_ns(), self._current_stamp()
        if stamp == self._stamp and self._is_vouched:
            return stamp
        written = FileError(f"{self._name} was written to after the model was loaded: load it again")
        if stamp.size != len(self.data):
            raise written
        digest = digest_of(self.data)
        if digest != self._digest if self._digest else self._current_stamp()[:2] != self._stamp[:2]:
            raise written
        self._digest, self._stamp, self._is_vouched = digest, stamp, now - stamp.changed > _COARSEST_CLOCK_NS
        return stamp

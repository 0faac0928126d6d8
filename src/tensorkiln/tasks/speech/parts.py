"""A stretch of a sound file, which libsndfile takes for a whole one."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import IO, Any


@dataclass
class Part:
    file: IO[bytes]
    start: int
    stop: int
    head: bytes = b""
    """Goes before the file's own bytes."""
    shift: int = 0
    """The bits by which the samples lie too low in their words."""
    _position: int = field(default=0, init=False)
    _failure: BaseException | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.head) + self.stop - self.start

    def after(self, offset: int) -> Part:
        """Of one without a head."""
        return Part(self.file, min(self.start + offset, self.stop), self.stop)

    def at(self, offset: int, count: int) -> bytes:
        head, start = self.head[offset : offset + count], self.start + max(offset - len(self.head), 0)
        if start >= self.stop:
            return head
        self.file.seek(start)
        return head + self.file.read(min(count - len(head), self.stop - start))

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = max(offset + (0, self._position, len(self))[whence], 0)

    def readinto(self, buffer: Any) -> int:
        """libsndfile would take an exception for the end of the file, so it is kept for `check`."""
        try:
            content = self.at(self._position, len(buffer))
        except BaseException as failure:
            self._failure, content = failure, b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def check(self) -> None:
        if self._failure:
            raise self._failure

"""Linux's control groups, which ration a container's or a service's processors and memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

MEMBERSHIPS, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def read_settings(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's group and each one above it that has them and sets a limit.

    Version 2 has the one controller "". A container may see its own group at the top, whatever its path.
    """
    with suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in MEMBERSHIPS.read_text().splitlines()):
            path = PurePosixPath(group.lstrip("/"))
            for folder in (path, *path.parents) if controller in controllers.split(",") else ():
                with suppress(OSError, ValueError):  # "max" is no limit
                    texts = [(MOUNT / controller / folder / name).read_text() for name in names]
                    yield list(map(int, " ".join(texts).split()))

"""Where a model's bytes come from: a file, the Hugging Face hub, or memory."""

from __future__ import annotations

import mmap
import os
import posixpath
import weakref
from pathlib import Path

from tensorkiln.errors import ModelError

Location = str | os.PathLike[str] | bytes | bytearray | memoryview
_HUB_SCHEME = "hf://"


class _MappedFile:
    """Stays open, so that a model outlives the deletion or replacement of its file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            weakref.finalize(self, os.close, self.descriptor)
            self.stamp = self.current_stamp()
            if path.is_dir() or not self.stamp[0]:
                raise ModelError(f"{path} is {'a folder' if path.is_dir() else 'empty'}, not a model")
            self.pages = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None

    def current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


class Source:
    """A model's bytes, and those of the files beside it. Files are mapped, not read."""

    def __init__(self, location: Location) -> None:
        self._files: dict[Path, _MappedFile] = {}
        self._path: Path | None = None
        if isinstance(location, bytes | bytearray | memoryview):
            self.name, self.data = "the model's bytes", memoryview(bytes(location))
        elif isinstance(location, str | os.PathLike):
            self.name = os.fspath(location)
            self._path = _download(self.name) if self.name.startswith(_HUB_SCHEME) else Path(self.name)
            self.data = self._map(self._path)
        else:
            raise ModelError(f"a model is a path, bytes or an {_HUB_SCHEME} name, not {type(location).__name__}")

    def beside(self, relative: str) -> memoryview:
        """A file under the model's folder, or under the folder that the model's own link resolves to."""
        if self._path is None:
            raise ModelError(f"the model keeps data in {relative!r}: load it by its path, not from bytes")
        outside = ModelError(f"the model's data file {relative!r} is outside the model's folder")
        if "\0" in relative or posixpath.isabs(relative) or posixpath.normpath(relative).split("/")[0] == "..":
            raise outside
        path = self._path.parent / relative
        if self.name.startswith(_HUB_SCHEME) and not path.exists():
            path = _download(posixpath.join(posixpath.dirname(self.name), posixpath.normpath(relative)))
        path = path.resolve()
        if not any(
            path.is_relative_to(folder) for folder in (self._path.parent.resolve(), self._path.resolve().parent)
        ):
            raise outside
        return self._map(path)

    def _map(self, path: Path) -> memoryview:
        if path not in self._files:
            self._files[path] = _MappedFile(path)
        return memoryview(self._files[path].pages)

    def check_unchanged(self) -> None:
        for file in self._files.values():
            if file.current_stamp() != file.stamp:
                raise ModelError(f"{file.path} was written to after the model was loaded: load it again")

    def release_pages(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            for file in self._files.values():
                file.pages.madvise(mmap.MADV_DONTNEED)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import

    parts = name.removeprefix(_HUB_SCHEME).split("/", 2)
    if len(parts) != 3 or not all(parts):
        raise ModelError(f"{name} is not of the form {_HUB_SCHEME}owner/repo/file")
    try:
        return Path(hf_hub_download("/".join(parts[:2]), parts[2]))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise ModelError(f"cannot download {name}: {error}") from error

"""Where a model's bytes come from: a file, the Hugging Face hub, or memory."""

from __future__ import annotations

import hashlib
import mmap
import os
import posixpath
import stat
import weakref
from pathlib import Path

from tensorkiln.errors import ModelError
from tensorkiln.storage.container import chunks, release_pages

Location = str | os.PathLike[str] | bytes | bytearray | memoryview
MANIFEST = "metadata/MANIFEST"
_HUB_SCHEME = "hf://"
_GIT_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class _MappedFile:
    """Stays open, so that a model outlives the deletion or replacement of its file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not stat.S_ISREG(mode := path.stat().st_mode):  # opening a pipe would wait for its writer
                raise ModelError(f"{path} is {'a folder, not a model' if stat.S_ISDIR(mode) else 'not a regular file'}")
            self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            weakref.finalize(self, os.close, self.descriptor)
            self.stamp = self.current_stamp()
            if not self.stamp[0]:
                raise ModelError(f"{path} is empty, not a model")
            self.pages = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        if self.pages[: len(_GIT_LFS_POINTER)] == _GIT_LFS_POINTER:
            raise ModelError(f"{path} is a Git LFS pointer, not a model: `git lfs pull` fetches the real file")

    def current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


class Source:
    """A model's bytes, and those of the files beside it. Files are mapped, not read."""

    def __init__(self, location: Location) -> None:
        self._files: dict[Path, _MappedFile] = {}
        self._path: Path | None = None
        self._digests: dict[str | None, str] = {}
        self.names_beside: set[str] = set()
        self.folder: Path | None = None
        """Set for a folder that has a manifest, which has no bytes of its own."""
        if isinstance(location, bytes | bytearray | memoryview):
            self.name, self.data = "the model's bytes", memoryview(bytes(location))
        elif isinstance(location, str | os.PathLike):
            self.name = os.fsdecode(location)
            self._path = locate(self.name)
            self.folder = self._path if os.path.lexists(self._path / MANIFEST) else None
            self.data = memoryview(b"") if self.folder else self._map(self._path)
        else:
            raise ModelError(f"a model is a path, bytes or an {_HUB_SCHEME} name, not {type(location).__name__}")

    def beside(self, relative: str) -> memoryview:
        """A file under the model's folder, or under the folder that the model's own link resolves to."""
        if self._path is None:
            raise ModelError(f"the model keeps data in {relative!r}: load it by its path, not from bytes")
        outside = ModelError(f"the model's data file {relative!r} is outside the model's folder")
        if "\0" in relative or posixpath.isabs(relative) or posixpath.normpath(relative).split("/")[0] == "..":
            raise outside
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        path = next((folder / relative for folder in folders if os.path.lexists(folder / relative)), None)
        if path is None and self.name.startswith(_HUB_SCHEME):
            path = _download(posixpath.join(posixpath.dirname(self.name), posixpath.normpath(relative)))
        path = Path(os.path.realpath(path or folders[0] / relative))  # `Path.resolve` raises on a loop of links
        if not any(path.is_relative_to(folder) for folder in folders):
            raise outside
        self.names_beside.add(relative)
        return self._map(path)

    def digest(self, relative: str | None = None) -> str:
        """Of the model's own bytes, or of a file beside it."""
        if relative not in self._digests:
            data, digest = self.data if relative is None else self.beside(relative), hashlib.sha256()
            for chunk in chunks(data):
                digest.update(chunk)
            self._digests[relative] = digest.hexdigest()
        return self._digests[relative]

    def _map(self, path: Path) -> memoryview:
        if path not in self._files:
            self._files[path] = _MappedFile(path)
        return memoryview(self._files[path].pages)

    def check_unchanged(self) -> None:
        for file in self._files.values():
            if file.current_stamp() != file.stamp:
                raise ModelError(f"{file.path} was written to after the model was loaded: load it again")

    def release_pages(self) -> None:
        for file in self._files.values():
            release_pages(memoryview(file.pages))


def locate(name: str) -> Path:
    """The file that a path or a hub name stands for. The hub's files are downloaded once, to its cache."""
    return _download(name) if name.startswith(_HUB_SCHEME) else Path(name)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import

    parts = name.removeprefix(_HUB_SCHEME).split("/", 2)
    if len(parts) != 3 or not all(parts):
        raise ModelError(f"{name} is not of the form {_HUB_SCHEME}owner/repo/file")
    try:
        return Path(hf_hub_download("/".join(parts[:2]), parts[2]))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise ModelError(f"cannot download {name}: {error}") from error

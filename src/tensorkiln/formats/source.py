"""Where a model's bytes come from: a file, the Hugging Face hub, or memory."""

from __future__ import annotations

import functools
import os
import posixpath
from pathlib import Path

from tensorkiln.errors import ModelError
from tensorkiln.formats import hub
from tensorkiln.formats.exported import is_exported_program, saved_program
from tensorkiln.formats.mapped import MappedFile, Stamp, digest_of
from tensorkiln.storage.cache import Cache
from tensorkiln.storage.container import release_pages

Location = str | os.PathLike[str] | bytes | bytearray | memoryview
MANIFEST = "metadata/MANIFEST"
_MOST_LINKS = 40


class Source:
    """A model's bytes, and those of the files beside it.

    Links and the working folder are followed once, when it is opened, so that all of its files are of one model.
    """

    def __init__(self, location: Location) -> None:
        self._files: dict[str | None, MappedFile] = {}
        self._hops: list[Path] = []
        self.folder: Path | None = None
        """Set for a folder that has a manifest, which has no bytes of its own."""
        if is_exported_program(location):
            location = saved_program(location)
        if isinstance(location, bytes | bytearray | memoryview):
            self.name, self.data = "the model's bytes", memoryview(bytes(location))
        elif isinstance(location, str | os.PathLike):
            self.name = os.fsdecode(location)
            self._hops = _hops(self.name)
            if os.path.lexists(self._hops[-1] / MANIFEST):
                self.folder, self.data = self._hops[-1], memoryview(b"")
            else:
                self._files[None] = MappedFile(self._hops[-1], self.name)
                self.data = self._files[None].data
        else:
            raise ModelError(
                f"a model is a path, bytes, an {hub.SCHEME} name or an ExportedProgram, not {type(location).__name__}"
            )

    @property
    def path(self) -> Path | None:
        """Where the file was when it was opened. None for bytes."""
        return self._hops[-1] if self._hops else None

    @property
    def file_name(self) -> str:
        """Its own, not that of a file that it links to."""
        return self._hops[0].name if self._hops else "MODEL"

    @property
    def names_beside(self) -> set[str]:
        """Those that have been asked for."""
        return {name for name in list(self._files) if name is not None}

    def beside(self, relative: str) -> memoryview:
        """A file under the model's folder, or under a folder that the model's own link leads through."""
        if relative not in self._files:
            path = self._find_beside(relative)
            self._files[relative] = MappedFile(path, str(path))
        return self._files[relative].data

    def _find_beside(self, relative: str) -> Path:
        if not self._hops:
            raise ModelError(f"the model keeps data in {relative!r}: load it by its path, not from bytes")
        outside = ModelError(f"the model's data file {relative!r} is outside the model's folder")
        if "\0" in relative or posixpath.isabs(relative) or posixpath.normpath(relative).split("/")[0] == "..":
            raise outside
        folders = [hop.parent for hop in self._hops]
        path = next((folder / relative for folder in folders if os.path.lexists(folder / relative)), None)
        if path is None and self.name.startswith(hub.SCHEME):
            path = hub.download_beside(self.name, self._hops[0], posixpath.normpath(relative))
        path = Path(os.path.realpath(path or folders[0] / relative))  # `Path.resolve` raises on a loop of links
        # The hub's client links a repository's blobs into a store that all repositories share.
        stores = [folder.parent.parent / "blobs" for folder in folders if folder.name == "blobs"]
        if not any(path.is_relative_to(folder) for folder in folders + stores):
            raise outside
        return path

    @functools.cached_property
    def _digest_of_bytes(self) -> str:
        return digest_of(self.data)

    def digest(self, relative: str | None = None, cache: Cache | None = None) -> str:
        """Of the model's own bytes, or of a file beside it, as they first were."""
        if relative is not None:
            self.beside(relative)
        return self._files[relative].digest(cache) if relative in self._files else self._digest_of_bytes

    def check_unchanged(self) -> list[Stamp]:
        return [file.check_unchanged() for file in list(self._files.values())]

    def includes(self, path: Path) -> bool:
        return any(file.is_at(path) for file in list(self._files.values()))

    def release_pages(self) -> None:
        for file in list(self._files.values()):
            release_pages(file.data)


def locate(name: str) -> Path:
    """The file that a path or a hub name stands for. The hub's files are downloaded once, to its cache."""
    return hub.download(name) if name.startswith(hub.SCHEME) else Path(name)


def _hops(name: str) -> list[Path]:
    """The file, and then each that it links to, all by their real folders."""
    path, hops = locate(name), list[Path]()
    try:
        while len(hops) < _MOST_LINKS:
            hops.append(path := Path(os.path.realpath(path.parent), path.name))
            if not path.is_symlink():
                break
            path = path.parent / path.readlink()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    return hops

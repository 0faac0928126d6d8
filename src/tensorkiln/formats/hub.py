"""Names of the Hugging Face hub, and their files. The hub's client is slow to import, so each function does that."""

from __future__ import annotations

import contextlib
import posixpath
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from tensorkiln.errors import ModelError

SCHEME = "hf://"
_PATIENCE_SECONDS, _SILENCE_SECONDS = 1.0, 60.0
_silent_until = 0.0


class HubName(NamedTuple):
    repository: str
    revision: str | None
    path: str

    @staticmethod
    def parse(name: str) -> HubName:
        """A slash within a revision is written %2F, as the hub's own file system has it."""
        owner, _, rest = name.removeprefix(SCHEME).partition("/")
        project, _, path = rest.partition("/")
        project, _, revision = project.partition("@")
        return HubName(f"{owner}/{project}", unquote(revision) or None, path)


def download(name: str) -> Path:
    """Into the client's cache. A file that is there already is used unless the hub tells of a later commit in time."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    repository, revision, file = HubName.parse(name)
    if not file or not all(repository.split("/")):
        raise ModelError(f"{name} is not of the form {SCHEME}owner/repo/file or {SCHEME}owner/repo@revision/file")

    def latest_commit() -> str | None:
        return get_hf_file_metadata(hf_hub_url(repository, file, revision=revision)).commit_hash

    try:
        if isinstance(cached := try_to_load_from_cache(repository, file, revision=revision), str):
            commit = _commit_of(Path(cached), file)
            if revision == commit or _prompt_answer(latest_commit) in (None, commit):
                return Path(cached)
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise ModelError(f"cannot download {name}: {error}") from error


def find(name: str) -> Path | None:
    """As `download`, for a file that need not exist. None too if it is not cached and the hub is silent."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision, file = HubName.parse(name)
    known = try_to_load_from_cache(repository, file, revision=revision)
    if not isinstance(known, str) and (known or time.monotonic() < _silent_until):
        return None
    try:
        return download(name)
    except ModelError:
        return None


def download_beside(name: str, downloaded: Path, relative: str) -> Path:
    """From the same commit as the file that `download(name)` gave."""
    repository, _, file = HubName.parse(name)
    other = posixpath.join(posixpath.dirname(file), relative)
    return download(f"{SCHEME}{repository}@{_commit_of(downloaded, file)}/{other}")


def download_folder(name: str, patterns: Sequence[str], *, waits: bool = False) -> Path:
    """Those of its files that match, or whatever the cache has of it if the hub does not answer: in time, or at all."""
    from huggingface_hub import HfApi, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Quiet(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    repository, revision, inner = HubName.parse(name)

    def snapshot(**options: Any) -> Path:
        wanted = [posixpath.join(inner, pattern) for pattern in patterns]
        root = snapshot_download(repository, revision=revision, allow_patterns=wanted, tqdm_class=Quiet, **options)
        return Path(str(root), inner)

    with contextlib.suppress(OSError, ValueError):
        cached = snapshot(local_files_only=True)
        if not waits and _prompt_answer(lambda: HfApi().model_info(repository, revision=revision).sha) is None:
            return cached
    try:
        return snapshot()
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise ModelError(f"{name} is no file or folder here, and cannot be downloaded: {error}") from error


def _commit_of(downloaded: Path, file: str) -> str:
    """The client keeps a file at snapshots/COMMIT/FILE."""
    return downloaded.parents[posixpath.normpath(file).count("/")].name


def _prompt_answer(ask: Callable[[], str | None]) -> str | None:
    """None for an error or for silence. The client's own timeouts leave out name lookups and retries."""
    global _silent_until
    answers: list[str | None] = []

    def listen() -> None:
        with contextlib.suppress(Exception):
            answers.append(ask())

    if time.monotonic() >= _silent_until:
        asking = threading.Thread(target=listen, daemon=True)
        asking.start()
        asking.join(_PATIENCE_SECONDS)
        if asking.is_alive():
            _silent_until = time.monotonic() + _SILENCE_SECONDS
    return answers[0] if answers else None

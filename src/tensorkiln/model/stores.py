"""The places that keep a model's variants between processes."""

from __future__ import annotations

import functools
import hashlib
import importlib.resources
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from tensorkiln.backends import Backend, CodeFormat
from tensorkiln.formats.source import Source
from tensorkiln.ir.program import ENTROPY_STATE, Port, Signature, fresh_entropy
from tensorkiln.ir.types import Array
from tensorkiln.model.variants import MOST_VARIANTS, Store, Variant
from tensorkiln.storage.cache import Cache
from tensorkiln.storage.container import Container, Writer
from tensorkiln.storage.ports import read_port, read_signature, write_port, write_signature


def write_variant(
    writer: Writer,
    code: dict[str, Any],
    states: dict[str, Array],
    ports: Sequence[Sequence[Port]],
    signature: Signature | None,
) -> dict[str, Any]:
    return {
        "compiled": code,
        "states": {name: writer.add_array(initial) for name, initial in states.items()},
        "ports": [list(map(write_port, side)) for side in ports],
        **write_signature(signature),
    }


def _read_variant(container: Container, document: dict[str, Any], codes: CodeFormat, *, copy: bool) -> Variant:
    states = {name: container.array(stored).copy() for name, stored in document["states"].items()}
    if ENTROPY_STATE in states:
        states[ENTROPY_STATE] = fresh_entropy()
    inputs, outputs = (list(map(read_port, side)) for side in document["ports"])
    executable = codes.read_code(container, document["compiled"], copy=copy)
    return Variant(executable, states, inputs, outputs, read_signature(document))


@functools.cache
def compiler_fingerprint() -> str:
    """Of this package's code, so that an edited copy shares no machine code with the release that it came from."""
    package = sys.modules["tensorkiln"]
    digest = hashlib.sha256(package.__version__.encode())  # a frozen program has no source files
    folders = [importlib.resources.files(package)]
    for folder in folders:
        for item in sorted(folder.iterdir(), key=lambda item: item.name):
            if item.name.endswith((".py", ".pyc")):
                digest.update(item.read_bytes())
            elif item.name != "__pycache__" and item.is_dir():
                folders.append(item)
    return digest.hexdigest()


class Digested(Protocol):
    """What the cache needs of a `Source`."""

    @property
    def folder(self) -> object: ...

    @property
    def names_beside(self) -> Iterable[str]: ...

    def digest(self, relative: str | None = None, cache: Cache | None = None) -> str: ...


def cached(source: Digested, options: object, backend: Backend, *, most: int = MOST_VARIANTS) -> Store | None:
    """None if the cache is off, or cannot hold this model or this backend's code. The `repr` of `options` counts."""
    codes, cache = backend.code_format, Cache.from_environment()
    return _Cached(cache, source, options, codes, most) if codes and cache.limit and not source.folder else None


class _Cached:
    """Entry 0 is the general variant. The key covers the model's own file; each entry lists the files beside it."""

    def __init__(self, cache: Cache, source: Digested, options: object, codes: CodeFormat, most: int) -> None:
        self._cache, self._source, self._options, self._codes, self._most = cache, source, options, codes, most
        self._untaken = set(range(most))

    @functools.cached_property
    def _key(self) -> str:
        digest = self._source.digest(None, self._cache)
        described = repr((digest, self._options, self._codes.cache_key(), compiler_fingerprint()))
        return hashlib.sha256(described.encode(errors="surrogatepass")).hexdigest()

    def _decode(self, container: Container) -> Variant:
        if any(self._source.digest(name, self._cache) != digest for name, digest in container.index["beside"].items()):
            raise ValueError("a file of weights has changed")
        return _read_variant(container, container.index["variant"], self._codes, copy=False)

    def take(self) -> Variant | None:
        for number in sorted(self._untaken):
            if variant := self._cache.read(self._key, number, self._decode):
                self._untaken.remove(number)
                return variant
        return None

    def keep(self, variant: Variant, *, is_general: bool) -> Variant:
        """What was written is read back, so that this process too shares the weights' pages."""
        compiled, token = variant.executable.compiled, os.urandom(16).hex()
        free = (number for number in range(1, self._most) if not self._cache.has(self._key, number))
        size, number = self._codes.stored_bytes(compiled), 0 if is_general else next(free, None)
        if size is None or number is None:
            return variant

        def encode(writer: Writer) -> None:
            writer.index["beside"] = {name: self._source.digest(name) for name in self._source.names_beside}
            code, ports = self._codes.write_code(writer, compiled), (variant.inputs, variant.outputs)
            writer.index["variant"] = write_variant(writer, code, variant.states, ports, variant.signature)
            writer.index["token"] = token

        def decode(container: Container) -> Variant:
            """Another process may have taken the number first, for other inputs."""
            return self._decode(container) if is_general or container.index["token"] == token else variant

        self._untaken.discard(number)
        self._cache.write(self._key, number, size, encode)
        return self._cache.read(self._key, number, decode) or variant


class SavedCode:
    """The machine code in a saved model, in front of the store that takes whatever else has to be compiled.

    The file can be written to at any time, so its weights are copied: to `copies` if there is a cache, through which
    processes share them. That store is never `behind`, whose entries serve loads that do not trust the file.
    """

    def __init__(self, source: Source, codes: CodeFormat, copies: Store | None, behind: Store | None) -> None:
        self._source, self._codes, self._copies, self._behind = source, codes, copies, behind
        self._is_taken = False

    def take(self) -> Variant | None:
        if not self._is_taken:
            self._is_taken = True
            if variant := (self._copies and self._copies.take()) or self._read_best():
                return variant
        return self._behind.take() if self._behind else None

    def _read_best(self) -> Variant | None:
        container = Container(self._source.data, self._source.name)
        with container.decoding():
            own = (code for code in container.index.get("code", ()) if code["compiler"] == compiler_fingerprint())
            usable = (code for code in own if self._codes.fitness(code["needs"]) is not None)
            if not (best := max(usable, key=lambda code: self._codes.fitness(code["needs"]) or 0, default=None)):
                return None
            stamps = self._source.check_unchanged()
            variant = _read_variant(container, best["variant"], self._codes, copy=True)
        self._source.release_pages()
        is_settled = self._source.check_unchanged() == stamps
        return self._copies.keep(variant, is_general=True) if self._copies and is_settled else variant

    def keep(self, variant: Variant, *, is_general: bool) -> Variant:
        return self._behind.keep(variant, is_general=is_general) if self._behind else variant

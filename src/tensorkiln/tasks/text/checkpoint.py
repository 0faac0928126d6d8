"""The tensors of a checkpoint, as views of its files."""

from __future__ import annotations

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.source import Source
from tensorkiln.ir.types import FLOAT32, Array, named_dtype
from tensorkiln.ops.ggml import LAYOUTS
from tensorkiln.tasks.text.description import interpreting
from tensorkiln.tasks.text.folders import Folder

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LENGTH_BYTES = 8


def open_shards(folder: Folder) -> list[Source]:
    names = [WEIGHTS]
    if folder.has(INDEX) and not folder.has(WEIGHTS):
        with interpreting(folder.location(INDEX)):
            names = sorted(set(folder.json(INDEX)["weight_map"].values()))
            if not names or any("/" in name or "\\" in name for name in names):
                raise ValueError("it must name files of its own folder")
    elif not folder.has(WEIGHTS) and any(folder.path.glob("pytorch_model*")):
        raise UnsupportedError(f"{folder.name} has its weights as a PyTorch pickle: save them as {WEIGHTS}")
    return [Source(folder.location(name)) for name in names]


@dataclass(frozen=True)
class Stored:
    """Floats, or rows of bytes in one of GGML's block formats."""

    array: Array
    format: str | None = None

    def floats(self) -> Array:
        return LAYOUTS[self.format].decode(self.array) if self.format else self.array.astype(FLOAT32)


class Checkpoint(ABC):
    """Tensors by the names that transformers gives them. Each must be taken or skipped."""

    is_gguf = False

    def __init__(self, shards: Sequence[Source], names: Iterable[str]) -> None:
        self.shards, self._names = shards, set(names)
        self._untaken = set(self._names)
        self.size = sum(len(shard.data) for shard in shards)

    @abstractmethod
    def _own_name(self, name: str) -> str: ...

    @abstractmethod
    def _read(self, name: str) -> tuple[Stored, tuple[int, ...]]:
        """With the shape of its numbers."""

    def __contains__(self, name: str) -> bool:
        return self._own_name(name) in self._names

    def take(self, name: str, *shape: int) -> Stored:
        if (own := self._own_name(name)) not in self._names:
            raise ModelError(f"the checkpoint lacks the tensor {own}")
        stored, found = self._read(own)
        if found != shape:
            raise ModelError(f"the tensor {own} has shape {found}, where the configuration implies {shape}")
        self._untaken.discard(own)
        return stored

    def skip(self, pattern: str) -> None:
        """The tensors that change no answer, by a regular expression for their own names."""
        self._untaken -= {name for name in self._untaken if re.fullmatch(pattern, name)}

    def check_all_taken(self) -> None:
        if extra := sorted(self._untaken):
            listed = ", ".join(extra[:3]) + (f" and {len(extra) - 3} more" if extra[3:] else "")
            raise UnsupportedError(f"the checkpoint has tensors for which its configuration has no place: {listed}")

    def release_pages(self) -> None:
        for shard in self.shards:
            shard.release_pages()


class Safetensors(Checkpoint):
    def __init__(self, shards: Sequence[Source], prefix: str = "", modules: Sequence[str] = ()) -> None:
        """A model that was saved without its head lacks the `prefix` of its tensors' names.

        The last shards may be those of other `modules`, whose names then go before their tensors'.
        """
        self._entries: dict[str, tuple[dict[str, Any], memoryview]] = {}
        for shard, module in zip(shards, [""] * (len(shards) - len(modules)) + [*modules], strict=True):
            shard.check_unchanged()
            try:  # the library checks the header against the file, but would hand over copies of the tensors
                if shard.path and shard.includes(shard.path):
                    safetensors.safe_open(shard.path, "numpy")
            except FileNotFoundError:
                pass  # it was read once before, and is still mapped
            except safetensors.SafetensorError as error:
                raise ModelError(f"{shard.name} is not a safetensors file, or is cut short: {error}") from None
            start = _LENGTH_BYTES + int.from_bytes(shard.data[:_LENGTH_BYTES], "little")
            header = json.loads(bytes(shard.data[_LENGTH_BYTES:start]))
            for name in header.keys() - {"__metadata__"}:
                modern = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
                self._entries[f"{module}.{modern}" if module else modern] = header[name], shard.data[start:]
        super().__init__(shards, self._entries)
        self._absent = "" if any(name.startswith(prefix) for name in self._entries) else prefix
        self.skip(r".*rotary_emb\.inv_freq")

    def _own_name(self, name: str) -> str:
        return name.removeprefix(self._absent)

    def _read(self, name: str) -> tuple[Stored, tuple[int, ...]]:
        entry, data = self._entries[name]
        if entry["dtype"] not in _TYPES:
            raise UnsupportedError(f"the tensor {name} is of type {entry['dtype']}, not one of {', '.join(_TYPES)}")
        shape = tuple(entry["shape"])
        array = np.frombuffer(data, named_dtype(_TYPES[entry["dtype"]]), math.prod(shape), entry["data_offsets"][0])
        return Stored(np.require(array, requirements="A").reshape(shape)), shape

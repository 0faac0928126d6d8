"""A model as a format hands it over."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.types import Array, DType

ENTROPY_STATE = "random.unseeded"
"""The one state whose initial content is drawn afresh in each process."""
LABELS_KEY = "tensorkiln.labels"
"""In the metadata: the names of the classes, one on each line."""
PROBABILITIES = "probabilities"
"""The output that fine-tuning gives a model."""
HEAD_KEY = "tensorkiln.head"
"""In the metadata: the name of a detector's head."""
INPUTS_KEY = "tensorkiln.inputs"
"""In the metadata: a JSON object that says how each input is prepared, by its name."""


def fresh_entropy() -> Array:
    return np.array([secrets.randbits(32), secrets.randbits(32)], np.uint32)


@dataclass(frozen=True)
class Port:
    """An input or output of a model.

    `shape` holds an int for each fixed dimension and a name for each open one; it is None where even the
    rank is open. For a sequence it is the shape of the elements. A map has a `key_dtype`, and scalar values.
    The integers `q` of a quantised tensor stand for `(q - zero_point) * scale`. Both are tuples where each
    channel has its own, and None where the tensor is not quantised.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None
    kind: Literal["tensor", "sequence", "optional", "optional sequence", "map", "sequence map"] = "tensor"
    key_dtype: DType | None = field(default=None, repr=False)
    scale: float | tuple[float, ...] | None = None
    zero_point: int | tuple[int, ...] | None = None


@dataclass(frozen=True)
class Signature:
    """One of several entry points of a file, which have its variables in common."""

    file: str
    """The digest of the file's content."""
    subgraph: int
    reads: tuple[str, ...]
    """The variables whose values from earlier runs it may use."""
    writes: tuple[str, ...]


class Files(Protocol):
    """What a program was read from."""

    def check_unchanged(self) -> object: ...

    def includes(self, path: Path) -> bool: ...


@dataclass
class Program:
    """A graph of unresolved operators with what its file declares; each variant is specialised from it."""

    graph: Graph
    inputs: list[Port]
    outputs: list[Port]
    tensors: Mapping[str, Value]
    """Every tensor of the main graph by its name in the file."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    sources: Sequence[Files] = ()
    """Constants may be views of these."""
    release_source: Callable[[], None] = lambda: None
    """Gives the mapped file's pages back to the system."""
    inner_ports: Sequence[Port] = ()
    """What the file declares about those of `tensors` that are quantised."""
    donations: Mapping[int, int] = field(default_factory=dict)
    """The positions of outputs, each with that of an input whose array the caller gives up to hold it. Never saved."""
    signature: Signature | None = None
    custom_digest: str | None = ""
    """Of what users' own operators have built in it. None if one of them can only be saved by its name."""
    read_configs: Callable[[], Mapping[str, str]] = dict
    """The texts of the files beside the model that say how its inputs are prepared, by name. It may ask the hub."""
    declared_port: Callable[[str], Port | None] = lambda name: None
    """What the file declares about any other of `tensors`, which may be wrong."""

    def check_source(self) -> list[object]:
        """Raises if a file has other content than was read. Two results differ if a file was touched in between."""
        return [source.check_unchanged() for source in self.sources]

    def all_metadata(self) -> dict[str, str]:
        return {**self.read_configs(), **self.metadata}

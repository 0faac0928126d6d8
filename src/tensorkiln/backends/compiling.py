"""What tools that look inside a compilation need of a backend."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from tensorkiln.backends import Backend, Executable
from tensorkiln.ir.graph import Graph
from tensorkiln.passes.driver import Pass


@runtime_checkable
class CompilingBackend(Backend, Protocol):
    """To `compile` is to run the passes, to `generate`, and to `load`."""

    precision: str

    @property
    def passes(self) -> Sequence[Pass]: ...

    def generate(self, graph: Graph) -> Any: ...

    def load(self, compiled: Any) -> Executable: ...

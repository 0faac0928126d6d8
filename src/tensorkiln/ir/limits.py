"""How much a model may ask for. Each limit is an environment variable, read whenever it is applied."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.errors import UnsupportedError

_LARGEST = 2**62  # machine code holds a limit in a signed word, and adds to it
_CONTROL_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class LimitError(UnsupportedError):
    """A model or a run asks for more than a limit allows."""


@dataclass(frozen=True)
class Limit:
    variable: str
    unit: str
    default: int | Callable[[], int]

    @property
    def most(self) -> int:
        if not (text := os.environ.get(self.variable)):
            return self.default() if callable(self.default) else self.default
        if not text.isdecimal():
            raise UnsupportedError(f"{self.variable}={text!r}: it must be a number of {self.unit}")
        return min(int(text), _LARGEST)

    def refusal(self, what: str, amount: int | None = None) -> LimitError:
        """`what` is the subject of "needs"."""
        needed = "more" if amount is None else f"{amount} {self.unit}, which is more"
        return LimitError(f"{what} needs {needed} than the limit of {self.most} {self.unit}: raise {self.variable}")

    def check(self, what: str, amount: int) -> None:
        if amount > self.most:
            raise self.refusal(what, amount)


@functools.cache
def _machine_memory() -> int:
    """The system promises more than it has, and kills the process that takes it at its word."""
    amounts = [_LARGEST]
    with suppress(AttributeError, ValueError):  # Windows, which promises only what it has
        amounts.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in _CONTROL_GROUP_LIMITS:
        with suppress(OSError, ValueError):
            amounts.append(int(Path(name).read_text()))
    return min(amounts)


TENSOR_BYTES = Limit("TENSORKILN_TENSOR_BYTES", "bytes", 32 << 30)
"""One tensor whose size the model fixes."""
RUN_BYTES = Limit("TENSORKILN_RUN_BYTES", "bytes", _machine_memory)
"""The intermediate tensors and the outputs of one run."""
FOLDING_BYTES = Limit("TENSORKILN_FOLDING_BYTES", "bytes", 256 << 20)
"""What loading computes beyond a multiple of the weights that the file holds."""
NESTING = Limit("TENSORKILN_NESTING", "levels", 64)
"""Subgraphs and function calls within each other."""
NODES = Limit("TENSORKILN_NODES", "nodes", 1_000_000)
"""With functions inlined and each operator taken apart into core operators."""
ZIP_BYTES = Limit("TENSORKILN_ZIP_BYTES", "bytes", 256 << 20)
"""What a zip's members expand to beyond a multiple of the zip's own size."""

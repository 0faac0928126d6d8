"""How much a model may ask for. Each limit is an environment variable, read whenever it is applied."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tensorkiln.errors import UnsupportedError
from tensorkiln.system.control_groups import memory_limits

_LARGEST = 2**62  # machine code holds a limit in a signed word, and adds to it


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
def machine_memory() -> int:
    """The bytes of physical memory, or as many as the process's control groups allow.

    The system promises more than it has, and kills the process that takes it at its word.
    """
    return min(amount for amount in (_LARGEST, _physical_memory(), *memory_limits()) if amount > 0)


def _physical_memory() -> int:
    """Not positive where the system does not tell."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its length
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    with suppress(OSError, ValueError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return 0


TENSOR_BYTES = Limit("TENSORKILN_TENSOR_BYTES", "bytes", 32 << 30)
"""One tensor whose size the model fixes."""
RUN_BYTES = Limit("TENSORKILN_RUN_BYTES", "bytes", machine_memory)
"""The intermediate tensors and the outputs of one run."""
FOLDING_BYTES = Limit("TENSORKILN_FOLDING_BYTES", "bytes", 256 << 20)
"""What loading computes beyond a multiple of the weights that the file holds."""
NESTING = Limit("TENSORKILN_NESTING", "levels", 64)
"""Subgraphs and function calls within each other."""
NODES = Limit("TENSORKILN_NODES", "nodes", 1_000_000)
"""With functions inlined and each operator taken apart into core operators."""
ZIP_BYTES = Limit("TENSORKILN_ZIP_BYTES", "bytes", 256 << 20)
"""What a zip's members expand to beyond a multiple of the zip's own size."""
SOUND_BYTES = Limit("TENSORKILN_SOUND_BYTES", "bytes", 1 << 30)
"""A sound that is decoded whole, as one channel of float32."""

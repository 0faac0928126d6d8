"""Memory from the operating system, and arrays over it."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import sys

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir.types import Array, DType

HUGE_PAGE = 2 << 20


def allocate_pages(size: int) -> Array:
    """Zeroed bytes on a huge-page boundary. All but the first 2 MB are huge pages, to spare the TLB."""
    try:
        pages = mmap.mmap(-1, size + HUGE_PAGE, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise Error(f"cannot allocate {size} bytes") from None
    block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE") and size > HUGE_PAGE:
        with contextlib.suppress(OSError):  # a kernel built without them
            pages.madvise(mmap.MADV_HUGEPAGE, start + HUGE_PAGE, size - HUGE_PAGE)
    return block[start : start + size]


def trim_heap() -> None:
    """glibc would keep what the compiler has freed."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def array_at(address: int, dtype: DType, shape: tuple[int, ...]) -> Array:
    """A view of native memory."""
    size = math.prod(shape) * dtype.itemsize
    memory = memoryview((ctypes.c_char * size).from_address(address) if size else bytearray())
    return np.frombuffer(memory, dtype).reshape(shape)

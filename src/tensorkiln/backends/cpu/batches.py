"""Compiles kernels on a second thread while later ones are being written: LLVM runs without the interpreter's lock."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from tensorkiln.backends.cpu.code import Code, module_text
from tensorkiln.backends.cpu.linker import compile_object
from tensorkiln.backends.cpu.target import Target

KERNEL_ATTRIBUTES = '"prefer-vector-width"="512" "min-legal-vector-width"="512" "no-builtins"'
_BATCH_INSTRUCTIONS = 6000  # each batch waits for the interpreter's lock some twenty times


class KernelBatches:
    """The thread starts with the first full batch, and has ended when the `with` block has."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._waiting: dict[str, Code] = {}
        self._thread = ThreadPoolExecutor(1)
        self._compiled: list[Future[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    def add(self, name: str, code: Code) -> None:
        self._waiting[name] = code
        if sum(each.length for each in self._waiting.values()) >= _BATCH_INSTRUCTIONS:
            self._compiled.append(self._thread.submit(compile_object, self._take(), self._target))

    def _take(self) -> str:
        functions, self._waiting = self._waiting, {}
        return module_text(functions, KERNEL_ATTRIBUTES)

    def objects(self) -> list[bytes]:
        last = [compile_object(self._take(), self._target)] if self._waiting else []
        return [*(future.result() for future in self._compiled), *last]

"""What the frozen layers give for each copy of each example, kept on disk, as it may be larger than the pictures."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir.types import Array


class Store:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[tuple[int, int], int] = {}
        self._like: list[Array] = []

    def close(self) -> None:
        with suppress(OSError):  # what a full disk has left unwritten
            self._file.close()

    def add(self, example: int, copy: int, arrays: Sequence[Array]) -> None:
        self._like, self._places[example, copy] = [np.atleast_1d(array) for array in arrays], self._file.tell()
        try:
            self._file.writelines(array.tobytes() for array in arrays)
            self._file.flush()
        except OSError as error:
            raise Error(f"cannot keep the activations in {tempfile.gettempdir()}: {error.strerror}") from None

    def rows(self, examples: Array, copies: Array) -> list[Array]:
        """Once all have been added."""
        batches = [np.empty((len(examples), *array.shape), array.dtype) for array in self._like]
        for row, key in enumerate(zip(examples.tolist(), copies.tolist(), strict=True)):
            self._file.seek(self._places[key])
            for batch in batches:
                self._file.readinto(batch[row].view(np.uint8).data)
        return [batch.reshape(-1, *batch.shape[2:]) for batch in batches]

"""Items: whole files, or the rows of tables, read in order."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.errors import Error, InputError
from tensorkiln.tools.batch.columns import Columns
from tensorkiln.tools.batch.listing import InputFile, Task
from tensorkiln.tools.batch.shards import Rows
from tensorkiln.tools.batch.tables import TableReader


@dataclass(frozen=True)
class Piece:
    """Items of one file: rows of a table, with the columns that are `fed` to each input, or else the whole file."""

    file: InputFile
    rows: Rows
    fed: Mapping[str, Sequence[str]] | None = None

    def items(self) -> Iterator[Item]:
        return (Item(self, position) for position in range(len(self.rows.numbers)))


@dataclass(frozen=True, slots=True)
class Item:
    piece: Piece
    position: int

    @property
    def failure(self) -> str | None:
        """Why its row cannot be read."""
        return self.piece.rows.failures[self.position]

    def regular_path(self) -> str:
        """Of an item that is a whole file."""
        if not os.path.isfile(path := self.piece.file.path):  # opening a pipe would wait for its writer
            raise InputError(f"cannot read {path}: it is not a regular file, or a link to one")
        return path


class Reader:
    """For one thread. `columns` is None unless the inputs are tables."""

    def __init__(self, inputs: str, columns: Columns | None) -> None:
        self._inputs, self._fed = inputs, columns.fed if columns else {}
        names = {name for names in self._fed.values() for name in names}
        self._tables = TableReader(names, columns.kept) if columns else None

    def read(self, task: Task) -> list[Piece]:
        if not os.path.exists(self._inputs):  # which is no fault of any item
            raise Error(f"{self._inputs} is not there: it has been moved, or this computer does not share it")
        if self._tables is None:
            return [Piece(span.file, Rows([None], [], {}, [None])) for span in task]
        return [Piece(span.file, rows, self._fed) for span in task for rows in self._tables.read(span)]

"""What the readers of text files share."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from tensorkiln.errors import InputError

CSV_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv"), (".jsonl", ".ndjson")
Record = dict[str, Any] | str
"""A row's cells by column, or why it cannot be read."""


@contextmanager
def open_text(path: str) -> Iterator[IO[str]]:
    check_regular(path)
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError("it is not text in UTF-8: save it in that encoding") from None


def check_regular(path: str) -> None:
    if not os.path.isfile(path):  # opening a pipe would wait for its writer
        raise InputError("it is not a regular file")


def storable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which a Parquet string may not."""
    return text.encode(errors="backslashreplace").decode()

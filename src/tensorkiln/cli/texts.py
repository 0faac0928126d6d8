"""The texts that a command reads: the lines of a file, or a table's column."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.cli import files
from tensorkiln.errors import InputError
from tensorkiln.system.packages import require_packages
from tensorkiln.tools.batch.listing import InputFile, share_out, stamp, table_kind

if TYPE_CHECKING:
    import pyarrow as pa

_ROWS_AT_A_TIME = 256


@contextmanager
def open_texts(path: str, column: str | None) -> Iterator[tuple[Iterator[str], int | None]]:
    """One for each line or row, and their count where it is known."""
    if column is not None:
        yield _open_column(path, column)
        return
    if table_kind(path):
        advice = "name its texts with --column, or give it on standard input to take each line as a text"
        raise InputError(f"{path} is a table: {advice}")
    with ExitStack() as stack:
        is_piped = path == files.STANDARD_INPUT
        with _reading(name := "standard input" if is_piped else path):
            content = files.standard_input() if is_piped else stack.enter_context(open(path, "rb"))
        stack.callback((text := io.TextIOWrapper(content, "utf-8-sig")).detach)
        yield _lines(text, name), None


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"cannot read {name}: it is not text in UTF-8: save it in that encoding") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None


def _lines(text: Iterator[str], name: str) -> Iterator[str]:
    with _reading(name):
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise InputError(f"cannot read {name}: line {number} holds a NUL, so it is not text in UTF-8")
            yield line.removesuffix("\n")


def _open_column(path: str, column: str) -> tuple[Iterator[str], int]:
    if not table_kind(path):
        raise InputError(f"--column needs a .csv, .tsv, .jsonl or .parquet file, not {path}")
    if not os.path.exists(path):
        raise InputError(f"cannot read {path}: there is no such file")
    require_packages("reading a table", "tensorkiln[batch]", "pyarrow")
    from tensorkiln.tools.batch.tables import scan_tables

    _, [(file, schema)] = scan_tables([InputFile(path, path, stamp(path))])
    if (count := schema.names.count(column)) != 1:
        found = f"{count} columns" if count else "no column"
        raise InputError(f"{path} has {found} named {column!r}: its columns are {', '.join(map(repr, schema.names))}")
    _check_is_text(file, schema.field(column))
    return _cells(file, column), file.items


def _check_is_text(file: InputFile, field: pa.Field) -> None:
    import pyarrow as pa

    from tensorkiln.tools.batch.shards import LISTS, role

    is_nested = role(field) == LISTS and table_kind(file.name) != "csv"
    type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if is_nested or type not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        raise InputError(
            f"column {field.name!r} of {file.name} holds {'lists or objects' if is_nested else type}, not text"
        )


def _cells(file: InputFile, column: str) -> Iterator[str]:
    """A null is an empty text, as it would be in a CSV file."""
    import pyarrow as pa

    from tensorkiln.tools.batch.tables import TableReader

    reader, empty = TableReader((), [pa.field(column, pa.large_string())]), 0
    for [span] in share_out([file], np.ones(file.items, bool), _ROWS_AT_A_TIME):
        for rows in reader.read(span):
            if failure := next(filter(None, rows.failures), None):
                raise InputError(f"cannot read {file.name}: {failure}")
            texts = [text or "" for text in rows.kept[0].to_pylist()]
            empty += texts.count("")
            yield from texts
    if empty:
        warnings.warn(f"{empty:,} of {file.items:,} rows have no {column!r}, and count as empty texts", stacklevel=1)

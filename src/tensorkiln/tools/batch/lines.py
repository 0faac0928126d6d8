"""A text file as input: a table of one column, with a row for each line, even a blank one."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa

from tensorkiln.tables.records import Record, open_text
from tensorkiln.tools.batch.shards import Contents

TEXT = "text"


def read_records(path: str) -> Iterator[Record]:
    with open_text(path) as file:
        yield from ({TEXT: line.rstrip("\r\n")} for line in file)


def scan(path: str) -> Contents:
    return Contents(sum(1 for _ in read_records(path)), pa.schema([(TEXT, pa.string())]))

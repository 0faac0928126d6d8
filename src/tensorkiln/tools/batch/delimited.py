"""What a CSV file holds."""

from __future__ import annotations

import warnings

import pyarrow as pa

from tensorkiln.tables.delimited import find_heading, records_below, unnamed
from tensorkiln.tables.numerals import is_list, shows_decimal_comma
from tensorkiln.tables.records import open_text
from tensorkiln.tools.batch.shards import LISTS, ROLE, Contents


def scan(path: str) -> Contents:
    rows, has_decimal_commas = 0, False
    firsts: dict[str, str] = {}
    with open_text(path) as file:
        heading = find_heading(file, path)
        for record in records_below(file, heading):
            rows += 1
            for name, cell in record.items() if isinstance(record, dict) else ():
                has_decimal_commas = has_decimal_commas or shows_decimal_comma(cell)
                if cell and name not in firsts:
                    firsts[name] = cell
    if heading.titles:
        warnings.warn(f"the heading of {path} is taken to be line {heading.line}, below a title", stacklevel=1)
    names = [name for at, name in enumerate(heading.names) if name in firsts or name != unnamed(at)]
    roles = [{ROLE: LISTS} if is_list(firsts.get(name, "")) else None for name in names]
    fields = [pa.field(name, pa.string(), metadata=role) for name, role in zip(names, roles, strict=True)]
    return Contents(rows, pa.schema(fields), has_decimal_commas)

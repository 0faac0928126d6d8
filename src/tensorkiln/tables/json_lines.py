"""JSON Lines as input: an object on each line."""

from __future__ import annotations

import json
from collections.abc import Iterator

from tensorkiln.tables.records import Record, open_text, storable


def read_records(path: str) -> Iterator[Record]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield _record(line, number)


def _record(line: str, number: int) -> Record:
    try:
        content = json.loads(line.lstrip("\ufeff"))  # files that are joined keep their byte-order marks
    except (ValueError, RecursionError) as error:
        return f"line {number} is not JSON: {getattr(error, 'msg', error)}"
    if not isinstance(content, dict):
        return f'line {number} is not an object, such as {{"x": [1, 2]}}'
    return {storable(name): value for name, value in content.items()}

"""Which columns feed the model, and which are copied to the results."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import STRING
from tensorkiln.tables.numerals import is_numeric
from tensorkiln.tools.batch.kept import Holder, common_type
from tensorkiln.tools.batch.listing import InputFile
from tensorkiln.tools.batch.shards import INDEX, LISTS, ROW_NUMBERS, role
from tensorkiln.tools.batch.tables import read_column

_Fields = Mapping[str, Sequence[pa.Field]]
"""Each column, as each file that has it declares it."""

_MOST_NAMES_SHOWN = 12
_CELLS_LOOKED_AT = 1024


@dataclass(frozen=True)
class Columns:
    fed: dict[str, list[str]]
    """By input: its column, or one for each of its elements."""
    kept: list[pa.Field]
    pictures: list[str]
    """The inputs whose cells are files."""


def choose_columns(
    schemas: Sequence[tuple[InputFile, pa.Schema]],
    ports: Sequence[Port],
    given: Mapping[str, Sequence[str]],
    keep: Sequence[str],
    *,
    are_texts: bool = False,
) -> Columns:
    """Of all the files together. Any one may lack a column, or have it in another type.

    Inputs that `are_texts` take one column each.
    """
    holders: dict[str, list[Holder]] = {}
    for file, schema in schemas:
        for field in schema:
            holders.setdefault(field.name, []).append(
                (file, pa.field(field.name, _decoded(field.type), True, field.metadata))
            )
    fields = {name: [field for _, field in found] for name, found in holders.items()}
    if unknown := [name for name in keep if name not in fields]:
        raise InputError(f"there is no column {unknown[0]!r}: {_listed(fields)}")
    fed = _by_name(fields, ports, given)
    fed = _with_texts(fed, fields, ports, holders) if are_texts else _with_tensors(fed, fields, ports)
    used = {name for names in fed.values() for name in names}
    if not keep:
        plain = (name for name in fields if name not in used and not any(map(_is_bulky, fields[name])))
        keep = [name for name in plain if any(role(field) != ROW_NUMBERS for field in fields[name])]
    for name in (*used, *keep):
        if len({file for file, _ in holders[name]}) < len(holders[name]):
            raise InputError(f"the table has more than one column {name!r}")
    kept = [pa.field(name, common_type(holders[name], read_column)) for name in dict.fromkeys(keep)]
    takers = [port.name for port in ports if port.name in fed and port.dtype != STRING]
    return Columns(fed, kept, [name for name in takers if any(map(_holds_files, fields[fed[name][0]]))])


def _by_name(fields: _Fields, ports: Sequence[Port], given: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    inputs = [port.name for port in ports]
    if unknown := [name for name in given if name not in inputs]:
        raise InputError(f"--column names the input {unknown[0]!r}, but the model takes {', '.join(map(repr, inputs))}")
    return {
        name: [part for text in given.get(name, [name]) for part in _named(text, fields)]
        for name in inputs
        if name in given or name in fields
    }


def _with_tensors(fed: dict[str, list[str]], fields: _Fields, ports: Sequence[Port]) -> dict[str, list[str]]:
    stored = [name for name in fields if role(fields[name][0]) not in (INDEX, ROW_NUMBERS)]
    candidates = [name for name in stored if any(map(_is_bulky, fields[name]))] or stored
    if len(ports) == len(candidates) == 1 and not fed:
        fed = {ports[0].name: candidates}
    if missing := [port.name for port in ports if port.name not in fed and not port.kind.startswith("optional")]:
        forms = f"--column {missing[0]}=COLUMN, or a column for each element as {missing[0]}=A,B,C or {missing[0]}=A..C"
        raise InputError(f"say which column is input {missing[0]!r}, as {forms}: {_listed(fields)}")
    return fed


def _with_texts(
    fed: dict[str, list[str]], fields: _Fields, ports: Sequence[Port], holders: Mapping[str, Sequence[Holder]]
) -> dict[str, list[str]]:
    """The last input may be the only column of text that is left."""
    if several := [name for name, columns in fed.items() if len(columns) > 1]:
        raise InputError(f"the {several[0]} is one column, but --column gives {len(fed[several[0]])}")
    missing = [port.name for port in ports if port.name not in fed]
    if missing == [ports[-1].name]:
        left = [name for name in fields if [name] not in fed.values() and any(map(_is_text, fields[name]))]
        if len(left := [name for name in left if len(left) == 1 or _has_words(holders[name])]) == 1:
            return fed | {missing[0]: left}
    if missing:
        raise InputError(f"say which column is the {missing[0]}, as --column {missing[0]}=COLUMN: {_listed(fields)}")
    return fed


def _has_words(holders: Sequence[Holder]) -> bool:
    """In CSV, a column of numbers is of text too."""
    arrays = (values for holder in holders if _is_text(holder[1]) for values in read_column(*holder))
    cells = (cell.strip() for values in arrays for cell in values.drop_null().to_pylist())
    return not all(map(is_numeric, itertools.islice(filter(None, cells), _CELLS_LOOKED_AT)))


def _named(text: str, fields: _Fields) -> list[str]:
    """A column's name; or several, with commas, of which "A..C" stands for all from A to C."""
    names, chosen = list(fields), []
    for part in [text] if text in fields else text.split(","):
        ends = [part] if part in fields else part.split("..", 1)
        if unknown := [name for name in ends if name not in fields]:
            raise InputError(f"there is no column {unknown[0]!r}: {_listed(fields)}")
        if not (between := names[names.index(ends[0]) : names.index(ends[-1]) + 1]):
            raise InputError(f"the column {ends[0]!r} comes after {ends[-1]!r}: {_listed(fields)}")
        chosen += between
    return chosen


def _listed(fields: _Fields) -> str:
    names = [repr(name) for name in fields if role(fields[name][0]) != ROW_NUMBERS]
    more = f" and {len(names) - _MOST_NAMES_SHOWN} more" * (len(names) > _MOST_NAMES_SHOWN)
    return f"the table has {', '.join(names[:_MOST_NAMES_SHOWN]) or 'no columns'}{more}"


def _decoded(type: pa.DataType) -> pa.DataType:
    return type.value_type if pa.types.is_dictionary(type) else type


def _stored_type(field: pa.Field) -> pa.DataType:
    return _decoded(getattr(field.type, "storage_type", field.type))


def _is_text(field: pa.Field) -> bool:
    return not role(field) and field.type in (pa.string(), pa.large_string(), pa.string_view())


def _is_bulky(field: pa.Field) -> bool:
    return role(field) == LISTS or pa.types.is_nested(_stored_type(field)) or _holds_files(field)


def _holds_files(field: pa.Field) -> bool:
    type = _stored_type(field)
    if pa.types.is_struct(type) and type.get_field_index("bytes") >= 0:
        type = type.field("bytes").type
    return bool(pa.types.is_binary(type) or pa.types.is_large_binary(type))

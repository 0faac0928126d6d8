"""The fields of a request under /v1. Those that would change the answer and are not built are refused."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from tensorkiln.errors import InputError
from tensorkiln.system.documents import without_nulls
from tensorkiln.tools.serve.long_json import parse_object

Unbuilt: TypeAlias = Mapping[str, tuple[object, ...]]
"""Fields of OpenAI's and of other servers, each with the values that ask for nothing."""


def switched_off(names: str) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), (False, "", [], {}, "none"))


def check_built(name: str, value: object, unbuilt: Unbuilt) -> None:
    if name in unbuilt and value not in unbuilt[name]:
        raise InputError(f"{name} is {value!r:.80}, which is not supported")


def read_fields(body: bytearray, unbuilt: Unbuilt) -> dict[str, Any]:
    """A field that is null counts as absent, but a null within a schema is a value like any other."""
    fields = without_nulls(parse_object(body, len(body), keeps_nulls=True))
    for name in unbuilt:
        if name in fields:
            check_built(name, fields[name], unbuilt)
    return fields

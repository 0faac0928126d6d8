"""A model's inputs and outputs as JSON."""

from typing import Any, get_args, get_type_hints

from tensorkiln.ir.program import Port
from tensorkiln.ir.types import named_dtype


def write_port(port: Port) -> dict[str, Any]:
    fields = {name: content for name, content in vars(port).items() if content is not None}
    return fields | {name: fields[name].name for name in ("dtype", "key_dtype") if name in fields}


def read_port(document: dict[str, Any]) -> Port:
    fields: dict[str, Any] = {name: tuple(item) if isinstance(item, list) else item for name, item in document.items()}
    fields |= {name: named_dtype(fields[name]) for name in ("dtype", "key_dtype") if name in fields}
    port = Port(fields.pop("name"), fields.pop("dtype", None), fields.pop("shape", None), **fields)
    sizes_fit = all(isinstance(size, str) or (isinstance(size, int) and size >= 0) for size in port.shape or ())
    types_fit = isinstance(port.name, str) and isinstance(port.shape, tuple | None)
    if not types_fit or not sizes_fit or port.kind not in get_args(get_type_hints(Port)["kind"]):
        raise ValueError(f"{port} is no input or output")
    return port

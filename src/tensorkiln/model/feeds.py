"""Checks what a caller feeds to a model against the model's inputs."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.dlpack import from_dlpack, has_dlpack
from tensorkiln.ir.program import Port
from tensorkiln.ir.symbols import LARGEST_EXTENT
from tensorkiln.ir.types import STRING, Array, DType, is_float

_MOST_REMEMBERED_FORMS = 256
_form_of = operator.attrgetter("__class__", "dtype", "shape")


class FeedChecker:
    """Remembers the types and shapes that it has let through unchanged, since checking takes microseconds."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self._ports, self._names = ports, [port.name for port in ports]
        self._passed: set[tuple[Any, ...]] = set()

    def accept(self, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            arrays = list(map(feeds.__getitem__, self._names))
            form = (type(feeds), len(feeds), *map(_form_of, arrays))
            if form in self._passed:
                return arrays
        except (AttributeError, LookupError, TypeError, ValueError):
            return accept_feeds(self._ports, feeds)
        accepted = accept_feeds(self._ports, feeds)
        if all(map(operator.is_, accepted, arrays)) and len(feeds) == len(arrays):
            if len(self._passed) >= _MOST_REMEMBERED_FORMS:
                self._passed.clear()
            self._passed.add(form)
        return accepted


def accept_feeds(ports: Sequence[Port], feeds: Mapping[str, Any]) -> list[Any]:
    """The inputs in the ports' order."""
    names = [port.name for port in ports]
    expected = f"the model takes {', '.join(map(repr, names)) or 'no inputs'}"
    if not isinstance(feeds, Mapping):
        raise InputError(f"the inputs come as a dict from name to array, not as {type(feeds).__name__}: {expected}")
    if unknown := [name for name in feeds if name not in names]:
        raise InputError(f"there is no input {', '.join(map(repr, unknown))}: {expected}")
    if missing := [port.name for port in ports if port.name not in feeds and not port.kind.startswith("optional")]:
        raise InputError(f"the input {', '.join(map(repr, missing))} is missing: {expected}")
    return [_accept(port, feeds.get(port.name)) for port in ports]


def _accept(port: Port, given: Any) -> Any:
    if given is None and port.kind.startswith("optional"):
        return None
    accept_item = _accept_tensor if port.key_dtype is None else _accept_map
    if "sequence" not in port.kind:
        return accept_item(port, given)
    if not isinstance(given, list | tuple):
        items = "arrays" if port.key_dtype is None else "dicts"
        raise InputError(f"input {port.name!r} is a {type(given).__name__}, where a list of {items} is expected")
    return [accept_item(port, item) for item in given]


def _accept_map(port: Port, given: Any) -> dict[Any, Any]:
    if not isinstance(given, Mapping):
        raise InputError(f"input {port.name!r} is a {type(given).__name__}, where a dict is expected")

    def scalars(part: str, dtype: DType | None, items: Iterable[Any]) -> list[Any]:
        return [_accept_tensor(Port(f"{port.name}.{part}", dtype, ()), _plain(item)).item() for item in items]

    keys, values = scalars("keys", port.key_dtype, given), scalars("values", port.dtype, given.values())
    return dict(zip(keys, values, strict=True))


def _plain(item: Any) -> Any:
    return item.item() if isinstance(item, np.generic) else item


def _accept_tensor(port: Port, given: Any) -> Array:
    assert port.dtype is not None
    try:
        is_foreign = not isinstance(given, np.ndarray) and has_dlpack(given)
        array = from_dlpack(given, f"input {port.name!r}") if is_foreign else np.asarray(given)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise InputError(f"input {port.name!r} is not an array: {error}") from None
    if port.dtype == STRING and array.dtype.kind in "OSUT":
        array = _strings(port, array if is_foreign else np.asarray(given, object))  # NumPy's strings drop final NULs
    elif isinstance(given, list | tuple | int | float) and not isinstance(given, np.generic):
        array = _literal(array, port.dtype)
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype != port.dtype:
        raise InputError(f"input {port.name!r} has dtype {array.dtype}, where {port.dtype} is expected")
    if port.shape is not None:
        pairs = list(zip(port.shape, array.shape, strict=False))
        fixed = port.kind == "tensor" and any(isinstance(size, int) and size != extent for size, extent in pairs)
        if fixed or array.ndim != len(port.shape):
            shape = f"({', '.join(map(str, port.shape))})"
            raise InputError(f"input {port.name!r} has shape {array.shape}, where {shape} is expected")
    if max(array.shape, default=0) > LARGEST_EXTENT:
        raise InputError(f"input {port.name!r} has shape {array.shape}; an axis holds at most {LARGEST_EXTENT}")
    return array


def _literal(array: Array, dtype: np.dtype[Any]) -> Array:
    """Python's numbers have no width: they take the input's type, if that keeps them."""
    if array.dtype.kind not in "biuf" or dtype == STRING:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    return converted if is_float(dtype) or np.array_equal(converted, array) else array


def _strings(port: Port, array: Array) -> Array:
    items = [
        item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in array.ravel().tolist()
    ]
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"input {port.name!r} holds objects that are not strings")
    return np.array(items, object).reshape(array.shape)

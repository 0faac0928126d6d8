"""A table's cells as a model's inputs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyarrow as pa

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import STRING, Array, is_float
from tensorkiln.model.feeds import _literal
from tensorkiln.tables import numerals
from tensorkiln.tools.batch.shards import Cells

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def item_shape(port: Port) -> list[int] | None:
    """With a batch of one, if no more than the batch axis is open."""
    sizes = [size if axis or isinstance(size, int) else 1 for axis, size in enumerate(port.shape or ())]
    fixed = [size for size in sizes if isinstance(size, int)]
    return fixed if fixed == sizes and port.shape is not None else None


def cell_value(cells: Cells, position: int) -> Any:
    """None, an array, the bytes of a file, or what JSON can hold."""
    if isinstance(cells, list):
        return cells[position]
    return None if (cell := cells[position : position + 1]).null_count else _arrow_value(cell)


def as_input(value: Any, port: Port, *, has_decimal_commas: bool) -> Any:
    """A cell's numbers count as having no width, and its flat lists as having no shape."""
    if value is None:
        raise InputError("it is null, or missing")
    assert port.dtype is not None
    shape = item_shape(port)
    if isinstance(value, str) and port.dtype != STRING:
        if shape is not None and math.prod(shape) == 1 and "[" not in value:
            value = numerals.number(value, has_decimal_commas=has_decimal_commas)
        elif is_float(port.dtype) and numerals.may_be_one_decimal(value):
            raise InputError(f"{value!r} may be one number or two: write a list in brackets, with decimal points")
        else:
            value = numerals.split_list(value)
    array = value if isinstance(value, np.ndarray) else np.array(value, object)
    array = _literal(_uniform(array, port) if array.dtype == object else array, port.dtype)
    if "sequence" in port.kind:
        return list(array)
    return array.reshape(shape) if array.ndim <= 1 and shape is not None and math.prod(shape) == array.size else array


def as_element(value: Any, port: Port, *, has_decimal_commas: bool) -> Any:
    """The cell of one of several columns that together are an input."""
    if value is None or np.ndim(value) or isinstance(value, dict | bytes):
        raise InputError("it is null, or missing" if value is None else "it is not a single value")
    if isinstance(value, str) and port.dtype != STRING:
        return numerals.number(value, has_decimal_commas=has_decimal_commas)
    return value.item() if isinstance(value, np.ndarray) else value


def _uniform(array: Array, port: Port) -> Array:
    """From Python's objects."""
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    for kind, reason in (
        (type(None), "holds a null"),
        (dict, "holds an object"),
        (list, "has lists of different lengths"),
    ):
        if kind in kinds:
            raise InputError(f"it {reason}")
    if port.dtype == STRING:
        return array
    return np.array([numerals.number(item) if isinstance(item, str) else item for item in items]).reshape(array.shape)


def _arrow_value(cell: pa.Array) -> Array | bytes | str:
    """Of a column of one row."""
    type = cell.type
    if cell.null_count:
        raise InputError("it is null")
    if isinstance(type, pa.FixedShapeTensorType):
        return _permuted(_dense(cell.storage).reshape(type.shape), type.permutation)
    if isinstance(type, pa.BaseExtensionType):
        return _arrow_value(cell.storage)
    if pa.types.is_struct(type):
        members = dict(zip((field.name for field in type), cell.flatten(), strict=True))
        if "bytes" in members:  # a picture, as Hugging Face's datasets store it
            return _arrow_value(members["bytes"])
        if members.keys() - {"permutation"} == {"data", "shape"}:
            order = _dense(members["permutation"]).tolist() if "permutation" in members else None
            return _permuted(_dense(members["data"]).reshape(_dense(members["shape"])), order)
    array = _dense(cell)
    content: Any = array.item() if not array.ndim else None
    return content if isinstance(content, bytes | str) else array


def _permuted(array: Array, order: list[int] | None) -> Array:
    return array if order is None else array.transpose(order)


def _dense(values: pa.Array) -> Array:
    shape = []
    while isinstance(values.type, _LISTS) and not values.null_count:
        lists, values = values, values.flatten()
        if len(lists) > 1 and len(lists.value_lengths().unique()) > 1:
            raise InputError("its lists are of different lengths")
        shape.append(len(values) // max(len(lists), 1))
    if values.null_count:
        raise InputError("it holds a null")
    if pa.types.is_nested(values.type):
        raise InputError(f"it holds {values.type}, which is neither numbers, text nor a picture")
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)

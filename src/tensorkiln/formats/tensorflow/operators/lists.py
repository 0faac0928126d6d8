"""Tensor arrays and tensor lists, whose elements must have one shape.

A list is the tensor [1, length, *shape], or [0, length] for as long as that shape is not known. An array is such a list
in place of its flow, and its handle says whether it may grow.
"""

from collections.abc import Callable
from typing import Any

from tensorkiln import builder
from tensorkiln.composites import indexing
from tensorkiln.composites.slicing import extents
from tensorkiln.errors import ModelError
from tensorkiln.formats.tensorflow.dtypes import dtype_of
from tensorkiln.formats.tensorflow.messages import DeclaredShape
from tensorkiln.formats.tensorflow.table import imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Shape, Size
from tensorkiln.ir.types import INT32, INT64, DType

_TYPES = "dtype element_dtype"


def _whole(shape: Value | DeclaredShape) -> Shape | None:
    """The elements' shape, if all of it is told."""
    if shape is None or (isinstance(shape, Value) and not shape.rank):
        return None
    sizes = builder.sizes(shape)
    return sizes if all(symbols.lower_bound(size) >= 0 for size in sizes) else None


def _unwritten(length: Size, shape: Shape | None, dtype: DType) -> Value:
    return builder.full((0, length) if shape is None else (1, length, *shape), indexing.zero_of(dtype))


def _length(items: Value) -> Size:
    if items.rank < 2:
        raise ModelError(f"{items.type} is no list")
    return items.shape[1]


def _elements(items: Value, shape: Shape | None = None) -> Value:
    """[length, *shape]. Those that were never written are zeros."""
    if items.rank == 2 and builder.active().decide(symbols.equal(items.shape[0], 0)):
        if shape is None:
            raise ModelError("a list is read before its elements have a shape")
        items = _unwritten(_length(items), shape, items.dtype)
    return builder.reshape(items, (_length(items), *items.shape[2:]))


def _resized(elements: Value, length: Size) -> Value:
    kept, none = symbols.minimum(elements.shape[0], length), (0,) * elements.rank
    padded = builder.pad(builder.narrow(elements, 0, 0, kept), none, (length - kept, *none[1:]))
    return builder.reshape(padded, (length, *elements.shape[1:]))


def _written(items: Value, positions: Value, rows: Value, *, grows: bool = False) -> Value:
    """One position takes one element, and a vector of them as many."""
    positions = builder.cast(positions, INT64)
    if not positions.rank:
        positions, rows = builder.unsqueeze(positions, 0), builder.unsqueeze(rows, 0)
    elements = _elements(items, rows.shape[1:])
    if grows:
        reach = builder.size(builder.reduce("maximum", positions, [0])) + 1
        elements = _resized(elements, symbols.maximum(elements.shape[0], reach))
    if builder.active().holds(symbols.equal(positions.shape[0], 0)):
        return builder.unsqueeze(elements, 0)
    builder.active().same_shape(elements.shape[1:], rows.shape[1:], "the elements of one list")
    return builder.unsqueeze(indexing.scatter(elements, [positions], rows), 0)


def _concatenated(elements: Value) -> list[Value]:
    length, rows, *rest = elements.shape
    return [builder.reshape(elements, (length * rows, *rest)), builder.full((length,), builder.tensor(rows, INT64))]


@imports("TensorArrayV3", results="handle flow", ignores="clear_after_read identical_element_shapes tensor_array_name")
def new_array(
    size: Value, *, dtype: str, element_shape: DeclaredShape = None, dynamic_size: bool = False
) -> list[Value]:
    [length] = extents(size, 1)
    return [builder.tensor(dynamic_size), _unwritten(length, _whole(element_shape), dtype_of(dtype))]


@imports("TensorArrayWriteV3 TensorArrayScatterV3")
def write_array(handle: Value, positions: Value, rows: Value, items: Value) -> Value:
    return _written(items, positions, rows, grows=builder.active().decide(builder.size(handle)))


@imports("TensorArrayReadV3 TensorArrayGatherV3", ignores=_TYPES)
def read_array(handle: Value, positions: Value, items: Value, *, element_shape: DeclaredShape = None) -> Value:
    return builder.gather(_elements(items, _whole(element_shape)), positions)


@imports("TensorArraySizeV3")
def array_length(handle: Value, items: Value) -> Value:
    return list_length(items)


@imports("TensorArrayConcatV3", results="value lengths", ignores=f"{_TYPES} element_shape_except0")
def concatenate_array(handle: Value, items: Value) -> list[Value]:
    return _concatenated(_elements(items))


@imports("TensorListReserve")
def new_list(shape: Value, size: Value, *, element_dtype: str) -> Value:
    [length] = extents(size, 1)
    return _unwritten(length, _whole(shape), dtype_of(element_dtype))


@imports("EmptyTensorList")
def empty_list(shape: Value, most: Value, *, element_dtype: str) -> Value:
    return _unwritten(0, _whole(shape), dtype_of(element_dtype))


@imports("TensorListFromTensor", ignores=_TYPES)
def list_of(x: Value, shape: Value) -> Value:
    return builder.unsqueeze(x, 0)


@imports("TensorListLength")
def list_length(items: Value) -> Value:
    return builder.tensor(_length(items), INT32)


@imports("TensorListSetItem", ignores=_TYPES)
def set_item(items: Value, position: Value, item: Value, *, resize_if_index_out_of_bounds: bool = False) -> Value:
    return _written(items, position, item, grows=resize_if_index_out_of_bounds)


@imports("TensorListScatterIntoExistingList", ignores=_TYPES)
def set_items(items: Value, rows: Value, positions: Value) -> Value:
    return _written(items, positions, rows, grows=True)


@imports("TensorListScatter TensorListScatterV2", ignores=_TYPES)
def scattered_list(rows: Value, positions: Value, shape: Value, size: Value | None = None) -> Value:
    length = symbols.maximum(builder.size(size or 0), 0)
    return _written(_unwritten(length, None, rows.dtype), positions, rows, grows=True)


@imports("TensorListGetItem TensorListGather", ignores=_TYPES)
def get_items(items: Value, positions: Value, shape: Value) -> Value:
    return builder.gather(_elements(items, _whole(shape)), positions)


@imports("TensorListStack", ignores=_TYPES)
def stack_list(items: Value, shape: Value, *, num_elements: int = -1) -> Value:
    if num_elements != -1:
        builder.active().equal(_length(items), num_elements, "the list's length and the declared one")
    return _elements(items, _whole(shape))


@imports("TensorListConcatV2", results="tensor lengths", ignores=_TYPES)
def concatenate_list(items: Value, shape: Value, leading_sizes: Value) -> list[Value]:
    return _concatenated(_elements(items, _whole(shape)))


def _extended(items: Value, rows: Value) -> Value:
    return builder.unsqueeze(builder.concat([_elements(items, rows.shape[1:]), rows], 0), 0)


@imports("TensorListPushBack", ignores=_TYPES)
def push(items: Value, item: Value) -> Value:
    return _extended(items, builder.unsqueeze(item, 0))


@imports("TensorListPopBack", results="output_handle tensor", ignores=_TYPES)
def pop(items: Value, shape: Value) -> list[Value]:
    elements = _elements(items, _whole(shape))
    builder.require(symbols.less(0, elements.shape[0]), "an empty list has no last element")
    last = symbols.maximum(elements.shape[0] - 1, 0)
    return [builder.unsqueeze(builder.narrow(elements, 0, 0, last), 0), builder.pick(elements, 0, last)]


WRITES: dict[str, tuple[int, tuple[int, ...], Callable[..., Any]]] = {
    "TensorArrayWriteV3": (3, (1, 2), write_array),
    "TensorListSetItem": (0, (1, 2), set_item),
    "TensorListPushBack": (0, (1,), _extended),
}
"""For each operator that writes one element: which operand is the list, which tell the element, and the importer that
takes a stack of each of those instead."""

"""The columns of the results, which are the same in every file of a job."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, INT8, STRING, Array, DType, is_float, is_narrow_float, named_dtype

PATH, ROW, ERROR = "path", "row", "error"


@dataclass
class Outcome:
    """An item's identity, and then its outputs or why it has none."""

    path: str
    row: int | None
    outputs: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    remark: str | None = None


class Column(Protocol):
    """Of outputs."""

    @property
    def name(self) -> str: ...

    @property
    def type(self) -> pa.DataType: ...

    def record(self) -> dict[str, Any]:
        """For the job's file, so only what JSON can hold."""

    def cell(self, output: Any) -> Any:
        """Raises if the output does not fit the column."""

    def array(self, cells: Sequence[Any]) -> pa.Array:
        """An item that failed has None."""


@dataclass(frozen=True)
class PlainColumn:
    """Of Python's own values."""

    name: str
    type: pa.DataType

    def record(self) -> dict[str, Any]:
        return {"name": self.name, "type": str(self.type)}

    def cell(self, output: Any) -> Any:
        return output

    def array(self, cells: Sequence[Any]) -> pa.Array:
        return pa.array(cells, self.type)


class VectorColumn(PlainColumn):
    """An item that failed has a vector of nulls: older releases of pyarrow refuse a null list of a fixed size."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__(name, pa.list_(pa.float32(), width))

    def array(self, cells: Sequence[Any]) -> pa.Array:
        nothing = np.zeros(width := self.type.list_size, FLOAT32)
        values = np.concatenate([nothing if cell is None else cell for cell in cells])
        is_absent = np.repeat([cell is None for cell in cells], width)
        return pa.FixedSizeListArray.from_arrays(pa.array(values, pa.float32(), mask=is_absent), width)


@dataclass(frozen=True)
class OutputColumn:
    """Of a model's own output. `rank` counts the levels of lists, without a sequence's own."""

    name: str
    dtype: str
    rank: int
    drops_batch: bool
    is_sequence: bool
    key_dtype: str | None

    @functools.cached_property
    def _stored_dtype(self) -> DType:
        """Types that Parquet lacks are widened exactly. A complex number is a list of its two parts."""
        dtype = named_dtype(self.dtype)
        if is_narrow_float(dtype):
            return FLOAT32
        return np.empty(0, dtype).real.dtype if is_float(dtype) or dtype.kind in "biucO" else INT8

    @property
    def type(self) -> pa.DataType:
        type = _element_type(self._stored_dtype)
        for _ in range(self.rank):
            type = pa.list_(type)
        type = pa.map_(_element_type(named_dtype(self.key_dtype)), type) if self.key_dtype else type
        return pa.list_(type) if self.is_sequence else type

    def record(self) -> dict[str, Any]:
        return asdict(self)

    def cell(self, output: Any) -> Any:
        if output is None or self.key_dtype:
            return output
        return [self._tensor(element).tolist() for element in output] if self.is_sequence else self._tensor(output)

    def _tensor(self, array: Array) -> Array:
        shape = array.shape
        if self.drops_batch:
            if shape[:1] != (1,):
                advice = "the first items gave a batch of one; use --keep-batch-axis"
                raise InputError(f"output {self.name!r} has the shape {shape}, where {advice}")
            array = array[0, ...]
        array = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
        if array.ndim != self.rank:
            raise InputError(f"output {self.name!r} has the shape {shape}, where the first items gave another rank")
        if self._stored_dtype == STRING:
            pa.array(array.ravel(), pa.string())  # raises for what is not UTF-8
        return array.astype(self._stored_dtype, copy=False)

    def array(self, cells: Sequence[Any]) -> pa.Array:
        present = [cell for cell in cells if cell is not None]
        if self.is_sequence or self.key_dtype or not present:
            return pa.array(cells, self.type)
        values = pa.array(np.concatenate(present, axis=None), _element_type(self._stored_dtype))
        shapes = np.array([cell.shape for cell in present], np.int64)
        for axis in reversed(range(self.rank)):
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            values = pa.ListArray.from_arrays(pa.array(np.append(0, lengths.cumsum()), pa.int32()), values)
        if len(present) == len(cells):
            return values
        is_absent = np.array([cell is None for cell in cells])
        return values.take(pa.array(np.cumsum(~is_absent) - 1, mask=is_absent))


def _element_type(dtype: DType) -> pa.DataType:
    return pa.string() if dtype == STRING else pa.from_numpy_dtype(dtype)


def describe_outputs(
    inputs: Sequence[Port], outputs: Sequence[Port], samples: Sequence[Mapping[str, Any]], *, keep_batch_axis: bool
) -> list[OutputColumn]:
    """`samples`, the outputs of the first items, tell what the model leaves open."""
    batch_sizes = set() if keep_batch_axis else {1, *(port.shape[0] for port in inputs if port.shape)}
    columns = []
    for port in {port.name: port for port in outputs}.values():
        results = [sample[port.name] for sample in samples]
        is_sequence = "sequence" in port.kind or any(isinstance(result, list) for result in results)
        tensors = [item for result in results for item in (result if isinstance(result, list) else [result])]
        tensors = [tensor for tensor in tensors if isinstance(tensor, np.ndarray | np.generic)]
        dtype, shape = (tensors[0].dtype, tensors[0].shape) if tensors else (port.dtype or FLOAT32, port.shape or ())
        leads_with_batch = bool(port.shape and port.shape[0] in batch_sizes and shape and not is_sequence)
        drops_batch = leads_with_batch and all(tensor.shape[:1] == (1,) for tensor in tensors)
        rank = len(shape) - drops_batch + (dtype.kind == "c")
        key_dtype = None if port.key_dtype is None else port.key_dtype.name
        columns.append(OutputColumn(port.name, dtype.name, rank, drops_batch, is_sequence, key_dtype))
    return columns


class Layout:
    """`path`, for a table `row` and the kept columns, then the outputs, and `error`."""

    def __init__(self, kept: Sequence[pa.Field] | None, outputs: Sequence[Column]) -> None:
        self.outputs, self._has_rows = outputs, kept is not None
        identity = [(PATH, pa.string()), (ROW, pa.int64())][: 1 + self._has_rows]
        taken = {PATH, ROW, ERROR}
        computed = [(_free_name(column.name, "output_", taken), column.type) for column in outputs]
        copied = [(_free_name(column.name, "input_", taken), column.type) for column in kept or ()]
        self.schema = pa.schema([*identity, *copied, *computed, (ERROR, pa.string())])

    def cells(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {column.name: column.cell(outputs[column.name]) for column in self.outputs}

    def table(self, rows: Sequence[Outcome], kept: Sequence[pa.ChunkedArray]) -> pa.Table:
        """The rows' outputs must have been through `cells`."""
        identity = [[row.path for row in rows], [row.row for row in rows]][: 1 + self._has_rows]
        computed = [column.array([row.outputs.get(column.name) for row in rows]) for column in self.outputs]
        return pa.table([*identity, *kept, *computed, [row.error for row in rows]], schema=self.schema)

    def with_kept(self, table: pa.Table, kept: Sequence[pa.ChunkedArray]) -> pa.Table:
        """A table of results, with other kept columns."""
        return pa.table([table[PATH], table[ROW], *kept, *table.columns[-len(self.outputs) - 1 :]], schema=self.schema)


def _free_name(name: str, prefix: str, taken: set[str]) -> str:
    while name in taken or not name:
        name = prefix + name
    taken.add(name)
    return name

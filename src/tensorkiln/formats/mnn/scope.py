"""One graph while it is read: its tensors, and what MNN would know of each at run time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.formats.mnn.table import unresolved
from tensorkiln.ir.graph import Graph, Node, Origin, Value
from tensorkiln.ir.types import FLOAT16, Array, UnknownType


@dataclass(frozen=True)
class Tensor:
    value: Value
    layout: str
    """MNN tags each tensor, and operators on pictures go by the tag."""
    is_constant: bool = False
    """It follows from constants and shapes, so that its tag may be arbitrary."""
    rounding: tuple[float, int, int, int] | None = None
    """If its numbers stand for int8 codes: their scale, zero point, and lowest and highest code."""


@dataclass
class Scope:
    names: Sequence[str]
    graph: Graph = field(default_factory=Graph)
    tensors: dict[int, Tensor] = field(default_factory=dict)
    origin: Origin = field(default_factory=lambda: Origin("", ""))
    """Of the nodes that are added from now on."""

    def name(self, index: int) -> str:
        if not 0 <= index < len(self.names):
            raise ModelError(f"tensor {index} is named, but there are only {len(self.names)}")
        return self.names[index]

    def tensor(self, index: int) -> Tensor:
        if index not in self.tensors:
            raise ModelError(f"the tensor {self.name(index)!r} is used before it is computed")
        return self.tensors[index]

    def define(self, index: int, tensor: Tensor) -> None:
        name = self.name(index)
        tensor.value.name = tensor.value.name or name
        self.tensors[index] = tensor

    def add(
        self,
        name: str,
        operands: Sequence[Value | Array | None],
        attributes: Mapping[str, Any],
        count: int = 1,
        gaps: Sequence[str] = (),
    ) -> Sequence[Value]:
        values = [x if isinstance(x, Value) else Value.of(x) for x in operands if x is not None]
        operator = unresolved(name, attributes, tuple(x is not None for x in operands), gaps)
        return self.graph.insert(Node(operator, values, [UnknownType()] * count, (self.origin,))).outputs

    def __call__(self, name: str, /, *operands: Value | Array | None, **attributes: Any) -> Value:
        return self.add(name, operands, attributes)[0]

    def stored(self, array: Array) -> Value:
        """Float16 is only a way to store float32."""
        return self("Cast", array, to="FLOAT") if array.dtype == FLOAT16 else Value.of(array)

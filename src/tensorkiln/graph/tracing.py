"""Records what a user's function builds, and finds each value's type at once, so that an error names their line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tensorkiln.builder.building import Builder
from tensorkiln.builder.examples import NeedsExampleError
from tensorkiln.errors import ModelError
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.formats.native.table import unresolved
from tensorkiln.ir import graph as ir
from tensorkiln.ir.program import Port
from tensorkiln.ir.symbols import Symbol
from tensorkiln.ir.types import Array, TensorType, UnknownType
from tensorkiln.ops.unresolved import Unresolved
from tensorkiln.passes.specialise import resolve_node

_current: ContextVar[Trace] = ContextVar("trace")


@dataclass(frozen=True, eq=False)
class Traced:
    trace: Trace
    recorded: ir.Value
    """In the graph of native operators."""
    typed: ir.Value
    """In a graph of core operators, which is thrown away."""


class Trace:
    def __init__(self, *, names_nodes: bool) -> None:
        """Nodes without names take that of the source's node that they stand for."""
        self.graph = ir.Graph()
        self._recorder, self._typer = NativeBuilder(self.graph), Builder(ir.Graph())
        self._names_nodes, self._count = names_nodes, 0
        self._typed: dict[ir.Value, ir.Value] = {}
        self._symbols: dict[str, Symbol] = {}
        self.numpy_operators: list[Any] = []
        """Those that its nodes name."""

    @staticmethod
    def current() -> Trace:
        if (trace := _current.get(None)) is None:
            raise ModelError("graph values exist only inside the function of `graph.build` or of a `graph.operator`")
        return trace

    @contextmanager
    def active(self) -> Iterator[Trace]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def add_input(self, port: Port) -> Traced:
        assert port.dtype is not None and port.shape is not None
        shape = [n if isinstance(n, int) else self._symbols.setdefault(n, Symbol(n)).size for n in port.shape]
        typed = self._typer.graph.add_input(TensorType(port.dtype, tuple(shape)))
        self._typed[recorded := self.graph.add_input(UnknownType(), port.name)] = typed
        return self.traced(recorded)

    def traced(self, recorded: ir.Value) -> Traced:
        return Traced(self, recorded, self._typed[recorded])

    def constant(self, array: Array) -> Traced:
        return Traced(self, ir.Value.of(array), ir.Value.of(array))

    def add(self, name: str, operands: Sequence[Traced | None], attributes: dict[str, Any]) -> Traced:
        return self.apply(unresolved(name, attributes, tuple(x is not None for x in operands)), operands, 1)[0]

    def apply(self, operator: Unresolved, operands: Sequence[Traced | None], count: int) -> list[Traced]:
        self._count += 1
        self._recorder.origin = f"{operator.name}_{self._count}" if self._names_nodes else ()
        given = [self.own(x) for x in operands if x]
        recorded = self._recorder.apply(operator, [x.recorded for x in given], count)
        assert recorded[0].producer
        try:
            with self._typer.active():
                typed = resolve_node(recorded[0].producer, [x.typed for x in given])
        except ModelError as error:
            raise ModelError(f"{operator.name}: {error}") from None
        except NeedsExampleError:
            raise ModelError(f"{operator.name}: a size that it needs to be fixed is open") from None
        self._typed |= typed
        return list(map(self.traced, recorded))

    def own(self, x: Traced) -> Traced:
        if x.trace is not self:
            raise ModelError("a graph value has been kept from another model, or another call of an operator")
        return x

    def finish(self, outputs: Sequence[Traced]) -> ir.Graph:
        self.graph.set_outputs([self.own(x).recorded for x in outputs])
        self.graph.remove_dead_nodes()
        return self.graph

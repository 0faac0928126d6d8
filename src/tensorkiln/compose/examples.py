"""The real inputs that a variant is specialised on, and what follows from them, computed only on demand."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.interpreter import Bindings, run_node
from tensorkiln.ir.symbols import Size, Symbol
from tensorkiln.ir.types import Array
from tensorkiln.ops.sizes import Check


class NeedsExampleError(Exception):
    """A rank, an axis or a branch depends on the inputs, and there are none yet."""


class Examples:
    def __init__(self, arrays: dict[Value, Any], bindings: Bindings, states: Mapping[str, Array]) -> None:
        self._arrays, self._bindings, self._states = arrays, bindings, states
        self._binders: dict[Symbol, Node] = {}
        self._aliases: dict[Value, Value] = {}
        self._unchecked: deque[Node] = deque()

    def note(self, node: Node) -> None:
        """Hears of each node as it is added. A check that needs no computation is made at once."""
        for symbol in node.operator.binds:
            self._binders[symbol] = node
            self._bindings.pop(symbol, None)
        if isinstance(node.operator, Check):
            if node.symbols_used() <= self._bindings.keys():
                run_node(node, [], self._bindings)
            else:
                self._unchecked.append(node)

    def add_state(self, name: str, value: Value, initial: Array) -> None:
        self._arrays[value] = self._states.get(name, initial)

    def alias(self, parameter: Value, argument: Value) -> None:
        self._aliases[parameter] = argument

    def bind(self, symbol: Symbol, size: Size) -> None:
        self._bindings[symbol] = self.size(size)

    def size(self, size: Size) -> int:
        for symbol in symbols.symbols_in([size]) - self._bindings.keys():
            self._make_checks()
            if symbol not in self._bindings:
                self._run(self._binders[symbol])
        return symbols.evaluate(size, self._bindings)

    def array(self, value: Value) -> Any:
        self._make_checks()
        value = self._resolved(value)
        if value.constant is None and value not in self._arrays:
            assert value.producer
            self._run(value.producer)
        return self._arrays.get(value, value.constant)

    def _resolved(self, value: Value) -> Value:
        while value in self._aliases:
            value = self._aliases[value]
        return value

    def _make_checks(self) -> None:
        """A meaning may be evaluated only once the checks before it have passed."""
        while self._unchecked:
            self._run(self._unchecked.popleft())

    def _run(self, target: Node) -> None:
        stack, done = [target], set()
        while stack:
            node = stack[-1]
            inputs = [self._resolved(value) for value in node.inputs]
            missing = [value.producer for value in inputs if value.producer and value not in self._arrays]
            missing += [self._binders[symbol] for symbol in node.symbols_used() - self._bindings.keys()]
            if missing:
                stack += missing
            elif stack.pop() not in done:
                arrays = [self._arrays.get(value, value.constant) for value in inputs]
                self._arrays.update(zip(node.outputs, run_node(node, arrays, self._bindings), strict=True))
                done.add(node)

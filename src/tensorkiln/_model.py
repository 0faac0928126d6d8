"""A loaded model: its variants, and its state."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorkiln._feeds import Intake
from tensorkiln.backends import Backend, Executable
from tensorkiln.compose.examples import NeedsExampleError
from tensorkiln.compose.specialise import specialise
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.ir.interpreter import BrokenGuardError
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import Array, MapType, TensorType, Type

_MOST_VARIANTS = 8


class State:
    """What a stateful model remembers between runs. `Model.new_state` makes one."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._arrays: dict[str, Array] = {}
        self._lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class _Variant:
    executable: Executable
    states: dict[str, Array]


class Model:
    """A model that is ready to run. `tensorkiln.load` makes one. Any number of threads may run it at once."""

    def __init__(self, program: Program, backend: Backend) -> None:
        self._program, self._backend = program, backend
        self._intake = Intake(program.inputs)
        self._outputs = tuple(program.outputs)
        self._output_names = [port.name for port in program.outputs]
        self._variants: tuple[_Variant, ...] = ()
        self._fallbacks: frozenset[str] = frozenset()
        self._compiling = threading.Lock()
        self._state = State(program)
        try:
            self._compile(None, self._state)
        except NeedsExampleError:
            program.release_source()

    @property
    def inputs(self) -> list[Port]:
        return list(self._program.inputs)

    @property
    def outputs(self) -> list[Port]:
        return list(self._outputs)

    @property
    def fallbacks(self) -> list[str]:
        """The names of the source operators that run in NumPy, not as machine code."""
        return sorted(self._fallbacks)

    def new_state(self) -> State:
        return State(self._program)

    def reset(self) -> None:
        """Clears the model's own state."""
        self._state = self.new_state()

    def run(self, feeds: Mapping[str, Any], state: State | None = None) -> dict[str, Any]:
        """The outputs by name, in the model's order. They belong to the caller; the inputs are never written to."""
        arrays = self._intake.accept(feeds)
        if state is None:
            state = self._state
        elif not isinstance(state, State) or state._program is not self._program:
            raise InputError("the state must come from this model's new_state()")
        for variant in self._variants:
            try:
                return self._run_variant(variant, arrays, state)
            except BrokenGuardError:
                continue
        try:
            return self._run_variant(self._compile(arrays, state), arrays, state)
        except (BrokenGuardError, NeedsExampleError) as error:
            raise UnsupportedError(f"the model's structure changes within one run: {error}") from None

    def _run_variant(self, variant: _Variant, arrays: list[Any], state: State) -> dict[str, Any]:
        if not variant.states:
            results = variant.executable.run(arrays)
        else:
            with state._lock:
                remembered = [state._arrays.get(name, initial) for name, initial in variant.states.items()]
                results = variant.executable.run([*arrays, *remembered])
                state._arrays.update(zip(variant.states, results[len(self._output_names) :], strict=True))
        if variant is not self._variants[0]:
            self._put_first(variant)
        return dict(zip(self._output_names, results, strict=False))

    def _put_first(self, variant: _Variant) -> None:
        self._variants = (variant, *(other for other in self._variants if other is not variant))[:_MOST_VARIANTS]

    def _compile(self, arrays: Sequence[Any] | None, state: State) -> _Variant:
        with self._compiling:
            self._program.check_source()
            try:
                specialised = specialise(self._program, arrays, state._arrays)
            except ModelError as error:
                if arrays is None or not self._variants:
                    raise
                raise InputError(f"the inputs do not fit the model: {error}") from error
            if arrays is None:
                self._outputs = tuple(map(_computed_port, self._outputs, (v.type for v in specialised.graph.outputs)))
            variant = _Variant(
                self._backend.compile(specialised.graph, self._program.release_source), specialised.states
            )
            self._program.release_source()
            self._fallbacks |= variant.executable.fallbacks
            self._put_first(variant)
            return variant


def _computed_port(declared: Port, type: Type) -> Port:
    """What is computed is trusted over what the file declares, which only lends its names to open sizes."""
    if isinstance(type, MapType):
        return Port(declared.name, type.dtype, (), "sequence map" if type.is_listed else "map", type.key_dtype)
    if not isinstance(type, TensorType):
        return declared
    names = declared.shape if declared.shape and len(declared.shape) == type.rank else (0,) * type.rank
    shape = tuple(
        size if isinstance(size, int) else name if isinstance(name, str) else str(size)
        for size, name in zip(type.shape, names, strict=True)
    )
    return replace(declared, dtype=type.dtype, shape=shape)

"""Reads a program, as the options of `load` want it."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln import formats
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.formats.configs import Configs
from tensorkiln.formats.source import Location, Source
from tensorkiln.formats.tensorflow import SAVED_MODEL_FILES, saved_model_refusal
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.symbols import LARGEST_EXTENT
from tensorkiln.model.cutting import choose_inputs, choose_outputs, inner_ports
from tensorkiln.model.preprocessing.options import Configured

if TYPE_CHECKING:
    from tensorkiln.ops.unresolved import CustomOperator

Shapes = Mapping[str, Sequence[int]]
Inputs = Sequence[str] | Mapping[str, Any]
_REPOSITORY = re.compile(r"(hf://)?(\w[\w.-]*)/\w[\w.@-]*/?")
_TASKS = """If it is a checkpoint, use its task's function or command:
  a language model  tensorkiln.load_language_model  tensorkiln generate
  an embedder       tensorkiln.load_embedder        tensorkiln embed
  a reranker        tensorkiln.load_reranker        tensorkiln serve
  Whisper           tensorkiln.load_transcriber     tensorkiln transcribe"""


@dataclass(frozen=True)
class Selection:
    """Copies in a plain form, since its `repr` is part of the cache's key, and it may be needed long after."""

    shapes: dict[str, tuple[int, ...]] | None = None
    outputs: list[str] | None = None
    signature: str | None = None
    preprocessing: Configured | None = None
    inputs: dict[str, str | None] | None = None
    """Each with the name of its type, if that is given."""

    @staticmethod
    def of(
        shapes: Shapes | None,
        outputs: Sequence[str] | None,
        signature: str | None,
        configured: Configured | None = None,
        inputs: Inputs | None = None,
    ) -> Selection:
        if not isinstance(shapes, Mapping | None):
            raise InputError(f"shapes= takes a dict from name to shape, not {shapes!r}")
        if not isinstance(outputs, Iterable | None):
            raise ModelError(f"outputs= takes a list of names, not {outputs!r}")
        names = None if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
        if names == []:
            raise ModelError("outputs= names no tensor")
        fixed = {name: _integers(name, sizes) for name, sizes in (shapes or {}).items()}
        return Selection(fixed or None, names, signature, configured, None if inputs is None else _typed(inputs))

    def read(self, source: Source, operators: Sequence[CustomOperator] = ()) -> Program:
        source.check_unchanged()
        program = formats.read(source, self.signature)
        if operators:
            from tensorkiln.formats.native import custom  # imports the compiler

            custom.bind(program, operators)
        shapes, names = self.shapes or {}, [*(self.inputs or ()), *(port.name for port in program.inputs)]
        if unknown := [name for name in shapes if name not in names]:
            raise InputError(f"shapes= names {unknown[0]!r}, but the model's inputs are {', '.join(map(repr, names))}")
        program.inputs = [_fixed(port, shapes[port.name]) if port.name in shapes else port for port in program.inputs]
        if self.inputs:
            ports = inner_ports(program, self.inputs)
            ports = [
                _fixed(replace(port, shape=None), shapes[port.name]) if port.name in shapes else port for port in ports
            ]
            if self.outputs is not None:
                choose_outputs(program, self.outputs)
            choose_inputs(program, ports)
        if self.preprocessing:
            from tensorkiln.model.preprocessing.frames import take_frames  # imports the compiler

            take_frames(program, self.preprocessing)
        if self.outputs is not None:
            choose_outputs(program, self.outputs)
        program.graph.remove_dead_nodes()
        if operators:
            program.custom_digest = custom.freeze(program)
        return program


def open_source(location: Location) -> Source:
    """Points to the tasks for what they would take: a folder, or a whole repository of the hub."""
    try:
        return Source(location)
    except ModelError as error:
        name = os.fsdecode(location) if isinstance(location, str | os.PathLike) else ""
        if name and any(os.path.isfile(os.path.join(name, file)) for file in SAVED_MODEL_FILES):
            raise saved_model_refusal(name) from None
        if os.path.isdir(name) or (
            (match := _REPOSITORY.fullmatch(name)) and (match[1] or not os.path.exists(match[2]))
        ):
            raise type(error)(f"{error}. {_TASKS}") from None
        raise


def read_program(
    source: Location | Source,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    operators: Iterable[CustomOperator] = (),
    inputs: Inputs | None = None,
) -> Program:
    opened = source if isinstance(source, Source) else open_source(source)
    return Configs(opened.name).attached(
        Selection.of(shapes, outputs, signature, None, inputs).read(opened, listed(operators))
    )


def listed(operators: Iterable[CustomOperator]) -> tuple[CustomOperator, ...]:
    given = tuple(operators) if isinstance(operators, Iterable) else None
    if given is None or not all(hasattr(each, "trace") and hasattr(each, "domain") for each in given):
        raise UnsupportedError(
            f"operators={operators!r:.200}: it must be a list of what tensorkiln.graph.operator makes"
        )
    named: dict[tuple[str, str], CustomOperator] = {}
    if clashing := [each for each in given if named.setdefault((each.domain, each.name), each) is not each]:
        raise UnsupportedError(f"operators= defines {clashing[0].name!r} of {clashing[0].domain!r} twice")
    return tuple(named.values())


def _typed(inputs: Inputs) -> dict[str, str | None]:
    try:
        given = (
            inputs if isinstance(inputs, Mapping) else dict.fromkeys([inputs] if isinstance(inputs, str) else inputs)
        )
        typed = {name: None if dtype is None else np.dtype(dtype).name for name, dtype in given.items()}
    except TypeError:
        raise ModelError(f"inputs= takes a list of names, or a dict from name to type, not {inputs!r}") from None
    if not typed:
        raise ModelError("inputs= names no tensor")
    return typed


def _integers(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise InputError(f"shapes= gives input {name!r} the shape {sizes!r}, which is not of integers") from None


def _fixed(port: Port, shape: tuple[int, ...]) -> Port:
    declared = shape if port.shape is None else port.shape
    differs = any(isinstance(size, int) and size != given for size, given in zip(declared, shape, strict=False))
    if differs or len(declared) != len(shape) or min(shape, default=0) < 0:
        raise InputError(f"shapes= gives input {port.name!r} the shape {shape}, where {declared} is expected")
    if max(shape, default=0) > LARGEST_EXTENT:
        raise InputError(f"shapes= gives input {port.name!r} the shape {shape}; an axis holds at most {LARGEST_EXTENT}")
    return replace(port, shape=shape)

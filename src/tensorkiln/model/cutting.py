"""Cuts a program at inner tensors, which become its inputs or its outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.ir.cuts import copied, upstream
from tensorkiln.ir.graph import Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32, UnknownType


def choose_outputs(program: Program, names: Sequence[str]) -> None:
    _check_names(program, names, "outputs")
    declared = _declared(program)
    program.outputs = [declared.get(name, Port(name, None, None)) for name in names]
    program.graph.set_outputs([program.tensors[name] for name in names])


def inner_ports(program: Program, wanted: Mapping[str, str | None]) -> list[Port]:
    """For tensors that are to become inputs, each with its type if the user gives one.

    What is computed comes first. Where that needs what is unsupported, it is what the file declares, or else float32.
    """
    _check_names(program, wanted, "inputs")
    declared, ports = _declared(program), []
    for name, dtype in wanted.items():
        told = declared.get(name) or program.declared_port(name) or Port(name, None, None)
        port = told if told in program.inputs else _computed(program, told) or told
        ports.append(replace(port, dtype=np.dtype(dtype) if dtype else port.dtype or FLOAT32))
    return ports


def choose_inputs(program: Program, ports: Sequence[Port]) -> None:
    """They come first. The program's own inputs stay only if the outputs still need them."""
    graph, tensors = program.graph, dict(program.tensors)
    own, chosen = dict(zip(graph.inputs, program.inputs, strict=True)), dict[Value, Port]()
    for port in ports:
        if (old := tensors[port.name]) in chosen:
            raise ModelError(f"inputs= names {chosen[old].name!r} and {port.name!r}, which are one tensor")
        new = old if old in own else graph.add_input(UnknownType(), port.name)
        if new is not old:
            for node in [node for node in (*graph, graph.end) if old in node.inputs]:
                node.replace_input(old, new)
        chosen[new], tensors = port, {name: new if value is old else value for name, value in tensors.items()}
    graph.remove_dead_nodes()
    if idle := [port.name for value, port in chosen.items() if not value.users and value not in own]:
        raise ModelError(f"inputs= names {idle[0]!r}, which no output depends on")
    chosen |= {value: port for value, port in own.items() if value.users and value not in chosen}
    graph.inputs[:], program.inputs = chosen, list(chosen.values())
    program.tensors = {name: value for name, value in tensors.items() if value not in own or value in chosen}


def _declared(program: Program) -> dict[str, Port]:
    return {port.name: port for port in (*program.inputs, *program.inner_ports, *program.outputs)}


def _check_names(program: Program, names: Iterable[str], option: str) -> None:
    if unknown := [name for name in names if not isinstance(name, str) or name not in program.tensors]:
        raise ModelError(f"{option}= names {', '.join(map(repr, unknown))}, which the model does not have")


def _computed(program: Program, port: Port) -> Port | None:
    from tensorkiln.passes.specialise import specialise_if_possible  # imports the compiler

    needed = upstream(results := [program.tensors[port.name]])
    before, _ = copied([node for node in program.graph if node in needed], program.graph.inputs, results)
    with suppress(ModelError, UnsupportedError):
        if found := specialise_if_possible(replace(program, graph=before, outputs=[port])):
            return found.outputs[0]
    return None

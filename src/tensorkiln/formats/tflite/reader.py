"""Reads a TFLite or Circle file into a program of unresolved operators.

Handles of variables are resolved here, and never become values: an operator with subgraphs takes the variables that
they use as further operands, and gives them back as further results. A hash table's handle stands for the constant
keys and values that were first imported into it.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats import state
from tensorkiln.formats.expansion import check_expansion
from tensorkiln.formats.source import Source
from tensorkiln.formats.tflite.flatbuffer import File, item, numbers, text
from tensorkiln.formats.tflite.metadata import read_metadata
from tensorkiln.formats.tflite.nodes import Operation
from tensorkiln.formats.tflite.state import fetch
from tensorkiln.formats.tflite.table import TfliteImporter, importers
from tensorkiln.formats.tflite.tensors import Tensor, read_tensors
from tensorkiln.ir.graph import Graph, Node, Origin, Value
from tensorkiln.ir.program import Port, Program, Signature
from tensorkiln.ir.types import UnknownType
from tensorkiln.ops.unresolved import Closure, Effect, Unresolved

_ABSENT = -1
_TENSORS_OF_A_NODE = 8

_Tables = dict[str, list[Tensor]]
"""The keys and the values of each hash table."""


def read_source(source: Source, signature: str | None) -> Program:
    return read_tflite(source.data, source.name, signature)


def read_tflite(data: memoryview, name: str, signature: str | None = None, namespace: str = "") -> Program:
    file = File(data, name, namespace)
    main = _signature_subgraph(file, signature)
    check_expansion(main, functools.partial(_contents, file))
    scope = _Scope(file, (main,), {})
    inputs, outputs = scope.declared(scope.stored.inputs), scope.declared(scope.stored.outputs)
    if not outputs:
        raise ModelError(f"{name} is damaged: it has no outputs")
    if gaps := [port.gap or f"handles ({port.name!r})" for port in inputs + outputs if port.gap or port.is_handle]:
        raise UnsupportedError(f"inputs or outputs that are {', '.join(gaps)}")
    if microscaled := [port for port in inputs if port.microscaled_axis is not None]:
        raise UnsupportedError(f"an input of the type {microscaled[0].type_name} ({microscaled[0].name!r})")
    scope.graph.set_outputs(scope.read())
    shared = None
    if len(file.model.signatureDefs or ()) > 1:
        shared = Signature(
            hashlib.sha256(data).hexdigest(), main, *(tuple(sorted(x)) for x in (scope.reads, scope.writes))
        )
        for variable, tensor in scope.variable_tensors.items():  # what this signature only assigns, another may read
            if variable not in scope.fetched:
                scope.fetched[variable] = fetch(scope.graph, variable, tensor)
    for variable, fetched in scope.fetched.items():
        state.keep(scope.graph, variable, fetched, scope.variables[variable])
    values = {tensor.name: value for tensor, value in scope.values.items()}
    inner = [tensor.port() for tensor in scope.values if tensor.is_quantized]
    taken, given = (list(map(Tensor.port, side)) for side in (inputs, outputs))
    metadata = read_metadata(file, main, [port.name for port in taken])
    named = {tensor.name: tensor for tensor in scope.values if not tensor.gap and not tensor.is_handle}

    def declared(name: str) -> Port | None:
        return named[name].port() if name in named else None

    return Program(
        scope.graph, taken, given, values, metadata, inner_ports=inner, signature=shared, declared_port=declared
    )


def _signature_subgraph(file: File, signature: str | None) -> int:
    if signature is None:
        return 0
    known: dict[str, int] = {text(entry.signatureKey): entry.subgraphIndex for entry in file.model.signatureDefs or ()}
    if not isinstance(signature, str) or signature not in known:
        raise ModelError(f"signature= names {signature!r}, but the model has {', '.join(map(repr, known)) or 'none'}")
    return known[signature]


def _contents(file: File, index: int) -> tuple[int, list[int]]:
    """Each use of a subgraph reads its tensors again, so very many of those count as nodes too."""
    stored = item(file.model.subgraphs, index, "subgraph")
    operators = stored.operators or ()
    tables = (vars(table) for each in operators if (table := each.builtinOptions or each.builtinOptions2))
    count = max(len(operators), len(stored.tensors or ()) // _TENSORS_OF_A_NODE)
    named = (table[name] for table in tables for name in table if name.endswith(("SubgraphIndex", "SubgraphIndices")))
    return count, [index for each in named if each is not None for index in np.ravel(each).tolist()]


class _Scope:
    """One use of a subgraph. `path` holds the indices of the subgraphs that lead to it, and last its own."""

    def __init__(self, file: File, path: tuple[int, ...], tables: _Tables, graph: Graph | None = None) -> None:
        self.file, self.path, self.tables, self.graph = file, path, tables, graph or Graph()
        if self.path[-1] in self.path[:-1]:
            raise ModelError("the model's subgraphs are recursive")
        self.stored = item(self.file.model.subgraphs, self.path[-1], "subgraph")
        self.tensors = read_tensors(self.file, self.stored)
        self.values: dict[Tensor, Value] = {}
        self.handles: dict[Tensor, str] = {}
        self.variables: dict[str, Value] = {}
        """The latest value of each variable that is used here."""
        self.fetched: dict[str, Value] = {}
        """The value that each variable has on entry, where that is needed."""
        self.variable_tensors: dict[str, Tensor] = {}
        self.reads: set[str] = set()
        """The resource variables that may be read before they are assigned."""
        self.writes: set[str] = set()
        self.overwritten: set[str] = set()
        """Those of `writes` that are assigned whatever a branch or a loop decides."""

    def declared(self, indices: Any) -> list[Tensor]:
        return [item(self.tensors, index, "tensor") for index in numbers(indices)]

    def read(self, handles: Sequence[str] = ()) -> list[Value]:
        """Takes the handles among the inputs, and returns the outputs that are not handles."""
        inputs = self.declared(self.stored.inputs)
        self.bind_handles(inputs, handles)
        for tensor in inputs:
            if not tensor.is_handle:
                self.define(tensor, self.graph.add_input(UnknownType(), tensor.name))
        for operator in self.stored.operators or ():
            self.read_operator(operator)
        return [self.decoded(tensor) for tensor in self.declared(self.stored.outputs) if not tensor.is_handle]

    # Tensors and variables

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self.values:
            if tensor.is_variable:
                return self.variable(self.variable_name(tensor), tensor)
            if tensor.constant is not None:
                self.values[tensor] = Value.of(tensor.constant, tensor.name)
            elif 0 in tensor.shape or tensor.gap:  # a gap is reported by the operator that uses it
                self.values[tensor] = Value.of(np.zeros(() if tensor.gap else tensor.shape, tensor.dtype), tensor.name)
            else:
                raise ModelError(f"the tensor {tensor.name!r} is used but never computed, or is used too early")
        return self.values[tensor]

    def decoded(self, tensor: Tensor) -> Value:
        """For all but importers, which alone know packed blocks."""
        value = self.value(tensor)
        if value.constant is not None and tensor.is_packed(value.dtype):
            return Value.of(tensor.unpacked(value.constant), tensor.name)
        return value

    def define(self, tensor: Tensor, value: Value) -> None:
        if tensor in self.values:
            raise ModelError(f"the tensor {tensor.name!r} is defined twice")
        value.name = value.name or tensor.name
        if tensor.is_variable and value.producer:
            self.assign(self.variable_name(tensor), tensor, value)
        else:
            self.values[tensor] = value

    def variable_name(self, tensor: Tensor) -> str:
        return f"{self.file.namespace}{self.path[-1]}:{tensor.name}"

    def variable(self, name: str, declared: Tensor) -> Value:
        if name not in self.variables:
            is_main = len(self.path) == 1
            self.fetched[name] = fetch(self.graph, name, declared) if is_main else Value(UnknownType(), name)
            self.assign(name, declared, self.fetched[name])
        return self.variables[name]

    def assign(self, name: str, declared: Tensor, value: Value) -> None:
        self.variables[name], self.variable_tensors[name] = value, declared

    def handles_of(self, tensors: Sequence[Tensor | None]) -> list[str]:
        wanted = [tensor for tensor in tensors if tensor and tensor.is_handle]
        if missing := [tensor.name for tensor in wanted if tensor not in self.handles]:
            raise ModelError(f"the handle {missing[0]!r} is used but never made")
        return [self.handles[tensor] for tensor in wanted]

    def bind_handles(self, tensors: Sequence[Tensor], names: Sequence[str]) -> None:
        wanted = [tensor for tensor in tensors if tensor.is_handle]
        if len(wanted) != len(names):
            raise ModelError(f"{len(names)} handles are given where {len(wanted)} are declared")
        self.handles.update(zip(wanted, names, strict=True))

    # Operators

    def read_operator(self, operator: Any) -> None:
        name, custom = self.file.operator_name(operator)
        inputs = [None if at == _ABSENT else item(self.tensors, at, "tensor") for at in numbers(operator.inputs)]
        outputs = self.declared(operator.outputs)
        origin = Origin(name, outputs[0].name if outputs else "")
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            if custom or not self.read_variable_operator(name, operator, inputs, outputs):
                self.read_computation(importers().get((name, custom)), operator, origin, inputs, outputs)
        except ModelError as error:
            raise ModelError(f"{origin}: {error}") from None

    def read_variable_operator(
        self, name: str, operator: Any, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]
    ) -> bool:
        match name, inputs, outputs:
            case "VAR_HANDLE", [], [_]:
                options, _ = self.file.options(operator)
                shared = f"{options.get('container', '')}/{options.get('shared_name', '')}"
                self.bind_handles(outputs, [self.file.namespace + shared])
            case "READ_VARIABLE", [Tensor(is_handle=True)], [Tensor(gap="", is_handle=False) as tensor]:
                [variable] = self.handles_of(inputs)
                self.define(tensor, self.variable(variable, tensor))
                self.reads |= {variable} - self.overwritten
            case "ASSIGN_VARIABLE", [Tensor(is_handle=True), Tensor(gap="", is_handle=False) as tensor], []:
                [variable] = self.handles_of(inputs)
                self.assign(variable, tensor, self.decoded(tensor))
                self.writes.add(variable)
                self.overwritten.add(variable)
            case "HASHTABLE", [], [_]:
                number = self.file.options(operator)[0].get("table_id", 0)
                self.bind_handles(outputs, [f"{self.file.namespace}table {number}"])
            case "HASHTABLE_IMPORT", [Tensor(is_handle=True), Tensor() as keys, Tensor() as values], []:
                if any(each.constant is None and 0 not in each.shape for each in (keys, values)):
                    return False
                [table] = self.handles_of(inputs)
                named = [replace(keys, name=f"{table}: keys"), replace(values, name=f"{table}: values")]
                self.tables.setdefault(table, named)
            case "HASHTABLE_FIND" | "HASHTABLE_SIZE", [Tensor(is_handle=True) as handle, *rest], [result]:
                [table] = self.handles_of([handle])
                if table not in self.tables:
                    raise UnsupportedError(
                        f"the hash table {handle.name!r} is read before constants are imported into it"
                    )
                origin = Origin(name, result.name)
                self.read_computation(importers()[name, False], operator, origin, [*self.tables[table], *rest], outputs)
            case "CALL_ONCE", [], [] if len(self.path) == 1:
                self.initialise(self.file.options(operator)[0].get("init_subgraph_index", 0))
            case _:
                return False
        return True

    def initialise(self, index: int) -> None:
        """What the subgraph assigns is the first value of each state, so it is computed when the model is compiled."""
        inner = _Scope(self.file, (*self.path, index), self.tables, self.graph)
        if inner.declared(inner.stored.inputs):
            raise ModelError("its subgraph has inputs")
        inner.read()
        if early := [*inner.fetched, *(inner.variables.keys() & self.variables.keys())]:
            raise UnsupportedError(f"the variable {early[0]!r} is used before CALL_ONCE has assigned it")
        for name, initial in inner.variables.items():
            self.fetched[name] = state.fetch_initialised(self.graph, name, initial)
            self.assign(name, inner.variable_tensors[name], self.fetched[name])

    def read_computation(
        self,
        importer: TfliteImporter | None,
        operator: Any,
        origin: Origin,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
    ) -> None:
        handles, results = self.handles_of(inputs), [tensor for tensor in outputs if not tensor.is_handle]
        inputs = [tensor for tensor in inputs if not (tensor and tensor.is_handle)]
        operands = [(self.value if importer else self.decoded)(tensor) if tensor else None for tensor in inputs]
        gaps = [tensor.gap for tensor in (*inputs, *outputs) if tensor and tensor.gap]
        if importer is None:
            self.handles |= {tensor: tensor.name for tensor in outputs if tensor.is_handle}
            may_write = handles or not results or any(tensor and tensor.is_variable for tensor in inputs)
            name, is_custom = self.file.operator_name(operator)
            operation = Operation(name, is_custom, inputs, results, (), {}, (), self.file.custom_options(operator))
            unknown = operation.unknown(gaps, Effect if may_write else Unresolved)
            self.add(replace(unknown, custom=None) if may_write else unknown, operands, results, origin)
            return
        operation = self.operation(operator, inputs, results)
        subgraphs, variables = self.read_subgraphs(operation.chosen_options(importer), handles, outputs)
        operands += [self.variables[name] for name in variables]
        unresolved = replace(operation, subgraphs=subgraphs).unresolved(importer, len(variables), gaps)
        updated = operation.updated(importer)
        further = self.add(unresolved, operands, results, origin, len(updated) + len(variables))
        for tensor, value in zip(updated, further, strict=False):
            if tensor.is_variable and tensor not in self.values:
                self.assign(self.variable_name(tensor), tensor, value)
        self.variables.update(zip(variables, further[len(updated) :], strict=True))

    def add(
        self,
        operator: Unresolved,
        operands: Sequence[Value | None],
        results: Sequence[Tensor],
        origin: Origin,
        further: int = 0,
    ) -> Sequence[Value]:
        """Returns the `further` results, which are not tensors of the file."""
        types = [UnknownType()] * (len(results) + further)
        node = self.graph.insert(Node(operator, filter(None, operands), types, (origin,)))
        for tensor, value in zip(results, node.outputs, strict=False):
            self.define(tensor, value)
        return node.outputs[len(results) :]

    def operation(self, operator: Any, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Operation:
        name, is_custom = self.file.operator_name(operator)
        options, defaults = ({}, {}) if is_custom else self.file.options(operator)
        defaulted = tuple(key for key, option in options.items() if option == defaults.get(key))
        intermediates, encoded = self.declared(operator.intermediates), self.file.custom_options(operator)
        return Operation(name, is_custom, inputs, outputs, intermediates, options, defaulted, encoded)

    def read_subgraphs(
        self, options: dict[str, Any], handles: Sequence[str], outputs: Sequence[Tensor]
    ) -> tuple[dict[str, Closure], list[str]]:
        """The subgraphs that the options name, and the variables that each takes and gives after the rest."""
        keys = [key for key in options if key.endswith("_subgraph_index")]
        scopes = {
            key.removesuffix("_index"): _Scope(self.file, (*self.path, options[key]), self.tables) for key in keys
        }
        results = {key: inner.read(handles) for key, inner in scopes.items()}
        variables = {name: tensor for inner in scopes.values() for name, tensor in inner.variable_tensors.items()}
        passed_on = {tuple(inner.handles_of(inner.declared(inner.stored.outputs))) for inner in scopes.values()} - {()}
        if len(passed_on) > 1 or ("body_subgraph" in scopes and passed_on - {tuple(handles)}):
            raise UnsupportedError("a handle that names one variable or another, as a branch or a loop decides")
        self.bind_handles(outputs, next(iter(passed_on), ()))
        for key, inner in scopes.items():
            self.reads |= inner.reads - self.overwritten
            self.writes |= inner.writes
            for name, tensor in variables.items():
                self.variable(name, tensor)
                inner.graph.inputs.append(inner.fetched.setdefault(name, Value(UnknownType(), name)))
                inner.fetched[name].graph = inner.graph
                results[key].append(inner.variables.get(name, inner.fetched[name]))
            inner.graph.set_outputs(results[key])
        return {key: Closure(inner.graph) for key, inner in scopes.items()}, list(variables)

"""Reads an MNN file into a program of unresolved operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.expansion import check_expansion
from tensorkiln.formats.mnn import layers, rounding
from tensorkiln.formats.mnn.flatbuffer import Table, Unpacker, fields
from tensorkiln.formats.mnn.schema import TABLES
from tensorkiln.formats.mnn.scope import Scope, Tensor
from tensorkiln.formats.mnn.subgraphs import Wiring, called
from tensorkiln.formats.mnn.table import MnnImporter, importers
from tensorkiln.formats.mnn.tensors import External, constant, input_port, numbers
from tensorkiln.formats.source import Source
from tensorkiln.ir.graph import Origin, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32, Array, UnknownType
from tensorkiln.system.limits import LimitError

_PARAMETERS = {
    **dict.fromkeys(layers.CONVOLUTIONS, "Convolution2D"),
    **dict.fromkeys(("Const", "TrainableParam"), "Blob"),
    "Input": "Input",
    "InnerProduct": "InnerProduct",
    "If": "IfParam",
    "While": "WhileParam",
}
"""The operators that the reader takes apart itself, with their tables."""
TAKEN_BY_THE_READER = frozenset({*_PARAMETERS, "Identity"})
_ON_SHAPES = ("Shape", "Size", "Rank")


def read_mnn(source: Source) -> Program:
    unpacker = Unpacker(source.data)
    try:
        net = unpacker.root()
    except ValueError as error:
        raise ModelError(f"{source.name} is damaged or cut short: {error}") from None
    if unpacker.unknown:
        raise UnsupportedError(f"{source.name} is of a newer MNN, or damaged: it has {unpacker.unknown[0]}")
    if net["usage"] == "INFERENCE_STATIC":
        raise UnsupportedError(f"{source.name} is a static model of MNN: convert it again without --saveStaticModel")
    reader, scope = _Reader(source, net), Scope(net["tensors"])
    inputs = [reader.read_input(node, scope) for node in net["nodes"] if node["type"] == "Input"]
    if len({port.name for port in inputs}) < len(inputs):
        raise ModelError(f"{source.name} is damaged: two of its inputs have one name")
    reader.read(net, scope)
    values = {scope.name(index): tensor.value for index, tensor in scope.tensors.items()}
    values |= {value.name: value for value in scope.graph.inputs}
    names = list(dict.fromkeys(net["output_names"] or _unread(net, scope)))
    if not names or not values.keys() >= set(names):
        raise ModelError(f"{source.name} is damaged: it does not compute all of its outputs")
    scope.graph.set_outputs([values[name] for name in names])
    return Program(scope.graph, inputs, [Port(name, None, None) for name in names], values)


def _unread(net: Table, scope: Scope) -> list[str]:
    """The results that nothing reads."""
    unread: dict[int, None] = {}
    for node in net["nodes"]:
        for index in node["inputs"].tolist():
            unread.pop(index, None)
        unread |= dict.fromkeys(node["outputs"].tolist() if len(node["inputs"]) else ())
    return list(map(scope.name, unread))


class _Reader:
    def __init__(self, source: Source, net: Table) -> None:
        self._source, self._framework = source, net["source"]
        self._plain_layout = "NHWC" if net["source"] in ("TENSORFLOW", "TFLITE") else "NCHW"
        subgraphs = {graph["name"]: graph for graph in net["subgraphs"]}
        self._wiring = Wiring(subgraphs, self.read)

        def contents(name: str | None) -> tuple[int, list[str | None]]:
            if name is not None and name not in subgraphs:
                raise ModelError(f"the subgraph {name!r} is named, but the model does not have it")
            nodes = (net if name is None else subgraphs[name])["nodes"]
            return len(nodes), [inner for node in nodes for inner in called(node)]

        main: str | None = None
        check_expansion(main, contents)

    def read_input(self, node: Table, scope: Scope) -> Port:
        if not (declared := node["parameters"]) or declared.kind != "Input" or len(node["outputs"]) != 1:
            raise ModelError(f"the input {node['name']!r} is not declared")
        name = scope.name(index := int(node["outputs"][0]))
        try:
            port = input_port(name, declared)
        except UnsupportedError as error:
            raise UnsupportedError(f"the input {name!r} has {error}") from None
        scope.define(index, Tensor(scope.graph.add_input(UnknownType(), name), declared["layout"]))
        return port

    def read(self, graph: Table, scope: Scope) -> None:
        """The scope has its inputs."""
        described, rounded = rounding.described_tensors(graph), rounding.rounded_tensors(graph)
        for node in graph["nodes"]:
            kind, indices = node["type"], node["outputs"].tolist()
            scope.origin = Origin(kind, node["name"] or "".join(map(scope.name, indices[:1])))
            inputs = list(map(scope.tensor, node["inputs"].tolist()))
            try:
                if (kind, self._framework) == ("Cast", "TFLITE") and described.keys() & indices:
                    raise UnsupportedError("it stands for QUANTIZE, whose scales MNN's converter has lost")
                for index, x in zip(indices, self._results(node, inputs, scope), strict=False):
                    scope.define(index, rounding.rounded(scope, x, rounded[index]) if index in rounded else x)
            except LimitError:
                raise
            except UnsupportedError as error:
                values = scope.add("refused", [x.value for x in inputs], {}, len(indices), [str(error)])
                for index, value in zip(indices, values, strict=True):
                    scope.define(index, Tensor(value, self._plain_layout))
            except (ModelError, LookupError, ValueError) as error:
                raise ModelError(f"{scope.origin}: {error}") from None

    def _results(self, node: Table, inputs: list[Tensor], scope: Scope) -> list[Tensor]:
        kind, table, external = node["type"], node["parameters"], External(self._source, node["external_path"])
        if kind in ("Extra", "Plugin") and table and table.kind == kind:
            raise UnsupportedError(f"the operator {table['type']!r}, which MNN's converter has not translated")
        if kind not in TAKEN_BY_THE_READER and kind not in importers():
            raise UnsupportedError("the operator")
        if table is not None and table.kind not in TABLES:
            raise UnsupportedError(f"parameters of the kind {table.kind}")
        if kind in _PARAMETERS and (table is None or table.kind != _PARAMETERS[kind]):
            raise ModelError("it lacks its parameters")
        match kind:
            case "Input":
                return [scope.tensor(index) for index in node["outputs"].tolist()]
            case "Identity":
                return inputs
            case "Const" | "TrainableParam":
                array = constant(table, external)
                return [Tensor(scope.stored(array), table["layout"] if array.ndim > 1 else self._plain_layout, True)]
            case "If":
                return self._wiring.branch(scope, table, inputs)
            case "While":
                return self._wiring.loop(scope, table, inputs)
            case "InnerProduct":
                return [Tensor(layers.inner_product(scope, table, inputs[0], external), inputs[0].layout)]
            case _ if kind in layers.CONVOLUTIONS:
                return [Tensor(layers.convolution(scope, kind, table, inputs, external), inputs[0].layout)]
        return self._operation(node, importers()[kind], inputs, scope, external)

    def _operation(
        self, node: Table, importer: MnnImporter, inputs: list[Tensor], scope: Scope, external: External
    ) -> list[Tensor]:
        table, count = node["parameters"], len(node["outputs"])
        taken = {name for name, each in importer.signature.parameters.items() if each.kind == each.KEYWORD_ONLY}
        leading = [x for x in inputs if importer.mixes and not x.is_constant] or inputs
        layout = leading[0].layout if leading else self._plain_layout
        content, operands = dict(table or {}), list[Value | Array | None](x.value for x in inputs)
        if table and importer.stored and len(inputs) == 1:
            operands += _stored(content, importer.stored, external)
        defaults = {field.name: _plain(field.default) for field in (fields(table.kind) if table else ()) if field}
        attributes = {
            name: _plain(item)
            for name, item in content.items()
            if name in taken or (name not in importer.ignores and _plain(item) != defaults[name])
        }
        extras = {"layout": layout, "own_layout": node["layout"], "count": count, "framework": self._framework}
        attributes |= {name: extras[name] for name in extras if name in taken}
        values = scope.add(node["type"], operands, attributes, count)
        if node["type"] in _ON_SHAPES:
            return [Tensor(value, self._plain_layout, True) for value in values]
        is_constant = all(x.is_constant for x in inputs)
        codes = inputs[0].rounding if inputs and rounding.only_moves(node) else None
        return [Tensor(value, attributes.get("destination", layout), is_constant, codes) for value in values]


def _plain(item: Any) -> Any:
    if isinstance(item, dict):
        return {name: _plain(each) for name, each in item.items()}
    return tuple(item.tolist()) if isinstance(item, np.ndarray) else item


def _stored(content: dict[str, Any], names: tuple[str, ...], external: External) -> list[Array | None]:
    """Takes the fields out of `content`."""
    items = [content.pop(name) for name in names]
    if len(places := content.pop("external", ())):
        items = [numbers(part, FLOAT32) for part in external.parts(places, len(names))]
    arrays = [constant(item, external) if isinstance(item, Table) else item for item in items]
    return [array if array is not None and array.size else None for array in arrays]

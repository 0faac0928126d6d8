"""Parses an ONNX file without copying its weights, which stay views of the file's bytes."""

import onnx

from tensorkiln.formats.protobuf import LENGTH_DELIMITED, fields

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9


def parse_model(data: memoryview) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, memoryview | None]]]:
    """The model without its main graph's initializers, and each of those beside its raw data."""
    rest, graphs = _split(data, _GRAPH)
    model = onnx.ModelProto.FromString(rest)
    initializers = []
    for graph in graphs:
        rest, tensors = _split(graph, _INITIALIZER)
        model.graph.MergeFromString(rest)
        for tensor in tensors:
            rest, raw = _split(tensor, _RAW_DATA)
            initializers.append((onnx.TensorProto.FromString(rest), raw[-1] if raw else None))
    return model, initializers


def _split(message: memoryview, wanted: int) -> tuple[bytes, list[memoryview]]:
    """The message without one of its fields, and that field's payloads."""
    kept, payloads, position = [], [], 0
    for number, kind, start, payload_start, end in fields(message):
        if (number, kind) == (wanted, LENGTH_DELIMITED):
            kept.append(message[position:start])
            payloads.append(message[payload_start:end])
            position = end
    return b"".join([*kept, message[position:]]), payloads

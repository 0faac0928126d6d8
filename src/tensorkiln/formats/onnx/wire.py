"""Parses an ONNX file without copying its weights, which stay views of the file's bytes."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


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
    for number, start, payload_start, end in _length_delimited_fields(message):
        if number == wanted:
            kept.append(message[position:start])
            payloads.append(message[payload_start:end])
            position = end
    return b"".join([*kept, message[position:]]), payloads


def _length_delimited_fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    position = 0
    while position < len(message):
        start = position
        tag, position = _varint(message, position)
        if tag & 7 == _VARINT:
            _, position = _varint(message, position)
        elif tag & 7 in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[tag & 7]
        elif tag & 7 == _LENGTH_DELIMITED:
            length, position = _varint(message, position)
            if position + length > len(message):
                raise DecodeError("it ends in the middle of a field")
            yield tag >> 3, start, position, position + length
            position += length
        else:
            raise DecodeError("it is not a protocol buffer")


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(message[position : position + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, position + count + 1
    raise DecodeError("it ends in the middle of a number")

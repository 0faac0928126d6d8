"""The wire format of protocol buffers, read without copying."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

VARINT, FIXED_64, LENGTH_DELIMITED, FIXED_32 = 0, 1, 2, 5
_FIXED_WIDTHS = {FIXED_64: 8, FIXED_32: 4}


def fields(message: memoryview) -> Iterator[tuple[int, int, int, int, int]]:
    """Each one's number and wire type, where it starts, where its payload starts, and where it ends."""
    end = 0
    while end < len(message):
        tag, payload = varint(message, start := end)
        if tag & 7 == VARINT:
            _, end = varint(message, payload)
        elif tag & 7 in _FIXED_WIDTHS:
            end = payload + _FIXED_WIDTHS[tag & 7]
        elif tag & 7 == LENGTH_DELIMITED:
            length, payload = varint(message, payload)
            end = payload + length
        else:
            raise DecodeError("it is not a protocol buffer")
        if end > len(message):
            raise DecodeError("it ends in the middle of a field")
        yield tag >> 3, tag & 7, start, payload, end


def varint(message: memoryview, position: int) -> tuple[int, int]:
    """With the position after it."""
    number = 0
    for count, byte in enumerate(message[position : position + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, position + count + 1
    raise DecodeError("it ends in the middle of a number")

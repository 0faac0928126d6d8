"""The WAV files that libsndfile would misread without an error."""

from __future__ import annotations

import struct

import numpy as np

from tensorkiln.ir.types import UINT8
from tensorkiln.tasks.speech.parts import Part

_INTEGERS, _EXTENSIBLE = 1, 0xFFFE
_CHUNK, _FORMAT, _EXTENSION = struct.Struct("<4sI"), struct.Struct("<HH8xHH"), struct.Struct("<18xH4xH")
_BITS_OFFSET, _LONGEST_FORMAT, _WORDS_AT_A_TIME = 14, 1024, 1 << 18
_UNKNOWN_LENGTH = 0x7FFF0000
"""A program that writes to a pipe leaves the data's length at zero, or at least at this."""
_LONGEST_PART = 1 << 30


def is_wav(start: bytes) -> bool:
    return start[:4] == b"RIFF" and start[8:12] == b"WAVE"


def wav_parts(whole: Part) -> list[Part]:
    """Each under a header that is right, since a pipe may have written more than one can count."""
    header, data = _chunks(whole)
    if len(header) < _FORMAT.size:
        raise ValueError("it is damaged: no format comes before its samples")
    shift, frame = _fill_words(header, data), _FORMAT.unpack_from(header)[2] or 1
    step, parts = _LONGEST_PART // frame * frame, []
    chunks = b"WAVE" + _CHUNK.pack(b"fmt ", len(header)) + header + bytes(len(header) % 2)
    for start in range(data.start, data.stop, step):
        length = min(step, data.stop - start)
        head = _CHUNK.pack(b"RIFF", len(chunks) + _CHUNK.size + length) + chunks + _CHUNK.pack(b"data", length)
        parts.append(Part(whole.file, start, start + length, head, shift))
    return parts


def _chunks(whole: Part) -> tuple[bytearray, Part]:
    """The format, and the samples."""
    position, header = 12, b""
    while (start := position + _CHUNK.size) <= len(whole):
        name, length = _CHUNK.unpack(whole.at(position, _CHUNK.size))
        if name == b"data" and not 0 < length < _UNKNOWN_LENGTH:
            length = len(whole) - start
        if start + length > len(whole):
            break
        if name == b"data":
            return bytearray(header), Part(whole.file, whole.start + start, whole.start + start + length)
        if not any(name):
            raise ValueError("it is damaged: it has zeros in place of a chunk")
        header = whole.at(start, min(length, _LONGEST_FORMAT)) if name == b"fmt " else header
        position = start + length + length % 2
    raise ValueError("it is cut short")


def _fill_words(header: bytearray, data: Part) -> int:
    """Declares samples that are narrower than their words to be of the words' width, and gives their `shift`.

    They belong in the high bytes, as an extensible header promises. ALSA's `arecord` writes them in the low ones.
    """
    encoding, channels, frame, bits = _FORMAT.unpack_from(header)
    is_extensible = encoding == _EXTENSIBLE and len(header) >= _EXTENSION.size
    if is_extensible:
        valid, encoding = _EXTENSION.unpack_from(header)
        bits = valid or bits
    width, used = frame // max(channels, 1), -(-bits // 8)
    if encoding != _INTEGERS or not 1 < used < width <= 4:
        return 0
    struct.pack_into("<H", header, _BITS_OFFSET, 8 * width)
    ends_in_zeros = ends_in_signs = may_be_high = True
    for start in range(0, len(data), width * _WORDS_AT_A_TIME):
        content = data.at(start, width * _WORDS_AT_A_TIME)
        words = np.frombuffer(content, UINT8, len(content) // width * width).reshape(-1, width)
        ends_in_zeros &= not words[:, used:].any()
        ends_in_signs &= bool((words[:, used:] == (words[:, used - 1 : used] >> 7) * np.uint8(0xFF)).all())
        may_be_high &= not words[:, : width - used].any()
    if (ends_in_zeros or ends_in_signs) and not (may_be_high and is_extensible):
        return int(8 * (width - used))
    if not may_be_high and not is_extensible:
        raise ValueError(f"its header says {bits} bits, but its words of {8 * width} bits are full")
    return 0

"""Ogg's pages. libsndfile reads only the first stream of a chain, and passes over what is cut or damaged."""

from __future__ import annotations

import itertools
import struct
import zlib

from tensorkiln.tasks.speech.parts import Part

MAGIC = b"OggS"
_PAGE, _CHECKSUM = struct.Struct("<5xB20xB"), slice(22, 26)
_FIRST, _LAST, _MOST_SEGMENTS = 2, 4, 255
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def ogg_parts(whole: Part) -> list[Part]:
    """The last page need not say that it is the last: many recorders leave that out."""
    starts, position, flags = [0], 0, _FIRST
    while header := whole.at(position, _PAGE.size + _MOST_SEGMENTS):
        if flags & _LAST and not header.startswith(MAGIC):
            break
        follows_first, (flags, segments) = flags & _FIRST, _PAGE.unpack_from(header.ljust(_PAGE.size))
        length = _PAGE.size + segments + sum(header[_PAGE.size : _PAGE.size + segments])
        if len(page := whole.at(position, length)) < length:
            raise ValueError("it is cut short or damaged")
        if not _is_intact(bytearray(page)):
            raise ValueError(f"it is damaged after byte {position}")
        if flags & _FIRST and not follows_first:
            starts.append(position)
        position += length
    edges = [whole.start + offset for offset in (*starts, position)]
    return [Part(whole.file, start, stop) for start, stop in itertools.pairwise(edges)]


def _is_intact(page: bytearray) -> bool:
    """Ogg's checksum is zlib's with the bits in the other order, and with no inversion at either end."""
    stored, page[_CHECKSUM] = page[_CHECKSUM], bytes(4)
    return zlib.crc32(page.translate(_MIRRORED), 2**32 - 1) ^ 2**32 - 1 == int.from_bytes(stored.translate(_MIRRORED))

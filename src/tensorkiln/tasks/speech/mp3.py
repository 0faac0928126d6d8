"""An MP3's frames. libsndfile stops at a length that may be a guess, or that of the first of joined files."""

from __future__ import annotations

import re

from tensorkiln.tasks.speech.parts import Part

_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xeb]")
_COUNT = re.compile(rb"(?:Xing|Info)\0\0\0[\1\3\5\7\t\v\r\x0f](?!\0{4})")
_ID3V1_BYTES, _ID3V2_HEADER, _COUNT_WITHIN, _NEAR = 128, 10, 52, 4096
_CLOSING_TAGS = (b"APETAGEX", b"LYRICSBEGIN")


def without_tags(part: Part) -> Part:
    """From after the ID3 tags at its start."""
    while (header := part.at(0, _ID3V2_HEADER)).startswith((b"ID3", b"TAG")):
        size = sum(byte << 7 * place for place, byte in enumerate(header[:5:-1]))
        part = part.after(_ID3V1_BYTES if header.startswith(b"TAG") else _ID3V2_HEADER + size)
    return part


def from_first_frame(part: Part) -> Part | None:
    """A recording of a stream begins within a frame, and a tag may have padding that it does not count."""
    return part.after(found.start()) if (found := _FRAME.search(part.at(0, _NEAR))) else None


def counts_frames(part: Part) -> bool:
    return bool(_COUNT.search(part.at(0, _COUNT_WITHIN)))


def unread_frames(part: Part) -> Part | None:
    """Once libsndfile has stopped. A few bytes are a last frame that is cut, or padding."""
    rest = without_tags(part.after(part.tell()))
    start = rest.at(0, _NEAR + 1)
    if len(start) <= _NEAR or start.startswith(_CLOSING_TAGS) or not any(start + rest.at(len(rest) - _NEAR, _NEAR)):
        return None
    if not _FRAME.match(start):
        raise ValueError(f"it is damaged at byte {rest.start}")
    return rest

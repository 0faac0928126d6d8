"""A body of multipart/form-data, which stays in memory."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.exceptions import HTTPException

from tensorkiln.errors import InputError
from tensorkiln.system.deadlines import check_interpreter_deadline
from tensorkiln.tools.serve.long_json import LONG_BYTES

_MOST_PARTS = 64

logging.getLogger("python_multipart").setLevel(logging.ERROR)  # a malformed form is the client's to hear of


@dataclass
class _Part:
    headers: list[tuple[bytearray, bytearray]] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)

    def name(self) -> str:
        headers = {bytes(name.lower()): bytes(value) for name, value in self.headers}
        if headers.get(b"content-transfer-encoding", b"binary").strip().lower() not in (b"binary", b"8bit", b"7bit"):
            raise InputError("a part of the form has a Content-Transfer-Encoding, which is not supported")
        return parse_options_header(headers.get(b"content-disposition"))[1].get(b"name", b"").decode("latin-1")


def read_form(content_type: str, body: bytearray) -> list[tuple[str, bytes]]:
    """Each part's name and content."""
    kind, options = parse_options_header(content_type)
    if kind.strip() != b"multipart/form-data" or not (boundary := options.get(b"boundary")):
        expected = "multipart/form-data with a boundary is expected, as `curl -F file=@sound.wav` sends"
        raise HTTPException(415, f"Content-Type is {content_type!r:.200}, where {expected}")
    parts, ends = list[_Part](), list[bool]()

    def begin_part() -> None:
        if len(parts) == _MOST_PARTS:
            raise HTTPException(413, f"the form has over {_MOST_PARTS} parts")
        parts.append(_Part())

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": begin_part,
                "on_header_begin": lambda: parts[-1].headers.append((bytearray(), bytearray())),
                "on_header_field": lambda data, start, end: parts[-1].headers[-1][0].extend(data[start:end]),
                "on_header_value": lambda data, start, end: parts[-1].headers[-1][1].extend(data[start:end]),
                "on_part_data": lambda data, start, end: parts[-1].pieces.append(data[start:end]),
                "on_end": lambda: ends.append(True),
            },
        )
        for start in range(0, len(body), LONG_BYTES):
            check_interpreter_deadline()
            parser.write(bytes(body[start : start + LONG_BYTES]))
    except FormParserError as error:
        raise InputError(f"the form is malformed: {error}") from None
    if not ends:
        raise InputError("the form is malformed: it lacks its last boundary")
    return [(part.name(), b"".join(part.pieces)) for part in parts]

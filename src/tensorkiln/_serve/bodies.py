"""Reads the body of a request, within a limit."""

import asyncio
import json
import zlib
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from tensorkiln.errors import InputError

_MOST_SILENT_SECONDS = 30  # a stalled upload holds a place in the queue, and holds up a shutdown
_LEAST_BYTES_A_SECOND = 10_000  # and so does one that trickles
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def read_body(request: Request, limit: int) -> bytes:
    """The limit holds both as the body is sent and once it is decompressed."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding != "identity" and encoding not in _WINDOW_BITS:
        raise HTTPException(415, f"Content-Encoding is {encoding!r}, where gzip or deflate is expected")
    _check_size(int(request.headers.get("content-length", 0)), limit)
    chunks, size, clock = [], 0, asyncio.get_running_loop().time
    start = clock()
    try:
        async with asyncio.timeout(_MOST_SILENT_SECONDS) as deadline:
            async for chunk in request.stream():
                _check_size(size := size + len(chunk), limit)
                chunks.append(chunk)
                deadline.reschedule(min(clock(), start + size / _LEAST_BYTES_A_SECOND) + _MOST_SILENT_SECONDS)
    except TimeoutError:
        message = f"the body stalled, or came at less than {_LEAST_BYTES_A_SECOND} bytes a second"
        raise HTTPException(408, message, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise InputError("the connection closed before the body had come") from None
    body = b"".join(chunks)
    return body if encoding == "identity" else await asyncio.to_thread(_decompress, body, encoding, limit)


def parse_object(text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError("the request must be a JSON object")
    return document


def _check_size(size: int, limit: int, what: str = "body") -> None:
    if size > limit:
        raise HTTPException(413, f"the {what} is larger than the limit of {limit} bytes")


def _decompress(body: bytes, encoding: str, limit: int) -> bytes:
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InputError(f"the body is not valid {encoding}: {error}") from None
    _check_size(len(plain), limit, "decompressed body")
    if not stream.eof or stream.unused_data:
        raise InputError(f"the body is not one whole {encoding} stream")
    return plain

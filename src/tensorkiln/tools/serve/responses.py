"""Answers in JSON, and refusals."""

import asyncio
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorkiln.errors import DeadlineError, FileError, InputError, UnsupportedError
from tensorkiln.tasks.text import ContextError

_PIECE_BYTES = 256 << 10


def to_json(document: Any) -> bytes:
    """In ASCII, since a name that is echoed to a client may hold a lone surrogate."""
    return json.dumps(document, separators=(",", ":")).encode()


def json_response(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(document), status, headers, "application/json")


class PacedResponse(Response):
    """Sent as the client reads it, since the server would copy whatever it is given at once."""

    def __init__(
        self, parts: Sequence[bytes | memoryview], media_type: str, headers: Mapping[str, str] | None = None
    ) -> None:
        self.size = sum(map(len, parts))
        super().__init__(None, 200, {**(headers or {}), "Content-Length": str(self.size)}, media_type)
        self._parts = [b"".join(parts)] if self.size <= _PIECE_BYTES else parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        left = self.size
        for part in self._parts:
            for start in range(0, len(part), _PIECE_BYTES):
                left -= len(piece := bytes(part[start : start + _PIECE_BYTES]))
                await send({"type": "http.response.body", "body": piece, "more_body": left > 0})
                if left:
                    await asyncio.sleep(0)  # a send waits only for a slow client


def public_message(error: Exception) -> str:
    """Where the model lies is not for clients to know."""
    if not isinstance(error, FileError):
        return str(error)
    print(f"error: {error}", file=sys.stderr, flush=True)
    return "the model's file has changed or cannot be read: the server's log has the details"


def openai_error(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def refusal(
    scope: Scope, status: int, message: str, headers: Mapping[str, str] | None = None, code: str | None = None
) -> Response:
    """In the form of the protocol that the request's path belongs to."""
    is_openai = scope["path"].startswith("/v1/")
    return json_response(openai_error(status, message, code) if is_openai else {"error": message}, status, headers)


def busy(message: str) -> HTTPException:
    return HTTPException(503, message, {"Retry-After": "1"})


async def on_refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    is_the_routers = error.detail in ("Not Found", "Method Not Allowed")
    message = f"there is no endpoint {request.method} {request.scope['path']}" if is_the_routers else error.detail
    return refusal(request.scope, error.status_code, message, error.headers)


def status_of(error: Exception) -> int:
    return 400 if isinstance(error, InputError | UnsupportedError) else 504 if isinstance(error, DeadlineError) else 500


async def on_error(request: Request, error: Exception) -> Response:
    code = "context_length_exceeded" if isinstance(error, ContextError) else None
    return refusal(request.scope, status_of(error), public_message(error), code=code)


async def on_fault(request: Request, error: Exception) -> Response:
    return refusal(request.scope, 500, f"the server failed with {type(error).__name__}: its log has the details")

"""Answers in JSON, and refusals."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response


def to_json(document: Any) -> bytes:
    """In ASCII, since a name that is echoed to a client may hold a lone surrogate."""
    return json.dumps(document, separators=(",", ":")).encode()


def json_response(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(document), status, headers, "application/json")


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_response({"error": message}, status, headers)


def busy(message: str) -> HTTPException:
    return HTTPException(503, message, {"Retry-After": "1"})


async def on_refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    is_the_routers = error.detail in ("Not Found", "Method Not Allowed")
    message = f"there is no endpoint {request.method} {request.scope['path']}" if is_the_routers else error.detail
    return refusal(error.status_code, message, error.headers)


async def on_bad_input(request: Request, error: Exception) -> Response:
    return refusal(400, str(error))


async def on_fault(request: Request, error: Exception) -> Response:
    return refusal(500, f"the server failed with {type(error).__name__}: its log has the details")

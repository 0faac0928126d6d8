"""What the routes of every protocol share: the token, the limits, the metrics and the form of errors."""

import hmac
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorkiln._serve import responses
from tensorkiln._serve.metrics import Metrics
from tensorkiln.errors import Error

_HEALTH_PATHS = {"/v2/health/live": "live", "/v2/health/ready": "ready"}
"""They need no token, as probes have none."""
_MODEL_KEY = "tensorkiln.model"


class Service:
    def __init__(self, *, token: str | None, most_pending: int, most_body_bytes: int) -> None:
        self.most_pending, self.most_body_bytes, self.metrics = most_pending, most_body_bytes, Metrics()
        self._token = None if token is None else os.fsencode(token)

    def application(self, routes: Sequence[Route]) -> ASGIApp:
        """A route refuses a request by raising an `HTTPException`, or an `InputError` for the status 400."""
        own = [Route("/metrics", self._show_metrics), *(Route(path, _show_health) for path in _HEALTH_PATHS)]
        routed = Starlette(
            routes=[*routes, *own],
            exception_handlers={
                HTTPException: responses.on_refusal,
                Error: responses.on_error,
                Exception: responses.on_fault,
            },
        )

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            async def counted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self.metrics.responses.labels(scope.get(_MODEL_KEY, ""), message["status"]).inc()
                await send(message)

            if self._lets_in(scope):
                await routed(scope, receive, counted)
            else:
                challenge = {"WWW-Authenticate": "Bearer"}
                refused = responses.refusal(scope, 401, "the bearer token is missing or wrong", challenge)
                await refused(scope, receive, counted)

        return guarded

    def _lets_in(self, scope: Scope) -> bool:
        if self._token is None or scope["path"] in _HEALTH_PATHS:
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return hmac.compare_digest(given.strip(), self._token) and scheme.lower() == b"bearer"

    async def _show_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _show_health(request: Request) -> Response:
    """Every model is compiled before the first request is read."""
    return responses.json_response({_HEALTH_PATHS[request.scope["path"]]: True})


class Admission:
    """Bounds the requests of one model that are being read, waiting or running. For the event loop's thread only."""

    def __init__(self, service: Service, model: str) -> None:
        self._model, self._most, self._pending = model, service.most_pending, 0
        self._seconds = service.metrics.request_seconds.labels(model)
        service.metrics.pending.labels(model).set_function(lambda: self._pending)

    @contextmanager
    def place_for(self, request: Request) -> Iterator[None]:
        """To be taken before the body is read, so that the bound is one on memory too."""
        request.scope[_MODEL_KEY] = self._model
        if self._pending >= self._most:
            raise responses.busy(f"the queue of model {self._model!r} is full, with {self._most} requests")
        self._pending += 1
        start = time.perf_counter()
        try:
            yield
        finally:
            self._pending -= 1
            self._seconds.observe(time.perf_counter() - start)

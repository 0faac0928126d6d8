"""What the routes of every protocol share: access, the limits, the metrics and the form of errors."""

import asyncio
from collections.abc import Callable, Sequence

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorkiln.errors import Error
from tensorkiln.tools.serve import responses
from tensorkiln.tools.serve.access import Access
from tensorkiln.tools.serve.admission import MODEL_KEY, TICKET_KEY, Admission, Memory
from tensorkiln.tools.serve.connections import connection_of
from tensorkiln.tools.serve.metrics import Metrics

_HEALTH_PATHS = {"/health": "ready", "/v2/health/live": "live", "/v2/health/ready": "ready"}
"""They need no token, as probes have none."""
_STATUS_KEY = "tensorkiln.status"


class Service:
    def __init__(self, access: Access, *, most_pending: int, most_body_bytes: int, most_bytes: int) -> None:
        self.most_body_bytes, self.metrics = most_body_bytes, Metrics()
        self._access, self._most_pending, self._memory = access, most_pending, Memory(most_bytes)

    def admission(self, model: str) -> Admission:
        return Admission(model, self._most_pending, self._memory, self.metrics)

    def application(self, routes: Sequence[Route]) -> ASGIApp:
        """A route refuses a request by raising an `HTTPException`, or an `InputError` for the status 400.

        It is cancelled when its client leaves.
        """
        own = [Route("/metrics", self._show_metrics), *(Route(path, _show_health) for path in _HEALTH_PATHS)]
        routed = Starlette(
            routes=[*routes, *own],
            exception_handlers={
                HTTPException: responses.on_refusal,
                Error: responses.on_error,
                Exception: responses.on_fault,
            },
        )
        guarded = _checked(routed, self._access.check_token, exempt=tuple(_HEALTH_PATHS))
        if origins := self._access.origins:  # a browser's preflight request carries no token
            guarded = CORSMiddleware(guarded, origins, ["GET", "POST"], ["*"], expose_headers=["*"])
        return self._supervised(_checked(guarded, self._access.check_site))

    def _supervised(self, application: ASGIApp) -> ASGIApp:
        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            async def counted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    scope[_STATUS_KEY] = message["status"]
                    self.metrics.responses.labels(scope.get(MODEL_KEY, ""), message["status"]).inc()
                await send(message)

            if (connection := connection_of(scope)).is_lost:
                return
            connection.serving = asyncio.current_task()
            try:
                await application(scope, receive, counted)
            except asyncio.CancelledError:
                if _STATUS_KEY not in scope and not connection.is_lost and not connection.stalled_since:
                    await responses.refusal(scope, 503, "the server is shutting down")(scope, receive, counted)
            finally:
                connection.serving = None
                if ticket := scope.pop(TICKET_KEY, None):
                    ticket.close()

        return serve

    async def _show_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})


def _checked(application: ASGIApp, check: Callable[[dict[bytes, bytes]], None], exempt: Sequence[str] = ()) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        answer = application
        try:
            if scope["path"] not in exempt:
                check(dict(scope["headers"]))
        except HTTPException as error:
            answer = responses.refusal(scope, error.status_code, error.detail, error.headers)
        await answer(scope, receive, send)

    return serve


async def _show_health(request: Request) -> Response:
    """Every model is compiled before the first request is read."""
    return responses.json_response({_HEALTH_PATHS[request.scope["path"]]: True})

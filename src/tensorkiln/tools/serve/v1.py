"""The routes of OpenAI's interface, for each kind of model: which model a request is for, and its admission."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tensorkiln.tasks.kinds import Kind
from tensorkiln.tools.serve.admission import Admission, Ticket
from tensorkiln.tools.serve.bodies import read_body
from tensorkiln.tools.serve.long_json import LONG_BYTES
from tensorkiln.tools.serve.offloading import READER
from tensorkiln.tools.serve.responses import json_response
from tensorkiln.tools.serve.service import Service

CHAT, TRANSLATIONS = "/v1/chat/completions", "/v1/audio/translations"
PATHS: dict[Kind, tuple[str, ...]] = {
    "language_model": (CHAT, "/v1/completions"),
    "embedder": ("/v1/embeddings",),
    "reranker": ("/v1/rerank",),
    "transcriber": ("/v1/audio/transcriptions", TRANSLATIONS),
}


class _Addressed(Protocol):
    @property
    def model(self) -> str | None: ...


_Asked = TypeVar("_Asked", bound=_Addressed)


@dataclass(frozen=True)
class Call:
    request: Request
    ticket: Ticket
    send: Send

    async def respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self.send)


class Served(ABC, Generic[_Asked]):
    """A model that answers at the paths of its kind."""

    kind: ClassVar[Kind]
    name: str
    most_tokens: int | None = None

    @staticmethod
    @abstractmethod
    def read(request: Request, body: bytearray) -> _Asked:
        """It runs off the event loop if the body is long."""

    @abstractmethod
    async def answer(self, asked: _Asked, call: Call) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Drops what is waiting, and ends what is running."""


def v1_routes(service: Service, served: Sequence[Served[Any]]) -> list[Route]:
    named, started = {each.name: each for each in served}, int(time.time())

    def described(each: Served[Any]) -> dict[str, Any]:
        entry = {"id": each.name, "object": "model", "created": started, "owned_by": "tensorkiln", "kind": each.kind}
        return entry | ({"max_model_len": each.most_tokens} if each.most_tokens else {})

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(described, served))})

    async def model(request: Request) -> Response:
        if (name := request.path_params["name"]) not in named:
            raise _absent(f"model {name!r:.200}", named)
        return json_response(described(named[name]))

    routes = [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
    for kind, paths in PATHS.items():
        own = [each for each in served if each.kind == kind]
        # The models of a kind share a queue, as only a request's body names its model.
        admission = service.admission("+".join(each.name for each in own)) if own else None
        endpoint = _Endpoint(kind.replace("_", " "), own, named, admission, service.most_body_bytes)
        routes += [Route(path, endpoint, methods=["POST"]) for path in paths]
    return routes


def _absent(what: str, named: dict[str, Served[Any]]) -> HTTPException:
    others = ", ".join(f"{name!r} at {PATHS[each.kind][0]}" for name, each in named.items())
    return HTTPException(404, f"there is no {what}: the server has {others or 'only the models under /v2'}")


@dataclass(frozen=True)
class _Endpoint:
    noun: str
    own: Sequence[Served[Any]]
    named: dict[str, Served[Any]]
    """Of every kind."""
    admission: Admission | None
    most_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.admission:
            raise _absent(self.noun, self.named)
        request = Request(scope, receive)
        ticket = self.admission.admit(request)
        body = await read_body(request, self.most_body_bytes, ticket)
        asked = await READER.run(lambda: self.own[0].read(request, body), is_long=len(body) > LONG_BYTES)
        body = bytearray()
        chosen = self.named.get(asked.model, self.own[0] if len(self.own) == 1 else None)
        if chosen is None or chosen not in self.own:
            raise _absent(f"{self.noun} {asked.model!r:.200}", self.named)
        await chosen.answer(asked, Call(request, ticket, send))

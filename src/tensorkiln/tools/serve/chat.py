"""The routes of OpenAI's interface for language models."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tensorkiln.errors import Error
from tensorkiln.tools.serve.admission import Admission
from tensorkiln.tools.serve.bodies import read_body
from tensorkiln.tools.serve.chat_answers import Answer, ChatAnswer, TextAnswer
from tensorkiln.tools.serve.chat_messages import Asked, read_chat_request, read_completion_request
from tensorkiln.tools.serve.long_json import LONG_BYTES
from tensorkiln.tools.serve.offloading import READER
from tensorkiln.tools.serve.replier import Replier
from tensorkiln.tools.serve.responses import json_response, openai_error, public_message, to_json
from tensorkiln.tools.serve.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


def chat_routes(service: Service, repliers: Sequence[Replier]) -> list[Route]:
    named, started = {replier.name: replier for replier in repliers}, int(time.time())

    def described(replier: Replier) -> dict[str, Any]:
        entry = {"id": replier.name, "object": "model", "created": started, "owned_by": "tensorkiln"}
        return entry | {"max_model_len": replier.model.context}

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(described, repliers))})

    async def model(request: Request) -> Response:
        return json_response(described(_find(named, request.path_params["name"])))

    routes = [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
    if repliers:
        admission = service.admission("+".join(named))  # the models share it, as only a request's body names its model
        for path, read, kind in (
            ("/v1/chat/completions", read_chat_request, ChatAnswer),
            ("/v1/completions", read_completion_request, TextAnswer),
        ):
            routes.append(
                Route(path, _Completions(named, admission, service.most_body_bytes, read, kind), methods=["POST"])
            )
    return routes


def _find(repliers: dict[str, Replier], name: str | None) -> Replier:
    if name not in repliers:
        others = ", ".join(map(repr, repliers)) or "none"
        raise HTTPException(404, f"there is no language model {name!r:.200}: the server has {others}")
    return repliers[name]


@dataclass(frozen=True)
class _Completions:
    repliers: dict[str, Replier]
    admission: Admission
    most_body_bytes: int
    read: Callable[[bytearray], Asked]
    kind: type[Answer]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        ticket = self.admission.admit(request)
        body = await read_body(request, self.most_body_bytes, ticket)
        asked = await READER.run(lambda: self.read(body), is_long=len(body) > LONG_BYTES)
        body = bytearray()
        [first, *others] = self.repliers.values()
        await _answer(_find(self.repliers, asked.model) if others else first, asked, self.kind, request, send)


async def _answer(replier: Replier, asked: Asked, kind: type[Answer], request: Request, send: Send) -> None:
    replies = await replier.accept(asked)
    answer = kind(replier.name, replier.model, asked, replies)

    async def send_events(*documents: object, ending: bytes = b"") -> None:
        if body := b"".join(b"data: %b\n\n" % to_json(document) for document in documents) + ending:
            await send({"type": "http.response.body", "body": body, "more_body": not ending})

    if asked.streams:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send_events(*answer.first_chunks())
    try:
        async with aclosing(replier.compute(replies, streams=asked.streams)) as passes:
            async for steps in passes:
                await send_events(*(chunk for index, step in steps for chunk in answer.chunks(index, step)))
    except Error as error:  # the request was accepted, so the fault is the model's or the machine's
        if not asked.streams:
            raise HTTPException(500, public_message(error)) from None
        await send_events(openai_error(500, public_message(error)), ending=b"\n")
        return
    if asked.streams:
        await send_events(*answer.last_chunks(), ending=b"data: [DONE]\n\n")
    else:
        await json_response(answer.whole())(request.scope, request.receive, send)

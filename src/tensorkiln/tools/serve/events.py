"""Server-sent events."""

from starlette.types import Send

from tensorkiln.tools.serve.responses import openai_error, to_json

DONE = b"data: [DONE]\n\n"
_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Events:
    """The response begins with the first event, so that an earlier failure can have a status of its own."""

    def __init__(self, send: Send) -> None:
        self._send, self.has_begun = send, False

    async def begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})

    async def send(self, *documents: object, ending: bytes = b"") -> None:
        if body := b"".join(b"data: %b\n\n" % to_json(document) for document in documents) + ending:
            await self.begin()
            await self._send({"type": "http.response.body", "body": body, "more_body": not ending})

    async def fail(self, status: int, message: str) -> None:
        await self.send(openai_error(status, message), ending=b"\n")

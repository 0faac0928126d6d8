"""A language model, as OpenAI's completions and chat completions."""

from __future__ import annotations

from contextlib import aclosing
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tensorkiln.errors import Error
from tensorkiln.tools.serve.chat_answers import ChatAnswer, TextAnswer
from tensorkiln.tools.serve.chat_messages import Asked, read_chat_request, read_completion_request
from tensorkiln.tools.serve.events import DONE, Events
from tensorkiln.tools.serve.metrics import Metrics
from tensorkiln.tools.serve.replier import Replier
from tensorkiln.tools.serve.responses import json_response, public_message
from tensorkiln.tools.serve.v1 import CHAT, Call, Served

if TYPE_CHECKING:
    from tensorkiln.tasks.text.model import LanguageModel


class ServedLanguageModel(Served[Asked]):
    kind = "language_model"

    def __init__(self, name: str, model: LanguageModel, metrics: Metrics) -> None:
        self.name, self.most_tokens, self._replier = name, model.context, Replier(name, model, metrics)

    @staticmethod
    def read(request: Request, body: bytearray) -> Asked:
        return read_chat_request(body) if request.scope["path"] == CHAT else read_completion_request(body)

    async def answer(self, asked: Asked, call: Call) -> None:
        replies, events = await self._replier.accept(asked), Events(call.send)
        kind = ChatAnswer if call.request.scope["path"] == CHAT else TextAnswer
        answer = kind(self.name, self._replier.model, asked, replies)
        if asked.streams:
            await events.begin()
            await events.send(*answer.first_chunks())
        try:
            async with aclosing(self._replier.compute(replies, streams=asked.streams)) as passes:
                async for steps in passes:
                    await events.send(*(chunk for index, step in steps for chunk in answer.chunks(index, step)))
        except Error as error:  # the request was accepted, so the fault is the model's or the machine's
            if not asked.streams:
                raise HTTPException(500, public_message(error)) from None
            await events.fail(500, public_message(error))
            return
        if asked.streams:
            await events.send(*answer.last_chunks(), ending=DONE)
        else:
            await call.respond(json_response(answer.whole()))

    def close(self) -> None:
        self._replier.close()

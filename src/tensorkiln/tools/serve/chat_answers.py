"""The answers of OpenAI's completions and chat completions, whole or in chunks."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tensorkiln.tools.serve.chat_messages import Asked

if TYPE_CHECKING:
    from tensorkiln.tasks.text.model import LanguageModel
    from tensorkiln.tasks.text.replies import Logprob, Reply, Step

Document = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Answer(ABC):
    """To one request. Its replies are the choices."""

    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]
    """The `object` of a whole answer, and of a chunk."""

    def __init__(self, name: str, model: LanguageModel, asked: Asked, replies: Sequence[Reply]) -> None:
        self._model, self._asked, self._replies = model, asked, replies
        self._heading = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self._begun = [0] * len(replies)
        """For each choice, what its chunks have given: the tool calls of a chat, or the characters of a completion."""

    @abstractmethod
    def _whole(self, index: int, reply: Reply) -> Document: ...

    @abstractmethod
    def _part(self, index: int, step: Step) -> Document | None:
        """None if the step adds nothing."""

    @abstractmethod
    def _empty(self) -> Document: ...

    def first_chunks(self) -> list[Document]:
        return []

    def whole(self) -> Document:
        choices = [
            _choice(index, self._whole(index, each), each.finish_reason) for index, each in enumerate(self._replies)
        ]
        return {**self._heading, "object": self.kinds[0], "choices": choices, "usage": self._usage()}

    def chunks(self, index: int, step: Step) -> list[Document]:
        choices = [_choice(index, part, None)] if (part := self._part(index, step)) else []
        choices += [_choice(index, self._empty(), step.finish_reason)] if step.finish_reason else []
        return [self._chunk(choice) for choice in choices]

    def last_chunks(self) -> list[Document]:
        return [self._chunk() | {"usage": self._usage()}] if self._asked.streams_usage else []

    def _chunk(self, *choices: Document) -> Document:
        return {**self._heading, "object": self.kinds[1], "choices": choices}

    def _usage(self) -> Document:
        """The choices of one prompt read it once."""
        firsts, written = self._replies[:: self._asked.options["n"]], sum(len(each.tokens) for each in self._replies)
        read, cached = sum(each.prompt_tokens for each in firsts), sum(each.cached_tokens for each in firsts)
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}


def _choice(index: int, content: Document, reason: str | None) -> Document:
    return {"index": index, "logprobs": None, **content, "finish_reason": "length" if reason == "context" else reason}


def _chat_logprobs(logprobs: Sequence[Logprob]) -> Document:
    def entry(each: Logprob) -> Document:
        return {"token": each.text, "bytes": list(each.bytes), "logprob": max(each.logprob, _LEAST_LOGPROB)}

    return {
        "content": [entry(each) | {"top_logprobs": list(map(entry, each.top))} for each in logprobs],
        "refusal": None,
    }


class ChatAnswer(Answer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def first_chunks(self) -> list[Document]:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk(_choice(index, opening, None)) for index in range(len(self._replies))]

    def _whole(self, index: int, reply: Reply) -> Document:
        is_asked = self._asked.options["logprobs"] or self._asked.options.get("top_logprobs")
        return {"message": reply.message, "logprobs": _chat_logprobs(reply.logprobs) if is_asked else None}

    def _part(self, index: int, step: Step) -> Document | None:
        calls = []
        for number, call in step.sections.calls:
            function = {"arguments": call.arguments}
            opening = {"id": call.id, "type": "function", "function": {"name": call.name, **function}}
            calls.append({"index": number, **(opening if number == self._begun[index] else {"function": function})})
            self._begun[index] = number + 1
        parts = {"content": step.sections.text, "reasoning_content": step.sections.reasoning, "tool_calls": calls}
        delta = {name: part for name, part in parts.items() if part}
        return (
            {"delta": delta, "logprobs": step.logprob and _chat_logprobs([step.logprob])}
            if delta or step.logprob
            else None
        )

    def _empty(self) -> Document:
        return {"delta": {}}


class TextAnswer(Answer):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def _whole(self, index: int, reply: Reply) -> Document:
        return self._text(index, reply.text, reply.logprobs)

    def _part(self, index: int, step: Step) -> Document | None:
        part = self._text(index, step.sections.text, [step.logprob] if step.logprob else [])
        return part if part["text"] or step.logprob else None

    def _empty(self) -> Document:
        return {"text": ""}

    def _text(self, index: int, text: str, logprobs: Sequence[Logprob]) -> Document:
        asked, reply, offset = self._asked, self._replies[index], self._begun[index]
        listed: list[tuple[str, Logprob | None]] = [(each.text, each) for each in logprobs]
        if asked.echoes and not offset:
            prompt = asked.prompts[index // asked.options["n"]]
            text = (prompt if isinstance(prompt, str) else self._model.decode(prompt)) + text
            listed[:0] = [(self._model.decode(reply.prompt[:1]), None), *((x.text, x) for x in reply.prompt_logprobs)]
        self._begun[index] += len(text)
        if not asked.options.get("logprobs"):
            return {"text": text}
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, each in listed:
            top = each and {other.text: max(other.logprob, _LEAST_LOGPROB) for other in (*each.top, each)}
            for column, item in zip(columns.values(), (token, top and top[token], top, offset), strict=True):
                column.append(item)
            offset += len(token)
        return {"text": text, "logprobs": columns}

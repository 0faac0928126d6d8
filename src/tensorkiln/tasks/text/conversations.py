"""Turns a conversation into a prompt. Where the chat template knows no tools, they are written into the messages."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.errors import Error, InputError, ModelError
from tensorkiln.tasks.text.description import Description
from tensorkiln.tasks.text.templates import ChatTemplate
from tensorkiln.tasks.text.text import Messages, Vocabulary
from tensorkiln.tasks.text.tools import CALL_FORMS, HERMES, CallForm, Tools

Message = dict[str, Any]
_RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")
_INSTRUCTIONS = """\
You can call functions. These are their names, descriptions and parameters:
<tools>
{tools}
</tools>

When one helps, call it in exactly this form, and wait for its result in a <tool_response>:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter's name": "its value"}}}}
</tool_call>"""
_PROBE_CALL = {"id": "0", "type": "function", "function": {"name": "probe_called", "arguments": {"x": 1}}}
_PROBE_FUNCTION = {"name": "probe_declared", "description": "", "parameters": {"type": "object", "properties": {}}}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]
_PROBE: Messages = [
    {"role": "system", "content": "probe_system"},
    {"role": "user", "content": "?"},
    {"role": "assistant", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "tool_call_id": "0", "content": "probe_result"},
]


class Conversations:
    def __init__(self, description: Description, vocabulary: Vocabulary) -> None:
        self._description, self._vocabulary = description, vocabulary

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not self._description.chat_template:
            raise InputError("the model has no chat template: it can continue a prompt, but not hold a conversation")
        return ChatTemplate(self._description.chat_template, self._description.special_tokens)

    @functools.cached_property
    def _tool_template(self) -> ChatTemplate:
        own = self._description.tool_template
        return ChatTemplate(own, self._description.special_tokens) if own else self._template

    @staticmethod
    def _probe(template: ChatTemplate, messages: Messages, **variables: Any) -> str:
        with contextlib.suppress(Error):
            return template.render(_checked(messages), variables)
        return ""

    @functools.cached_property
    def _own_form(self) -> CallForm | None:
        """The template must show the tools, a call and its result."""
        text = self._probe(self._tool_template, _PROBE[1:], tools=_PROBE_TOOLS)
        shown = (form for form in CALL_FORMS if form.opener + form.lead + form.head("probe_called") + "{" in text)
        return next(shown, None) if "probe_declared" in text and "probe_result" in text else None

    @functools.cached_property
    def _shows_system_with_tools(self) -> bool:
        """Gemma 2's template refuses a system message, and Mistral Nemo's drops it after a call."""
        if self._own_form:
            return "probe_system" in self._probe(self._tool_template, _PROBE, tools=_PROBE_TOOLS)
        return "probe_system" in self._probe(self._template, _PROBE[:2])

    @property
    def call_form(self) -> CallForm:
        return (self._own_form if self._description.chat_template else None) or HERMES

    def encode(self, messages: Messages, tools: Tools | None, variables: Mapping[str, Any] | None) -> list[int]:
        if not isinstance(variables := {} if variables is None else variables, Mapping):
            raise InputError(f"chat_template_kwargs is {variables!r:.80}: it must map names to values")
        if taken := [name for name in variables if name in (*_RESERVED, *self._description.special_tokens)]:
            raise InputError(f"chat_template_kwargs cannot set {taken[0]!r}")
        checked, template = _checked(messages), self._template
        if tools or any("tool_calls" in message or message["role"] == "tool" for message in checked):
            if self._own_form:
                template, variables = self._tool_template, {**variables, "tools": tools and tools.declared}
                checked = checked if self._own_form.between else _one_call_at_a_time(checked)
            else:
                checked = _instructed(_without_tool_roles(checked), tools)
            checked = checked if self._shows_system_with_tools else _without_system(checked)
        try:
            return self._vocabulary.encode_chat(template, checked, variables)
        except ModelError as error:
            if self._probe(template, _PROBE[1:2]):  # so the fault is in what it was given
                raise InputError(str(error)) from None
            raise


def _instructed(messages: list[Message], tools: Tools | None) -> list[Message]:
    if not tools:
        return messages
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools.declared)
    text, (first, *rest) = _INSTRUCTIONS.format(tools=listed), messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _without_system(messages: list[Message]) -> list[Message]:
    match messages:
        case [{"role": "system", "content": text}, {"role": "user"} as first, *rest]:
            return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
    return messages


def _checked(messages: Messages) -> list[Message]:
    """As templates expect them."""
    if not isinstance(messages, Sequence) or not messages:
        raise InputError(f"a prompt is a string or a list of at least one message, not {messages!r:.80}")
    checked = []
    for place, given in enumerate(messages):
        fields = {key: item for key, item in given.items() if item is not None} if isinstance(given, Mapping) else {}
        calls = fields.pop("tool_calls", ())
        message = {"content": ""} | fields if calls or fields.get("role") == "assistant" else fields
        if not {"role", "content"} <= message.keys() or not all(isinstance(text, str) for text in message.values()):
            raise InputError(f"message {place} must have a 'role' and a 'content', as strings: {given!r:.80}")
        if calls:
            message["tool_calls"] = [
                _checked_call(call, place) for call in (calls if isinstance(calls, Sequence) else [0])
            ]
        if "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
        checked.append(message)
    return checked


def _checked_call(call: Any, place: int) -> Message:
    match call:
        case {"function": {"name": str(name), "arguments": str() | dict() as arguments}}:
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
            return {
                "id": _short_id(call.get("id")),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
    raise InputError(f"message {place} has a tool call without a function's 'name' and 'arguments': {call!r:.80}")


def _short_id(given: object) -> str:
    """Mistral's templates take only nine letters and digits."""
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    return [
        message | {"tool_calls": [call]} if call else message
        for message in messages
        for call in message.get("tool_calls", [None])
    ]


def _without_tool_roles(messages: list[Message]) -> list[Message]:
    """Results join the user's turn, since a template may insist that the two sides alternate."""
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := [
            (call["function"]["name"], call["function"]["arguments"]) for call in message.pop("tool_calls", ())
        ]:
            content = f"{content}\n{HERMES.written(calls)}".lstrip("\n")
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        if follows_result and role == "user":
            plain[-1]["content"] += f"\n{content}"
        else:
            plain.append(message | {"role": role, "content": content})
        follows_result = message["role"] == "tool"
    return plain

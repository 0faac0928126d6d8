"""The requests of OpenAI's completions and chat completions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tensorkiln.errors import InputError
from tensorkiln.tools.serve.fields import Unbuilt, read_fields, switched_off
from tensorkiln.tools.serve.long_json import read_as

_MOST_CHOICES, _COMPLETION_TOKENS = 128, 16
_OPTIONS = """
    max_tokens temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty logit_bias seed stop
    response_format tools tool_choice chat_template_kwargs
"""
_OFF = """
    functions function_call audio web_search_options suffix documents chat_template continue_final_message
    use_beam_search min_tokens ignore_eos stop_token_ids include_stop_str_in_output bad_words allowed_token_ids
    truncate_prompt_tokens prompt_logprobs structured_outputs guided_json guided_regex guided_choice guided_grammar
    grammar json_schema mirostat dry_multiplier xtc_probability dynatemp_range samplers lora top_a
"""
_UNBUILT: Unbuilt = {
    **switched_off(_OFF),
    **dict.fromkeys(("best_of", "typical_p", "length_penalty", "repeat_penalty", "tfs_z"), (1,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "reasoning_effort": ("none", "medium"),
    "n_predict": (-1,),
}


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def plain(self) -> dict[str, Any]:
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        fields = {name: getattr(self, name) for name in self.__struct_fields__}
        return fields | {"role": "system" if self.role == "developer" else self.role, "content": text}


class _Common(Struct, kw_only=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=_MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: dict[str, Any] = {}
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None


class _Chat(_Common, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: int | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    echo: bool = False


class _Completion(_Common, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: int | None = None
    echo: bool = False


@dataclass(frozen=True)
class Asked:
    model: str | None
    prompts: list[Any]
    options: dict[str, Any]
    """For `LanguageModel.generate`, which checks them."""
    streams: bool
    streams_usage: bool
    echoes: bool = False


def _asked(request: _Common, prompts: list[Any], options: dict[str, Any], *, echoes: bool = False) -> Asked:
    if len(prompts) * request.n > _MOST_CHOICES:
        raise InputError(f"the request asks for {len(prompts) * request.n} choices, where {_MOST_CHOICES} is the most")
    if request.max_completion_tokens:
        options["max_tokens"] = request.max_completion_tokens
    streams_usage = bool(request.stream_options.get("include_usage"))
    return Asked(request.model, prompts, options | {"n": request.n}, request.stream, streams_usage, echoes)


def read_chat_request(body: bytearray) -> Asked:
    request = read_as(_Chat, fields := read_fields(body, _UNBUILT))
    options = {name: fields[name] for name in _OPTIONS.split() if name in fields}
    options |= {name: getattr(request, name) for name in ("logprobs", "top_logprobs", "parallel_tool_calls")}
    if request.echo:
        raise InputError("echo is True, which only /v1/completions supports")
    if request.reasoning_effort == "none":
        options["chat_template_kwargs"] = {"enable_thinking": False} | request.chat_template_kwargs
    return _asked(request, [[message.plain() for message in request.messages]], options)


def read_completion_request(body: bytearray) -> Asked:
    request = read_as(_Completion, fields := read_fields(body, _UNBUILT))
    options = {name: fields[name] for name in _OPTIONS.split() if name in fields}
    options = {"max_tokens": _COMPLETION_TOKENS, "raw": True} | options
    if request.logprobs is not None:
        options |= {"logprobs": True, "top_logprobs": request.logprobs, "prompt_logprobs": request.echo}
    is_one = isinstance(request.prompt, str) or isinstance(request.prompt[0], int)
    return _asked(request, [request.prompt] if is_one else list(request.prompt), options, echoes=request.echo)

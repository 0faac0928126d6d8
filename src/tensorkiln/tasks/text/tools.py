"""Tools and tool calls as OpenAI's interface has them, and the forms in which models write calls."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tensorkiln.errors import InputError
from tensorkiln.system.documents import typed

_MOST_TOOLS = 512
_NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class CallForm:
    """Calls are `{"name": ..., key: {...}}`, with these texts before, between and after them."""

    opener: str
    lead: str
    between: str | None
    """None where a reply has one call at most."""
    tail: str
    key: str = "arguments"

    def head(self, name: str) -> str:
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.key}": '

    def openers(self, functions: Sequence[Function]) -> list[str]:
        """The texts by which a reply is seen to call one."""
        return [self.opener] if self.opener else [self.head(each.name).rstrip() for each in functions]

    def written(self, calls: Sequence[tuple[str, Any]]) -> str:
        texts = [f"{self.head(name)}{json.dumps(arguments, ensure_ascii=False)}}}" for name, arguments in calls]
        return self.opener + self.lead + (self.between or "\n").join(texts) + self.tail


HERMES = CallForm("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
"""Also Qwen's and Granite 4's, and the one that any model is told to use if its template shows none of these."""
CALL_FORMS = (HERMES, CallForm("[TOOL_CALLS]", "[", ", ", "]"), CallForm("", "", None, "", "parameters"))
"""The others are Mistral's and Llama 3's."""


class Function(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        """A function takes no arguments but those that it lists, unless it says so."""
        schema = self.parameters or _NO_PARAMETERS
        if schema.get("type", "object") != "object":
            raise InputError(f"the parameters of the tool {self.name!r} must be of the type 'object'")
        is_listed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
        return {"type": "object", **({"additionalProperties": False} if is_listed else {}), **schema}


class _Tool(Struct):
    type: Literal["function"]
    function: Function


@dataclass(frozen=True)
class Tools:
    declared: Sequence[Any]
    """As they were given, for the prompt."""
    callable: Sequence[Function]
    is_required: bool
    is_parallel: bool


def read_tools(tools: Any, choice: Any, *, is_parallel: bool) -> Tools | None:
    try:
        functions = [tool.function for tool in typed(tools or [], Annotated[list[_Tool], Meta(max_length=_MOST_TOOLS)])]  # type: ignore[arg-type, var-annotated]
        json.dumps(tools)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"tools is refused: {error}") from None
    if len(names := {function.name for function in functions}) < len(functions):
        raise InputError("tools is refused: two have one name")
    match choice:
        case "none":
            return None
        case None | "auto":
            return Tools(tools, functions, False, is_parallel) if functions else None
        case "required" if functions:
            return Tools(tools, functions, True, is_parallel)
        case {"type": "function", "function": {"name": str(name)}} if name in names:
            return Tools(tools, [function for function in functions if function.name == name], True, False)
    expected = "'auto', 'none', or, with tools, 'required' or {'type': 'function', 'function': {'name': one of theirs}}"
    raise InputError(f"tool_choice is {choice!r:.200}: it must be {expected}")

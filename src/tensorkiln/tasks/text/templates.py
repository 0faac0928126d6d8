"""Chat templates: Jinja, with what transformers adds to it. They come with the model, so they run in a sandbox."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tensorkiln.errors import InputError, ModelError


class _GenerationTag(Extension):
    """It marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own is for HTML
        names = {"raise_exception": _refuse, "strftime_now": lambda form: time.strftime(form), **special_tokens}
        try:
            self._template = environment.from_string(source, names)
        except (jinja2.TemplateError, TypeError) as error:
            raise ModelError(f"the model's chat template is malformed: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Up to where the assistant's reply begins."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render(defaults | {**variables, "messages": messages})
        except InputError:
            raise
        except Exception as error:  # a template is a program
            raise ModelError(f"the model's chat template fails: {type(error).__name__}: {error}") from None

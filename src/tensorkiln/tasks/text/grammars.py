"""Holds a reply to a JSON schema or to the form of tool calls. llguidance does the matching."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import Error, InputError
from tensorkiln.ir.types import UINT8, Array
from tensorkiln.system.packages import require_packages
from tensorkiln.tasks.text.text import Vocabulary
from tensorkiln.tasks.text.tools import CallForm, Tools

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""A small model that may write any whitespace can write it for ever."""
_SPECIAL = b"\xff"  # llguidance's mark for a token that matches no text


def read_response_format(given: Any) -> Mapping[str, Any] | None:
    """Its schema."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict(schema)} | {
            "type": "json_schema",
            "json_schema": {"schema": dict(schema)},
        }:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    expected = "{'type': 'text'}, {'type': 'json_object'} or {'type': 'json_schema', 'json_schema': {'schema': ...}}"
    raise InputError(f"response_format is {given!r:.200}: it must be {expected}")


def _json(schema: Mapping[str, Any], *, is_strict: bool) -> str:
    """Unless it is strict, a keyword that cannot be enforced is passed over."""
    options = _SPACING | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a schema is not JSON: {error}") from None


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""


def write_grammar(
    schema: Mapping[str, Any] | None, tools: Tools | None, form: CallForm, *, after_reasoning: bool
) -> str:
    """In Lark's notation, for a reply that is the schema's JSON, or calls."""
    rules, choices = [], []
    if schema is not None and not (tools and tools.is_required):
        choices.append("answer")
        rules.append(f"answer: {_json(schema, is_strict=True)}")
    if tools:
        more = f"({_literal(form.between)} call)*" if form.between and tools.is_parallel else ""
        choices.append(f"{_literal(form.opener)} {_literal(form.lead)} call {more} {_literal(form.tail)}")
        heads = [
            f'{_literal(form.head(each.name))} arguments{number} "}}"' for number, each in enumerate(tools.callable)
        ]
        rules.append(f"call: {' | '.join(heads)}")
        for number, each in enumerate(tools.callable):
            rules.append(f"arguments{number}: {_json(each.schema, is_strict=bool(each.strict))}")
    blank = r"/\n{1,2}/?" if after_reasoning else ""
    return "\n".join([f"start: {blank} ({' | '.join(choices)})", *rules])


class Matchers:
    """A vocabulary as llguidance takes it. Of the special tokens, only the `markers` can be written."""

    def __init__(self, vocabulary: Vocabulary, markers: Sequence[str]) -> None:
        require_packages("a JSON schema or a tool", "tensorkiln[llm]", "llguidance")
        import llguidance

        self._vocabulary, self.bos_token_id = vocabulary, None
        hidden = {token for text, token in vocabulary.special_tokens.items() if text not in markers}
        pieces = enumerate([*vocabulary.token_bytes, b""])
        self.tokens = [_SPECIAL + str(at).encode() if at in hidden or not piece else piece for at, piece in pieces]
        self.eos_token_id = len(self.tokens) - 1
        self._numbers = {piece: token for token, piece in enumerate(self.tokens)}
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of a text that a grammar forces. The tokenizer's own may add a space, or be special."""
        tokens = self._vocabulary.encode_part(text.decode(errors="ignore"))
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        tokens = []
        while length := next((n for n in range(min(len(text), 32), 0, -1) if text[:n] in self._numbers), 0):
            tokens.append(self._numbers[text[:length]])
            text = text[length:]
        return tokens

    def compile(self, grammar: str) -> Matcher:
        import llguidance

        matcher = llguidance.LLMatcher(self._tokenizer, llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0)
        if matcher.is_error():
            raise InputError(f"a schema cannot be enforced: {matcher.get_error().splitlines()[0]:.500}")
        return Matcher(matcher, self)


class Matcher:
    def __init__(self, matcher: Any, matchers: Matchers) -> None:
        self._matcher, self._matchers = matcher, matchers

    def copy(self) -> Matcher:
        return Matcher(self._matcher.deep_copy(), self._matchers)

    @property
    def may_end(self) -> bool:
        return bool(self._matcher.is_accepting())

    @property
    def has_ended(self) -> bool:
        return bool(self._matcher.is_stopped())

    def banned(self, size: int) -> Array:
        """For so many logits. The tokens that end a reply are among them."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), UINT8)
        self._check()
        banned = np.unpackbits(bits, count=size, bitorder="little") == 0
        banned[self._matchers.eos_token_id :] = True
        return np.asarray(banned)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def add_text(self, text: str) -> bool:
        """Whether it could. Otherwise nothing has changed."""
        tokens = self._matchers(text.encode()) if text else []
        if is_valid := self._matcher.validate_tokens(tokens) == len(tokens):
            self._matcher.consume_tokens(tokens)
        return bool(is_valid)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise Error(f"the schema cannot be enforced further: {self._matcher.get_error().splitlines()[0]:.500}")

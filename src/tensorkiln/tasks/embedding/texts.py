"""From texts, alone or after a query, to their tokens, cut as transformers cuts them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Encoding

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.tasks.embedding.description import Description
from tensorkiln.tasks.text.templates import ChatTemplate
from tensorkiln.tasks.text.text import Vocabulary, check_unicode

_FEW_CHARACTERS, _CHARACTERS_A_TOKEN = 1 << 16, 16


class Encoded(NamedTuple):
    tokens: list[int]
    types: list[int]
    unpooled: int
    """So many of the first tokens are a prompt that the pooling leaves out."""
    is_cut: bool


def check_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} is {'None' if text is None else f'of the type {type(text).__name__}'}, not a str")
    check_unicode(text, name)
    return text


class Texts:
    def __init__(self, description: Description, longest: int) -> None:
        self._description, self._longest = description, longest
        self._vocabulary = Vocabulary(description, sys.maxsize)
        self._tokenizer, source = self._vocabulary.tokenizer, description.chat_template
        self._template = ChatTemplate(source, description.special_tokens) if source else None
        is_paired, self._suffix = description.kind == "reranker", 0
        if self._template:
            self._suffix = self._template_suffix(is_paired)
        if longest <= (fixed := self._suffix or self._tokenizer.num_special_tokens_to_add(is_paired)):
            raise InputError(f"max_tokens is {longest}, but the model adds {fixed} tokens to every text")

    def encode(self, texts: Sequence[str], prompt: str, query: str | None = None) -> list[Encoded]:
        """The prompt goes before the query, if there is one. The texts have been checked."""
        texts, query = list(map(self._shortened, texts)), query and self._shortened(query)
        if self._template:
            return [self._cut_chat(self._chat(prompt, query, text)) for text in texts]
        inputs = [prompt + text if query is None else (prompt + query, text) for text in texts]
        unpooled = 0 if self._description.pools_prompt or not prompt else self._prompt_length(prompt)
        encoded = [self._cut(encoding, unpooled) for encoding in self._tokenizer.encode_batch_fast(inputs)]
        if not all(each.tokens for each in encoded):
            raise InputError("an empty text has no vector in this model, whose tokenizer adds no token to it")
        return encoded

    def _shortened(self, text: str) -> str:
        """Tokenising takes some hundred bytes of memory for each character, so what will be cut anyway goes first."""
        count = max(_FEW_CHARACTERS, _CHARACTERS_A_TOKEN * self._longest)
        while count < len(text):
            part = text[-count:] if self._description.cuts_start else text[:count]
            if len(self._tokenizer.encode_batch_fast([part])[0]) > 2 * self._longest:
                return part
            count *= 4
        return text

    def _prompt_length(self, prompt: str) -> int:
        tokens = self._tokenizer.encode(prompt).ids
        return len(tokens) - (bool(tokens) and tokens[-1] in self._vocabulary.special_tokens.values())

    def _cut(self, encoding: Encoding, unpooled: int) -> Encoded:
        tokens = encoding.ids
        types = encoding.type_ids if self._description.has_types else [0] * len(tokens)
        if len(tokens) <= self._longest:
            return Encoded(tokens, types, unpooled, False)
        owners = encoding.sequence_ids
        places = [[place for place, owner in enumerate(owners) if owner == side] for side in range(2)]
        room = self._longest - len(tokens) + sum(map(len, places))
        shorter, longer = sorted(places, key=len)  # the longer loses first, and keeps an odd token
        share, lost = min(len(shorter), room // 2), set[int]()
        for each, count in ((shorter, share), (longer, room - share)):
            lost.update(each[: len(each) - count] if self._description.cuts_start else each[count:])
        kept = [place for place in range(len(tokens)) if place not in lost]
        return Encoded([tokens[place] for place in kept], [types[place] for place in kept], unpooled, True)

    def _chat(self, prompt: str, query: str | None, text: str) -> list[int]:
        assert self._template
        parts = {"system": prompt} if prompt else {}
        parts |= {"user": text} if query is None else {"query": query, "document": text}
        messages = [{"role": role, "content": content} for role, content in parts.items()]
        return self._vocabulary.encode_chat(self._template, messages, self._description.template_variables)

    def _template_suffix(self, is_paired: bool) -> int:
        """How many tokens follow the text."""
        one, other = (self._chat("", "a" if is_paired else None, text)[::-1] for text in ("a", "b c"))
        if one == other or (is_paired and one == self._chat("", "b c", "a")[::-1]):
            roles = "the roles query and document" if is_paired else "the role user"
            raise UnsupportedError(f"the model is not made for this task: its chat template has no place for {roles}")
        return next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), 0)

    def _cut_chat(self, tokens: list[int]) -> Encoded:
        if is_cut := len(tokens) > self._longest:
            start = len(tokens) - self._longest if self._description.cuts_start else 0
            tokens = tokens[start : start + self._longest - self._suffix] + tokens[len(tokens) - self._suffix :]
        return Encoded(tokens, [0] * len(tokens), 0, is_cut)

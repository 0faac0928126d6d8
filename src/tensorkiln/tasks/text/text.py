"""From prompts to tokens, and from tokens to their bytes and text."""

from __future__ import annotations

import functools
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tokenizers import AddedToken, Tokenizer, decoders

from tensorkiln.errors import InputError, ModelError
from tensorkiln.tasks.text import ContextError
from tensorkiln.tasks.text.description import Tokenizing
from tensorkiln.tasks.text.templates import ChatTemplate

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Tokens: TypeAlias = tuple[int, ...]
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_HIDDEN_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 256))
"""A byte-level vocabulary writes the bytes that are no visible characters as these."""
_MOST_REMEMBERED_PIECES = 1 << 14
_FEW_CHARACTERS = 8  # for each token of the context; up to there, finding the longest token would cost more


class Vocabulary:
    def __init__(self, description: Tokenizing, context: int, stop_tokens: Sequence[int] = ()) -> None:
        self._description, self.tokenizer, self._context = description, _parse(description), context
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_tokens: dict[str, int] = {token.content: at for at, token in added.items() if token.special}
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._alias_mark = secrets.token_hex(8)
        end = self.special_tokens.get(description.special_tokens.get("eos_token", ""))
        self.stop_tokens = frozenset([*stop_tokens, *([] if end is None else [end])])
        self._decode = functools.lru_cache(_MOST_REMEMBERED_PIECES)(self.tokenizer.decode)

    @functools.cached_property
    def size(self) -> int:
        return int(self.tokenizer.get_vocab_size())

    def token_named(self, text: str) -> int | None:
        token: int | None = self.tokenizer.token_to_id(text)
        return token

    def stream(self, preceding: Sequence[int], markers: Sequence[str] = ()) -> TextStream:
        """Special tokens give no text, but for the `markers`."""
        is_plain = isinstance(self.tokenizer.decoder, decoders.ByteLevel)
        visible = {self.special_tokens[text]: text for text in markers if text in self.special_tokens}
        return TextStream(self._decode, None if is_plain else preceding, visible)

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        """What each stands for within a text."""
        numbers = self.tokenizer.get_vocab(with_added_tokens=False)
        added = {number: token.content.encode() for number, token in self.tokenizer.get_added_tokens_decoder().items()}
        decode = _from_byte_level if "ByteLevel" in repr(self.tokenizer.decoder) else _from_piece
        found = {number: decode(text) for text, number in numbers.items()} | added
        return [found.get(number, b"") for number in range(max(found, default=-1) + 1)]

    def decode_all(self, tokens: Sequence[int]) -> str:
        """With the special tokens."""
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=False))

    def encode_part(self, text: str) -> list[int]:
        return _encode(self.tokenizer, text)

    def _alias(self, special: str) -> str:
        return f"<{self._alias_mark}{self.special_tokens[special]}>"

    @functools.cached_property
    def _literal_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """It takes the names of special tokens as text. With it comes the token that each alias's number stands for."""
        tokenizer = _parse(self._description)
        specials = {number: token for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        meanings = {self._alias(token.content): number for number, token in specials.items()}
        tokenizer.add_tokens([_matched_like(specials[number], alias) for alias, number in meanings.items()])
        tokenizer.encode_special_tokens = True
        added = tokenizer.get_added_tokens_decoder().items()
        return tokenizer, {at: meanings[token.content] for at, token in added if token.content in meanings}

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()), default=1)

    def _check_length(self, text: str) -> None:
        """Tokenising takes some hundred bytes of memory for each character, so a hopeless text is refused first."""
        share = len(text) / self._context
        if share > _FEW_CHARACTERS and share > self._longest_token:
            raise ContextError(f"the prompt has {len(text)} characters: a context of {self._context} cannot hold them")

    def encode(self, text: str) -> list[int]:
        """As it is: the names of special tokens stand for them, and the tokenizer may put its own in front."""
        self._check_length(text)
        return _encode(self.tokenizer, text, is_whole=True)

    def encode_chat(
        self, template: ChatTemplate, messages: Messages, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The name of a special token in a message stays text, so that a message cannot end itself and forge others."""
        mark = secrets.token_hex(8)

        def disguised(item: Any) -> Any:
            if isinstance(item, str):
                return self._special.sub(lambda match: f"{mark}{match[0].encode().hex()}-", item)
            if isinstance(item, Mapping):
                return {disguised(key): disguised(each) for key, each in item.items()}
            return list(map(disguised, item)) if isinstance(item, list | tuple) else item

        def restored(text: str) -> str:
            return re.sub(rf"{mark}(\w+)-", lambda match: bytes.fromhex(match[1]).decode(), text)

        try:
            text = template.render(disguised(messages), disguised(variables or {}))
        except RecursionError:
            raise InputError("the messages, the tools or the template's variables are nested too deeply") from None
        self._check_length(restored(text))
        if mark not in text:
            return _encode(self.tokenizer, text)
        tokenizer, meanings = self._literal_tokenizer  # in one piece, as a tokenizer may put a space before each
        text = restored(self._special.sub(lambda match: self._alias(match[0]), text))
        return [meanings.get(token, token) for token in _encode(tokenizer, text)]


def _parse(description: Tokenizing) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(description.tokenizer)
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"the model's tokenizer.json is malformed: {error}") from None
    tokenizer.no_truncation()  # a file that was saved after training keeps both
    tokenizer.no_padding()
    _add_configured_tokens(tokenizer, description)
    return tokenizer


def _add_configured_tokens(tokenizer: Tokenizer, description: Tokenizing) -> None:
    """Those that only tokenizer_config.json lists. What it names as the beginning and the end becomes special."""
    known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    if missing := [token for token in description.added_tokens if token[1] not in known]:
        tokenizer.add_tokens([AddedToken(text, **flags) for _, text, flags in missing])
        known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for number, text, _ in missing:
        if tokenizer.token_to_id(text) != number:
            raise ModelError(f"tokenizer_config.json has {text!r} as token {number}, which tokenizer.json contradicts")
    for name in ("bos_token", "eos_token"):
        if (text := description.special_tokens.get(name, "")) and tokenizer.token_to_id(text) is not None:
            token = known.get(text, AddedToken(text, normalized=False))
            if not token.special:
                tokenizer.add_special_tokens([token])


def _matched_like(token: AddedToken, text: str) -> AddedToken:
    """It takes the same spaces with it, and is found wherever it stands."""
    return AddedToken(text, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)


def check_unicode(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode: it holds {text[error.start]!a}") from None


def _encode(tokenizer: Tokenizer, text: str, *, is_whole: bool = False) -> list[int]:
    check_unicode(text, "the prompt")
    return list(tokenizer.encode(text, add_special_tokens=is_whole).ids)


def _from_byte_level(text: str) -> bytes:
    return text.translate(_HIDDEN_BYTES).encode("latin-1", "replace")


def _from_piece(text: str) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", text):
        return bytes.fromhex(text[3:5])
    return text.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


class TextStream:
    """Turns tokens into text as they come. It holds back half a character."""

    def __init__(
        self, decode: Callable[[Tokens], str], preceding: Sequence[int] | None, visible: Mapping[int, str]
    ) -> None:
        """`preceding` is None unless a token's text depends on those before it, as where the first loses its space."""
        self._decode, self._visible, self._looks_back = decode, visible, preceding is not None
        self._given: Tokens = tuple(preceding or ())
        self._waiting: Tokens = ()

    def add(self, token: int) -> str:
        if token in self._visible:
            return self._visible[token]
        self._waiting += (token,)
        if not (fresh := self._fresh()) or fresh.endswith(_REPLACEMENT):
            return ""
        self._given, self._waiting = self._waiting if self._looks_back else (), ()
        return fresh

    def finish(self) -> str:
        """What was held back. A character that was cut off is left out."""
        return self._fresh().rstrip(_REPLACEMENT) if self._waiting else ""

    def _fresh(self) -> str:
        return self._decode(self._given + self._waiting)[len(self._decode(self._given)) :]

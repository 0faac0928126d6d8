"""Rewrites the regular expressions of ONNX, which are RE2's, for Python's `re`."""

from __future__ import annotations

import functools
import re
import string
import sys
import unicodedata

from tensorkiln.errors import ModelError, UnsupportedError

_ASCII_CLASSES = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "ascii": "".join(map(chr, range(128))),
    "blank": " \t",
    "cntrl": "".join(map(chr, (*range(32), 127))),
    "digit": string.digits,
    "graph": "".join(map(chr, range(33, 127))),
    "lower": string.ascii_lowercase,
    "print": "".join(map(chr, range(32, 127))),
    "punct": string.punctuation,
    "space": string.whitespace,
    "upper": string.ascii_uppercase,
    "word": string.ascii_letters + string.digits + "_",
    "xdigit": string.hexdigits,
}
_SHORTHANDS = {"d": string.digits, "s": " \t\n\f\r", "w": _ASCII_CLASSES["word"]}
_ASSERTIONS = {r"\A": r"\A", r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?!(?a:\b))", "{,": r"\{,", "(?<": "(?P<"}

_ESCAPE = r"\\[pPx]\{[^}]*\}|\\[pP].|\\x..|\\[0-7]{1,3}|\\."
_MEMBER = re.compile(rf"\[:\^?[a-z]+:\]|{_ESCAPE}|.", re.DOTALL)
_TOKEN = re.compile(
    rf"\\Q(?P<quoted>.*?)(?:\\E|\Z)|\[(?P<negated>\^?)(?P<members>\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+)\]"
    rf"|(?P<escape>{_ESCAPE})|\(\?<(?![=!])|\{{,|.",
    re.DOTALL,
)


def python_pattern(pattern: str) -> str:
    """Unicode scripts, and flags that change in the middle of a pattern, are not supported."""
    multiline = re.search(r"\(\?[a-zA-Z]*m", pattern) is not None
    rewritten = "".join(_rewrite(token, multiline) for token in _TOKEN.finditer(pattern))
    try:
        re.compile(rewritten)
    except (re.error, OverflowError) as error:
        raise UnsupportedError(f"the pattern {pattern!r}: {error}") from None
    return rewritten


def _rewrite(token: re.Match[str], multiline: bool) -> str:
    text = token[0]
    if token["quoted"] is not None:
        return re.escape(token["quoted"])
    if token["members"] is not None:
        return f"[{token['negated']}{''.join(map(_member, _MEMBER.findall(token['members'])))}]"
    if text in _ASSERTIONS:
        return _ASSERTIONS[text]
    if token["escape"]:
        return f"[{_member(text)}]"
    return r"\Z" if text == "$" and not multiline else text


def _member(text: str) -> str:
    """A character, a dash or a class, as it is written between square brackets."""
    if len(text) == 1:
        return text if text == "-" else re.escape(text)
    if text.startswith("[:"):
        if (name := text.strip("[:^]")) not in _ASCII_CLASSES:
            raise ModelError(f"there is no character class {text}")
        return _ranges(_ASCII_CLASSES[name], negated="^" in text)
    letter, argument = text[1], text[2:].strip("{}")
    if letter.lower() in _SHORTHANDS:
        return _ranges(_SHORTHANDS[letter.lower()], negated=letter.isupper())
    if letter in "pP":
        return _ranges(_category(argument.lstrip("^")), negated=letter.isupper() != argument.startswith("^"))
    if letter == "x":
        return re.escape(chr(int(argument, 16)))
    if letter in "123456789" and not argument:
        raise ModelError(f"RE2 has no references such as {text}")
    return text


@functools.cache
def _category(name: str) -> str:
    everything = map(chr, range(sys.maxunicode + 1))
    members = "".join(c for c in everything if (kind := unicodedata.category(c)) != "Cn" and kind.startswith(name))
    if not name or not members:
        raise UnsupportedError(f"the Unicode class {name!r} in a pattern")
    return members


def _ranges(characters: str, *, negated: bool) -> str:
    codes = set(map(ord, characters))
    edges = codes ^ {code + 1 for code in codes}
    ordered = sorted(edges ^ {0, sys.maxunicode + 1} if negated else edges)
    return "".join(f"\\U{start:08x}-\\U{end - 1:08x}" for start, end in zip(ordered[::2], ordered[1::2], strict=True))

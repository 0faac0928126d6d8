"""Numbers, and lists of them, that are written as text."""

from __future__ import annotations

import json
import re
from typing import Any

from tensorkiln.errors import InputError

_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_PLAIN, _INTEGER = re.compile(_NUMBER, re.IGNORECASE), re.compile(r"[-+]?\d+")
_WITH_COMMA = re.compile(r"[-+]?\d+,\d+(?:e[-+]?\d+)?", re.IGNORECASE)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,'\xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_WORD = re.compile(r"[^][(),\s]+")
_TRUTHS = {"true": True, "false": False}


def is_numeric(text: str) -> bool:
    """Of a number, or of several."""
    words = _WORD.findall(text.replace(";", " "))
    return bool(words) and all(map(_PLAIN.fullmatch, words))


def is_list(text: str) -> bool:
    return text.lstrip().startswith("[") and is_numeric(text)


def shows_decimal_comma(text: str) -> bool:
    return bool("," in text and _WITH_COMMA.fullmatch(text := text.strip()) and not _MAY_BE_THOUSANDS.fullmatch(text))


def number(text: str, *, has_decimal_commas: bool = False) -> int | float:
    """`has_decimal_commas` is whether some cell of the file shows that."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if _MAY_BE_THOUSANDS.fullmatch(text) and ("," in text) != has_decimal_commas:
        raise InputError(f"{text!r} may be a fraction or thousands: write numbers with a decimal point and no grouping")
    grouped = None if _MAY_BE_THOUSANDS.fullmatch(text) else _GROUPED.fullmatch(text)
    plain = text.replace(grouped[1], "") if grouped else text
    plain = plain.replace(",", ".") if _WITH_COMMA.fullmatch(plain) else plain
    if _PLAIN.fullmatch(plain):
        return int(plain) if _INTEGER.fullmatch(plain) else float(plain)
    if text.lower() not in _TRUTHS:
        raise InputError(f"{_shown(text)} is not a number" if text else "it is empty")
    return _TRUTHS[text.lower()]


def split_list(text: str) -> Any:
    """Nested lists of words, from the form that JSON, Python or NumPy prints. The outer brackets may be missing."""
    text = text.strip().replace("(", "[").replace(")", "]")
    if not text:
        raise InputError("it is empty")
    separated = text if "," in text else re.sub(r"(?<=[^\s[])\s+(?=[^\s\]])", ",", text)
    quoted = _WORD.sub(lambda word: json.dumps(word[0]), separated)
    try:
        return json.loads(quoted if text.startswith("[") else f"[{quoted}]")
    except (ValueError, RecursionError):
        raise InputError(f"{_shown(text)} is not a list of numbers, such as [1, 2.5]") from None


def may_be_one_decimal(text: str) -> bool:
    return bool(_WITH_COMMA.fullmatch(text.strip()))


def _shown(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}...")

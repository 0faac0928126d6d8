"""A folder's tokenizer as transformers makes it, whose classes overrule parts of tokenizer.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import Raw, Struct, json
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from tensorkiln.errors import ModelError
from tensorkiln.tasks.text.description import Tokenizing, interpreting
from tensorkiln.tasks.text.folders import CONFIG, TOKENIZER, TOKENIZER_CONFIG, WORD_PIECES, Folder

_BERTS = ("bert", "convbert", "electra", "ernie", "megatronbert", "mobilebert", "nomic_bert", "squeezebert")
"""The names that stand for BERT's class."""
_WORD_PIECES = (*_BERTS, "distilbert", "mpnet")
_WITH_TYPES = (*_BERTS, "deberta", "debertav2")


class _Part(Struct):
    type: str | None = None
    direction: str | None = None


class _Outline(Struct):
    """Of tokenizer.json, whose vocabulary is slow to read."""

    truncation: _Part | None = None


def _tokenizer_class(folder: Folder) -> str:
    """As "bert" or "xlmroberta"."""
    config = folder.json(CONFIG)
    named = folder.json(TOKENIZER_CONFIG).get("tokenizer_class") or config.get("tokenizer_class")
    return (
        str(named or config.get("model_type")).lower().replace("-", "").removesuffix("fast").removesuffix("tokenizer")
    )


def read_tokenizing(folder: Folder, *, lowercases: bool) -> Tokenizing:
    kind, settings = _tokenizer_class(folder), folder.json(TOKENIZER_CONFIG)
    is_plain = kind in (*_BERTS, "distilbert") and not folder.has(TOKENIZER) and folder.has(WORD_PIECES)
    tokenizing = Tokenizing.read(folder, _from_word_pieces(folder) if is_plain else None)
    with interpreting(folder.location(TOKENIZER)):
        if not (changes := _changes(kind, settings)) and not lowercases:
            return tokenizing
        document: dict[str, Any] = json.decode(tokenizing.tokenizer, type=dict[str, Raw])
        if kind in _WORD_PIECES and json.decode(document["model"], type=_Part).type not in (None, "WordPiece"):
            changes = {}  # the class is misnamed, as in the multilingual models that were distilled into BERT
        document |= changes
        if lowercases:
            own = json.decode(json.encode(document.get("normalizer")))
            normalizers = [{"type": "Lowercase"}, *filter(None, [own])]
            document["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        return replace(tokenizing, tokenizer=json.encode(document).decode())


def has_types(folder: Folder) -> bool:
    """Whether the model is told which text of a pair a token is of."""
    names = folder.json(TOKENIZER_CONFIG).get("model_input_names")
    return "token_type_ids" in names if names else _tokenizer_class(folder) in _WITH_TYPES


def cuts_start(folder: Folder, tokenizing: Tokenizing) -> bool:
    with interpreting(folder.location(TOKENIZER)):
        saved = json.decode(tokenizing.tokenizer, type=_Outline).truncation or _Part()
    return str(folder.json(TOKENIZER_CONFIG).get("truncation_side") or saved.direction).lower() == "left"


def _changes(kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    if kind in _WORD_PIECES:
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        }
        return {"normalizer": normalizer}
    if kind == "roberta":
        adds_space = settings.get("add_prefix_space", False)
        return {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True}}
    if kind in ("xlmroberta", "camembert"):
        scheme = "always" if settings.get("add_prefix_space", True) else "never"
        spaces = {"type": "Metaspace", "replacement": "\N{LOWER ONE EIGHTH BLOCK}", "prepend_scheme": scheme}
        return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}}
    return {}


def _from_word_pieces(folder: Folder) -> str:
    pieces = (folder.text(WORD_PIECES) or "").removesuffix("\n").split("\n")
    try:
        return str(BertWordPieceTokenizer({piece: number for number, piece in enumerate(pieces)}).to_str())
    except TypeError as error:
        raise ModelError(f"{folder.location(WORD_PIECES)} is malformed: {error}") from None

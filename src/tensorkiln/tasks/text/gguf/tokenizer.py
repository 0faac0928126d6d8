"""A GGUF file's tokenizer, as the tokenizer.json that gives the same tokens."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.system.documents import typed
from tensorkiln.tasks.text.description import Description
from tensorkiln.tasks.text.sampling import Sampling

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5
_NEVER_JOINED = (_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED)
_LONGEST_PIECE = 256  # finding a piece's merges takes the square of its length
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
"""A file names one token that ends a reply, where its model may have several."""

_SUFFIX, _BLANKS = r"'s|'t|'re|'ve|'m|'ll|'d", r"\s+(?!\S)|\s+"
_LEAD, _OTHERS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+|{_OTHERS}|{_BLANKS}"


def _by_letters(digits: int) -> str:
    return rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}|{_OTHERS}[\r\n]*|\s*[\r\n]+|{_BLANKS}"


def _by_case(digits: int, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{_OTHERS}[\r\n/]*|\s*[\r\n]+|{_BLANKS}"


@dataclass(frozen=True)
class _Splitting:
    patterns: tuple[str, ...]
    prefers_words: bool = False
    """A word that is a token is taken whole, and a text starts with a token unless the file says otherwise."""
    composes: bool = False
    """The text is first put in Unicode's form NFC."""


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling": _Splitting((_GPT2,)),
        "mpt olmo": _Splitting((_GPT2,), composes=True),
        "smollm starcoder refact codeshell minerva-7b": _Splitting((r"\p{N}", _GPT2)),
        "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": _Splitting((_by_letters(3),), prefers_words=True),
        "dbrx smaug-bpe": _Splitting((_by_letters(3),)),
        "qwen2 deepseek-r1-qwen megrez": _Splitting((_by_letters(1),), composes=True),
        "tekken pixtral": _Splitting((_by_case(1),), prefers_words=True),
        "gpt-4o": _Splitting((_by_case(3, f"(?i:{_SUFFIX})?"),)),
    }.items()
    for name in names.split()
}
"""By `tokenizer.ggml.pre`, which is all that a file says of them."""


def read_description(metadata: Mapping[str, Any]) -> Description:
    own = {
        key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items() if key.startswith("tokenizer.")
    }
    tokens, architecture = typed(metadata["tokenizer.ggml.tokens"], list[str]), metadata["general.architecture"]
    kinds = typed(own.get("token_type", [1] * len(tokens)), list[int])
    keys = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "eot": "eot", "eom": "eom"}
    numbers = {name: typed(own[f"{key}_token_id"], int) for name, key in keys.items() if f"{key}_token_id" in own}
    numbers = {name: number for name, number in numbers.items() if 0 <= number < len(tokens)}
    vocabulary = dict(zip(reversed(tokens), reversed(range(len(tokens))), strict=True))
    if (model := metadata["tokenizer.ggml.model"]) not in ("gpt2", "llama"):
        raise UnsupportedError(f"the tokenizer {model!r} is not supported; these are: gpt2, llama")
    document, starts = (_byte_level if model == "gpt2" else _sentencepiece)(own, vocabulary, kinds)
    ends = [vocabulary[text] for text in _ENDS if text in vocabulary]
    ends = [number for number in ends if kinds[number] in (_CONTROL, _USER_DEFINED)]
    ends += [numbers[name] for name in ("eos", "eot", "eom") if name in numbers]
    strips = architecture == "phi3" and model == "llama"
    document["added_tokens"] = [
        {"id": number, "content": text, "special": kinds[number] != _USER_DEFINED or number in ends}
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        | {"rstrip": strips and text not in ("<unk>", "<s>", "<|endoftext|>")}
        for text, number in vocabulary.items()
        if text and (kinds[number] in (_UNKNOWN, _CONTROL, _USER_DEFINED) or number in ends)
    ][::-1]
    if own.get("add_bos_token", starts) and "bos" in numbers:
        document["post_processor"] = _starting_with(tokens[numbers["bos"]], numbers["bos"])
    names = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    names["repetition_penalty"] = "penalty_repeat"
    sampling = {
        name: metadata[key] for name, short in names.items() if (key := f"general.sampling.{short}") in metadata
    }
    return Description(
        json.dumps(document, ensure_ascii=False),
        typed(metadata.get("tokenizer.chat_template", ""), str) or None,
        {f"{name}_token": tokens[number] for name, number in numbers.items()},
        sorted(set(ends)),
        replace(Sampling(float(not sampling.keys().isdisjoint(("top_k", "top_p", "min_p")))), **sampling),
        metadata.get(f"{architecture}.context_length"),
        None,
        tool_template=typed(metadata.get("tokenizer.chat_template.tool_use", ""), str) or None,
    )


def _byte_level(
    own: Mapping[str, Any], vocabulary: dict[str, int], kinds: Sequence[int]
) -> tuple[dict[str, Any], bool]:
    if not (splitting := _SPLITTINGS.get(name := own.get("pre", "default"))):
        known = ", ".join(sorted(_SPLITTINGS))
        raise UnsupportedError(f"the pre-tokenizer {name!r} (tokenizer.ggml.pre) is not supported; these are: {known}")
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
        for each in splitting.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if splitting.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "decoder": to_bytes,
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": own["merges"],
            "ignore_merges": splitting.prefers_words,
        },
    }, splitting.prefers_words


def _sentencepiece(
    own: Mapping[str, Any], vocabulary: dict[str, int], kinds: Sequence[int]
) -> tuple[dict[str, Any], bool]:
    """It joins the two neighbours that make the token of the highest score."""
    if own.get("precompiled_charsmap") or own.get("remove_extra_whitespaces"):
        raise UnsupportedError("a SentencePiece tokenizer that normalises its text is not supported")
    scores = typed(own.get("scores", [0.0] * len(kinds)), list[float])
    pieces = {text: number for text, number in vocabulary.items() if kinds[number] not in _NEVER_JOINED}
    if (longest := max(map(len, pieces), default=0)) > _LONGEST_PIECE:
        raise UnsupportedError(f"a SentencePiece token has {longest} characters: at most {_LONGEST_PIECE} are read")
    merges = sorted(
        (-scores[number], number, -cut, text)
        for text, number in pieces.items()
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    )
    leads = own.get("add_space_prefix", True)
    to_spaces = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
    from_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if leads else []
    model = {"vocab": vocabulary, "merges": [(text[:-cut], text[-cut:]) for *_, cut, text in merges]}
    unknown = next((text for text, number in vocabulary.items() if kinds[number] == _UNKNOWN), None)
    return {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [*([{"type": "Prepend", "prepend": _SPACE}] if leads else []), from_spaces],
        },
        "decoder": {"type": "Sequence", "decoders": [to_spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]},
        "model": {"type": "BPE", "byte_fallback": True, "unk_token": unknown, **model},
    }, True


def _starting_with(text: str, number: int) -> dict[str, Any]:
    pieces = [{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    token = {"id": text, "ids": [number], "tokens": [text]}
    return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": {text: token}}

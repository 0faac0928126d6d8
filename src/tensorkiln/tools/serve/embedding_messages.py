"""The requests of OpenAI's embeddings, and of Cohere's and Jina's reranking."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException

from tensorkiln.errors import InputError
from tensorkiln.tasks.embedding.texts import check_text
from tensorkiln.tools.serve.fields import Unbuilt, read_fields, switched_off
from tensorkiln.tools.serve.long_json import read_as

_MOST_INPUTS, _MOST_DOCUMENTS = 2048, 10_000
_MOST_CHARACTERS, _MOST_PROMPT_CHARACTERS = 1 << 20, 1 << 16  # tokenising takes some hundred bytes for each
_PROMPTS = ("input_type", "task", "instruction", "instruct")
"""Other servers' ways to choose one."""
_OFF = """
    messages late_chunking return_multivector truncate_prompt_tokens max_tokens_per_doc max_tokens_per_query
    max_chunks_per_doc chat_template chat_template_kwargs return_embeddings raw_scores output_dimension normalized
"""
_UNBUILT: Unbuilt = {
    **switched_off(_OFF),
    **dict.fromkeys(("add_special_tokens", "use_activation"), (True,)),
    **dict.fromkeys(("truncate", "truncation"), (True, "END")),
    **dict.fromkeys(("embedding_type", "output_dtype"), ("float",)),
    "embedding_types": (["float"],),
    "embed_dtype": ("float32",),
    "endianness": ("little", "native"),
    "rank_fields": ([], ["text"]),
}


class Asked(Struct, kw_only=True):
    model: str | None = None
    prompt: Annotated[str, Meta(max_length=_MOST_PROMPT_CHARACTERS)] | None = None
    prompt_name: Annotated[str, Meta(max_length=200)] | None = None


class Embed(Asked, kw_only=True):
    input: Annotated[list[Any], Meta(min_length=1)]
    """Of str, once it is read."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool = False


class Rerank(Asked, kw_only=True):
    query: str
    documents: list[Any]
    """Of str, once it is read."""
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False


def read_embed_request(body: bytearray) -> Embed:
    if isinstance(text := (fields := _fields(body)).get("input"), str):
        fields["input"] = [text]
    request = read_as(Embed, fields)
    if type(first[0] if isinstance(first := request.input[0], list) and first else first) is int:
        raise InputError(
            "input holds tokens' numbers, which are those of another tokenizer than the model's: send the texts."
            " In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
        )
    _check_texts(request.input, "input", _MOST_INPUTS)
    return request


def read_rerank_request(body: bytearray) -> Rerank:
    request = read_as(Rerank, _fields(body))
    request.documents = [each.get("text", each) if isinstance(each, dict) else each for each in request.documents]
    _check_texts(request.documents, "documents", _MOST_DOCUMENTS)
    _check_text(request.query, "query")
    return request


def _fields(body: bytearray) -> dict[str, Any]:
    fields = read_fields(body, _UNBUILT)
    if name := next(filter(fields.get, _PROMPTS), None):
        raise InputError(f"{name} is not supported: choose a prompt with prompt_name, or give one as prompt")
    return fields


def _check_texts(texts: Sequence[object], name: str, most: int) -> None:
    if len(texts) > most:
        raise HTTPException(413, f"{name} has {len(texts)} texts, where {most} is the most")
    for at, text in enumerate(texts):
        _check_text(text, f"{name}[{at}]")


def _check_text(text: object, name: str) -> None:
    if (length := len(check_text(text, name))) > _MOST_CHARACTERS:
        raise HTTPException(413, f"{name} has {length} characters, where {_MOST_CHARACTERS} is the most")

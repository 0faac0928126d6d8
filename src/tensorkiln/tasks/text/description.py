"""All that generating needs beside the network. A .kiln file keeps it in its metadata."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from tensorkiln.errors import InputError, ModelError
from tensorkiln.tasks.kinds import metadata_key, saved_description
from tensorkiln.tasks.text.folders import CONFIG, GENAI_CONFIG, TOKENIZER, TOKENIZER_CONFIG, Folder
from tensorkiln.tasks.text.sampling import Sampling

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@contextmanager
def interpreting(name: str) -> Iterator[None]:
    """Around the use of what a JSON file says."""
    try:
        yield
    except KeyError as error:
        raise ModelError(f"{name} lacks {error}") from None
    except (ArithmeticError, AttributeError, IndexError, InputError, TypeError, ValueError) as error:
        raise ModelError(f"{name} is malformed: {error}") from None


@dataclass(frozen=True)
class Tokenizing:
    tokenizer: str
    """The content of tokenizer.json."""
    chat_template: str | None
    special_tokens: dict[str, str]
    """By the names that templates use, such as "bos_token"."""
    added_tokens: list[tuple[int, str, dict[str, bool]]] = field(default_factory=list, kw_only=True)
    """The numbers, texts and flags that tokenizer_config.json lists, in order. tokenizer.json may lack some."""

    @staticmethod
    def read(folder: Folder, tokenizer: str | None = None) -> Tokenizing:
        """The `tokenizer` stands in for the folder's tokenizer.json."""
        if (tokenizer := tokenizer or folder.text(TOKENIZER)) is None:
            advice = "`AutoTokenizer.from_pretrained(...).save_pretrained(...)` of transformers writes one"
            raise ModelError(f"{folder.name} has no tokenizer: {TOKENIZER} is missing. {advice}")
        older, naming = folder.json("special_tokens_map.json"), folder.json(TOKENIZER_CONFIG)
        naming = older | naming if "added_tokens_decoder" in naming else naming | older  # as in transformers
        with interpreting(f"the configuration in {folder.name}"):
            added = _added_tokens(naming.get("added_tokens_decoder") or {})
            return Tokenizing(tokenizer, _template(folder, "default"), _named_tokens(naming), added_tokens=added)


@dataclass(frozen=True)
class Description(Tokenizing):
    stop_tokens: list[int]
    sampling: Sampling
    context: int | None
    head_size: int | None
    """For an export that leaves it open."""
    tool_template: str | None = None
    """The chat template for conversations with tools, if it is another."""

    def to_metadata(self) -> dict[str, str]:
        return {metadata_key("language_model"): json.dumps(asdict(self), ensure_ascii=False)}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str], name: str) -> Description:
        with interpreting(name):
            fields = json.loads(saved_description(metadata, name, "language_model"))
            return Description(**fields | {"sampling": Sampling(**fields["sampling"])})

    @staticmethod
    def from_folder(folder: Folder) -> Description:
        tokenizing = Tokenizing.read(folder)
        genai, generation = folder.json(GENAI_CONFIG), folder.json("generation_config.json")
        with interpreting(f"the configuration in {folder.name}"):
            config = folder.json(CONFIG) | genai.get("model", {})
            ends = generation.get("eos_token_id", config.get("eos_token_id"))
            context = config.get("context_length") or config.get("max_position_embeddings") or config.get("n_positions")
            head_size = config.get("decoder", {}).get("head_size") or config.get("head_dim")
            return Description(
                **vars(tokenizing),
                stop_tokens=[int(end) for end in (ends if isinstance(ends, list) else [ends]) if end is not None],
                sampling=_sampling(genai.get("search") or generation),
                context=context and int(context),
                head_size=head_size and int(head_size),
                tool_template=_template(folder, "tool_use"),
            )


def _template(folder: Folder, name: str) -> str | None:
    is_default = name == "default"
    if own := folder.text("chat_template.jinja" if is_default else f"additional_chat_templates/{name}.jinja"):
        return own
    listed = None if folder.has("chat_template.jinja") else folder.json(TOKENIZER_CONFIG).get("chat_template")
    named = {item["name"]: item["template"] for item in listed} if isinstance(listed, list) else {"default": listed}
    template: str | None = named[name] if is_default else named.get(name)
    return template


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    named = {name: item for name, item in settings.items() if name.endswith("_token") and isinstance(item, str | dict)}
    return {name: str(item["content"] if isinstance(item, dict) else item) for name, item in named.items()}


def _added_tokens(listed: Mapping[str, Any]) -> list[tuple[int, str, dict[str, bool]]]:
    return [
        (int(number), str(token["content"]), {flag: bool(token[flag]) for flag in _TOKEN_FLAGS if flag in token})
        for number, token in sorted(listed.items(), key=lambda item: int(item[0]))
    ]


def _sampling(settings: Mapping[str, Any]) -> Sampling:
    """With the defaults of transformers."""
    given = {name: value for name, value in settings.items() if value is not None}
    penalty = given.get("repetition_penalty", 1.0)
    if not given.get("do_sample"):
        return Sampling(repetition_penalty=penalty)
    limits = given.get("top_k", 50), given.get("top_p", 1.0)
    return Sampling(given.get("temperature", 1.0), *limits, penalty, given.get("min_p", 0.0))

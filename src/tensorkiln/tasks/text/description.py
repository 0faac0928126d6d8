"""All that generating needs beside the network. A .kiln file keeps it in its metadata."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from tensorkiln.errors import InputError, ModelError
from tensorkiln.formats import GGUF_MAGIC
from tensorkiln.formats.source import Source
from tensorkiln.storage.container import Container, is_container
from tensorkiln.tasks.text.folders import CONFIG, GENAI_CONFIG, Folder, names_folder
from tensorkiln.tasks.text.sampling import Sampling

METADATA_KEY = "tensorkiln.language_model"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def is_language_model(name: str) -> bool:
    """Whether it names a language model's folder, a GGUF file, or a .kiln file that was saved from one."""
    if names_folder(name):
        return True
    return is_gguf(source := Source(name)) or (is_container(source.data) and METADATA_KEY in saved_metadata(source))


def is_gguf(source: Source) -> bool:
    return source.data[: len(GGUF_MAGIC)] == GGUF_MAGIC or source.name.endswith(".gguf")


def saved_metadata(source: Source) -> dict[str, str]:
    container = Container(source.data, source.name)
    with container.decoding():
        return dict(container.index["program"]["metadata"])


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
class Description:
    tokenizer: str
    """The content of tokenizer.json."""
    chat_template: str | None
    special_tokens: dict[str, str]
    """By the names that templates use, such as "bos_token"."""
    stop_tokens: list[int]
    sampling: Sampling
    context: int | None
    head_size: int | None
    """For an export that leaves it open."""
    added_tokens: list[tuple[int, str, dict[str, bool]]] = field(default_factory=list)
    """The numbers, texts and flags that tokenizer_config.json lists, in order. tokenizer.json may lack some."""
    tool_template: str | None = None
    """The chat template for conversations with tools, if it is another."""

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps(asdict(self), ensure_ascii=False)}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str], name: str) -> Description:
        if METADATA_KEY not in metadata:
            raise ModelError(f"{name} holds no tokenizer: save it with `tensorkiln convert` from the model's folder")
        with interpreting(name):
            fields = json.loads(metadata[METADATA_KEY])
            return Description(**fields | {"sampling": Sampling(**fields["sampling"])})

    @staticmethod
    def from_folder(folder: Folder) -> Description:
        if (tokenizer := folder.text("tokenizer.json")) is None:
            advice = "`AutoTokenizer.from_pretrained(...).save_pretrained(...)` of transformers writes one"
            raise ModelError(f"{folder.name} has no tokenizer: tokenizer.json is missing. {advice}")
        genai, generation = folder.json(GENAI_CONFIG), folder.json("generation_config.json")
        older, naming = folder.json("special_tokens_map.json"), folder.json("tokenizer_config.json")
        naming = older | naming if "added_tokens_decoder" in naming else naming | older  # as in transformers
        with interpreting(f"the configuration in {folder.name}"):
            config = folder.json(CONFIG) | genai.get("model", {})
            template = folder.text("chat_template.jinja") or naming.get("chat_template")
            named = {item["name"]: item["template"] for item in template} if isinstance(template, list) else {}
            template = named["default"] if named else template
            ends = generation.get("eos_token_id", config.get("eos_token_id"))
            context = config.get("context_length") or config.get("max_position_embeddings") or config.get("n_positions")
            head_size = config.get("decoder", {}).get("head_size") or config.get("head_dim")
            return Description(
                tokenizer,
                template,
                _named_tokens(naming),
                [int(end) for end in (ends if isinstance(ends, list) else [ends]) if end is not None],
                _sampling(genai.get("search") or generation),
                context and int(context),
                head_size and int(head_size),
                _added_tokens(naming.get("added_tokens_decoder") or {}),
                folder.text("additional_chat_templates/tool_use.jinja") or named.get("tool_use"),
            )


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

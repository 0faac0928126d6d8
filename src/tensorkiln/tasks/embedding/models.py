"""A loaded embedder, and a loaded reranker."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized

import numpy as np

from tensorkiln.backends import Backend
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.model.variants import Variants
from tensorkiln.system.pages import release_compiler_memory
from tensorkiln.tasks.embedding.description import Description
from tensorkiln.tasks.embedding.passes import Passes
from tensorkiln.tasks.embedding.texts import Encoded, Texts, check_text
from tensorkiln.tasks.opened import Opened
from tensorkiln.tasks.progress import Progress, reporting
from tensorkiln.tasks.text.sampling import check_count

_CHUNK_TEXTS, _CHUNK_CHARACTERS = 256, 1 << 17
_EXPORT_CHUNKS = 8  # an export needs more at a time, to find texts of one length


class Encoder:
    """For any number of threads. `tokenize` and `passes` are for the project's tools."""

    def __init__(self, opened: Opened[Description], backend: Backend, max_tokens: int | None) -> None:
        self._opened, description = opened, opened.description
        if max_tokens is not None:
            check_count("max_tokens", max_tokens, 1)
            if max_tokens > description.limit:
                raise InputError(f"max_tokens is {max_tokens}, but the model allows at most {description.limit}")
        self.max_tokens: int = max_tokens or description.longest
        """Where a text is cut."""
        self.prompts: Mapping[str, str] = dict(description.prompts)
        """The model's own, by name."""
        self._texts = Texts(description, self.max_tokens)
        self.passes = Passes(self._compile(backend))
        release_compiler_memory()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one .kiln file, with the tokenizer and the weights as they are held."""
        self._opened.save(path)

    def choose_prompt(self, prompt: str | None = None, prompt_name: str | None = None) -> str:
        if prompt_name is None:
            return self._opened.description.default_prompt if prompt is None else check_text(prompt, "the prompt")
        if prompt is not None:
            raise InputError("give a prompt or the name of one, not both")
        if prompt_name not in self.prompts:
            known = ", ".join(map(repr, self.prompts)) or "none"
            raise InputError(f"the model has no prompt named {prompt_name!r}; it has {known}")
        return self.prompts[prompt_name]

    def tokenize(self, texts: Sequence[object], prompt: str, query: str | None = None, first: int = 0) -> list[Encoded]:
        """Errors number the texts from `first`."""
        return self._texts.encode(
            [check_text(text, f"text {at}") for at, text in enumerate(texts, first)], prompt, query
        )

    def _compile(self, backend: Backend) -> Variants:
        return self._opened.compile(backend, "encoder")

    def _results(self, texts: Iterable[str], prompt: str, query: str | None, progress: Progress) -> Iterator[Array]:
        """A row for each text, a few hundred at a time."""
        if isinstance(texts, str | bytes | Mapping | set | frozenset) or not isinstance(texts, Iterable):
            raise InputError(f"the texts must be a list or an iterator of str, not a {type(texts).__name__}")
        count = cut = 0
        try:
            with reporting(progress, "texts", len(texts) if isinstance(texts, Sized) else None) as report:
                for chunk in _chunks(texts, 1 if self.passes.is_packed else _EXPORT_CHUNKS):
                    results = self.passes.run(encoded := self.tokenize(chunk, prompt, query, count))
                    count, cut = count + len(chunk), cut + sum(each.is_cut for each in encoded)
                    report(count)
                    yield results
        finally:
            if cut:
                warnings.warn(
                    f"{cut:,} of {count:,} texts were cut at {self.max_tokens} tokens",
                    stacklevel=4 if query is None else 3,
                )


def _chunks(texts: Iterable[str], size: int) -> Iterator[list[str]]:
    chunk, characters = [], 0
    for text in texts:
        chunk.append(text)
        characters += len(text) if isinstance(text, str) else 0
        if len(chunk) == size * _CHUNK_TEXTS or characters >= size * _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


class Embedder(Encoder):
    """`tensorkiln.load_embedder` makes one."""

    @property
    def width(self) -> int:
        return self.passes.width

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        progress: Progress = None,
    ) -> Array:
        """float32 [texts, width], or one vector for one str. A text's vector does not depend on the others.

        Args:
            prompt: goes before each text. By default it is the model's default prompt, if it has one.
            prompt_name: one of `prompts`, such as "query".
            dimensions: keeps so many first ones, for a model that was trained for that. A unit vector stays one.
            normalize: gives unit vectors even if the model does not.
            progress: whether to draw a bar, or what to call with the count so far. By default a terminal gets a bar.
        """
        options = prompt, prompt_name, dimensions, normalize, progress
        if isinstance(texts, str):
            [vector] = self._vectors([texts], *options)
            return vector
        return np.fromiter(self._vectors(texts, *options), (FLOAT32, (dimensions or self.width,)))

    def stream(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        progress: Progress = None,
    ) -> Iterator[Array]:
        """As `embed`, one vector after another, in bounded memory. It reads a few hundred texts ahead."""
        return self._vectors(texts, prompt, prompt_name, dimensions, normalize, progress)

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None:
            check_count("dimensions", dimensions, 1)
            if dimensions > self.width:
                raise InputError(f"dimensions is {dimensions}, but the model's vectors have {self.width}")

    def fitted(self, vectors: Array, dimensions: int | None, normalize: bool = False) -> Array:
        is_cut, vectors = (dimensions or self.width) < self.width, vectors[:, :dimensions]
        if not (normalize or (is_cut and self._opened.description.is_normalized)):
            return vectors
        return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))

    def _vectors(
        self,
        texts: Iterable[str],
        prompt: str | None,
        prompt_name: str | None,
        dimensions: int | None,
        normalize: bool,
        progress: Progress,
    ) -> Iterator[Array]:
        self.check_dimensions(dimensions)
        results = self._results(texts, self.choose_prompt(prompt, prompt_name), None, progress)
        return (vector for vectors in results for vector in self.fitted(vectors, dimensions, normalize))


class Reranker(Encoder):
    """`tensorkiln.load_reranker` makes one."""

    def __init__(self, opened: Opened[Description], backend: Backend, max_tokens: int | None) -> None:
        super().__init__(opened, backend, max_tokens)
        if self.passes.width != 1:
            raise UnsupportedError(
                f"the model gives {self.passes.width} numbers for a text: a reranker gives one score"
            )

    def score(
        self,
        query: str,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        progress: Progress = None,
    ) -> Array:
        """float32 [texts]: the higher, the better a text answers the query. The options are those of `embed`."""
        results = self._results(
            texts, self.choose_prompt(prompt, prompt_name), check_text(query, "the query"), progress
        )
        return np.concatenate([np.empty((0, 1), FLOAT32), *results])[:, 0]

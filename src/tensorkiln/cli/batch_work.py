"""The options of `tensorkiln batch` that depend on the kind of model, and the work that they ask for."""

import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from tensorkiln.backends import Backend
from tensorkiln.cli import files
from tensorkiln.cli.language_options import MaxTokens, Pooling, Weights
from tensorkiln.cli.operators import import_module
from tensorkiln.cli.options import ModelOptions
from tensorkiln.cli.picture_options import AnswerOptions
from tensorkiln.cli.terminal import progress
from tensorkiln.errors import Error
from tensorkiln.ir.program import Port
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.tasks.embedding import open_encoder
from tensorkiln.tasks.kinds import classifies_texts, kind_of, require_task_packages
from tensorkiln.tasks.opened import Opened
from tensorkiln.tasks.speech import open_transcriber

if TYPE_CHECKING:
    from tensorkiln.tools.batch.listing import InputFile
    from tensorkiln.tools.batch.models import Loaded
    from tensorkiln.tools.batch.work import Unsettled

_Model = TypeVar("_Model")


@dataclass(frozen=True)
class WorkOptions:
    keep_batch_axis: Annotated[
        bool, typer.Option("--keep-batch-axis", help="Store outputs with their leading axis of one.")
    ] = False
    weights: Weights = None
    max_tokens: MaxTokens = None
    pooling: Pooling = None
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Goes before each text or query; for a transcriber, spellings to follow."),
    ] = None
    prompt_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the model's own prompts, such as query.")
    ] = None
    dimensions: Annotated[int | None, typer.Option(metavar="N", help="Keep an embedder's first N.")] = None
    normalize: Annotated[bool, typer.Option("--normalize", help="Make an embedder's vectors of unit length.")] = False
    query: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A reranker's query for all rows, in place of a column.")
    ] = None
    language: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of the speech, such as fr; by default, found in each file.")
    ] = None
    task: Annotated[str | None, typer.Option(metavar="NAME", help="transcribe, or translate into English.")] = None


@dataclass(frozen=True)
class Given:
    model: ModelOptions
    pictures: Preprocessing
    work: WorkOptions
    answer: AnswerOptions


Prepared = tuple["Unsettled", dict[str, Any]]
"""With the settings that tell its model from any other."""


@dataclass(frozen=True)
class Kind:
    """`options` are those that it takes beside the ones that all do. A bare --column feeds its `main_input`."""

    noun: str
    options: Sequence[str]
    list_inputs: Callable[[Path], list["InputFile"]]
    prepare: Callable[[Given], Prepared]
    main_input: str | None = None
    has_long_items: bool = False
    """Then a few files are better run one by one, each on all threads."""


def choose_kind(given: Given) -> Kind:
    """Refuses the options that it would ignore."""
    kind = _TEXT_CLASSIFIER if classifies_texts(name := given.model.model) else _KINDS.get(kind_of(name), _TENSORS)
    others = {name for other in (_TENSORS, *_KINDS.values()) for name in other.options} - {*kind.options}
    for options in (given.model, given.pictures, given.work, given.answer):
        for field in fields(options):
            if field.name in others and getattr(options, field.name) not in (field.default, []):
                raise Error(f"--{field.name.replace('_', '-')} does not apply to {given.model.model}, {kind.noun}")
    return kind


def _list_tensors(inputs: Path) -> list["InputFile"]:
    from tensorkiln.tasks.vision.decoding import PICTURE_SUFFIXES
    from tensorkiln.tools.batch.listing import list_inputs

    return list_inputs(inputs, PICTURE_SUFFIXES)


def _list_texts(inputs: Path) -> list["InputFile"]:
    from tensorkiln.tools.batch.listing import list_texts

    return list_texts(inputs)


def _list_sounds(inputs: Path) -> list["InputFile"]:
    from tensorkiln.cli.media_inputs import SOUND_SUFFIXES
    from tensorkiln.tools.batch.listing import list_files

    return list_files(inputs, SOUND_SUFFIXES, (), f"sound file ({', '.join(SOUND_SUFFIXES)})")


def _tensors(given: Given) -> Prepared:
    from tensorkiln.tools.batch.models import model_digest
    from tensorkiln.tools.batch.tensors import Tensors
    from tensorkiln.tools.batch.vision import PictureModel

    options, question, keeps_axis = given.model, given.answer.question(), given.work.keep_batch_axis
    try:
        subject = options.subject(given.pictures)
    except Error:  # a model that takes no picture
        if question.is_asked:
            raise
        subject = None
    if subject:
        options = replace(options, model=str(subject.location))

    def load_tensors() -> Tensors:
        read_metadata = functools.partial(_read_metadata, options)
        return Tensors(options.load(), keeps_axis, given.pictures, _read_arrays, read_metadata)

    work = PictureModel(subject, question, given.pictures, keeps_axis, load_tensors) if subject else load_tensors()
    return work, {
        "the model's digest": model_digest(options.model, options.signature),
        **_code_settings(options),
        "--shape": options.shapes,
        "--input-tensor": options.input_tensor or None,
        "--output-tensor": options.output_tensor or None,
        "--signature": options.signature,
        "--operators": _operators_digest(options) if options.operators else None,
    }


def _embedding(given: Given) -> Prepared:
    require_task_packages("embedder")
    from tensorkiln.tasks.embedding.models import Embedder
    from tensorkiln.tools.batch.texts import Embedding

    own = given.work
    opener = functools.partial(open_encoder, "embedder", weights=own.weights, pooling=own.pooling)
    loaded, settings = _load(given, opener, functools.partial(Embedder, max_tokens=own.max_tokens))
    prompt = loaded.model.choose_prompt(own.prompt, own.prompt_name)
    return Embedding(loaded, prompt, own.dimensions, own.normalize), {"--pooling": own.pooling, **settings}


def _classifying(given: Given) -> Prepared:
    require_task_packages("embedder")
    from tensorkiln.tasks.embedding.classifier import TextClassifier
    from tensorkiln.tools.batch.texts import Classifying

    question, opener = given.answer.question(), functools.partial(open_encoder, "embedder", weights=None)
    build = functools.partial(TextClassifier, max_tokens=given.work.max_tokens, labels=question.labels)
    loaded, settings = _load(given, opener, build)
    return Classifying(loaded, question), settings


def _reranking(given: Given) -> Prepared:
    require_task_packages("reranker")
    from tensorkiln.tasks.embedding.models import Reranker
    from tensorkiln.tools.batch.texts import Reranking

    own = given.work
    opener = functools.partial(open_encoder, "reranker", weights=own.weights)
    loaded, settings = _load(given, opener, functools.partial(Reranker, max_tokens=own.max_tokens))
    return Reranking(loaded, loaded.model.choose_prompt(own.prompt, own.prompt_name), own.query), settings


def _transcribing(given: Given) -> Prepared:
    require_task_packages("transcriber")
    from tensorkiln.tasks.speech.model import Transcriber
    from tensorkiln.tools.batch.sounds import Transcribing

    own = given.work
    loaded, settings = _load(given, functools.partial(open_transcriber, weights=own.weights), Transcriber)
    return Transcribing(loaded, own.language, own.task, own.prompt), settings


def _load(
    given: Given, open_model: Callable[[str], Opened[Any]], build: Callable[[Opened[Any], Backend], _Model]
) -> tuple["Loaded[_Model]", dict[str, Any]]:
    """Ray's workers have another working folder."""
    from tensorkiln.tools.batch.models import Loaded

    name = os.path.abspath(given.model.model) if os.path.lexists(given.model.model) else given.model.model
    builder = functools.partial(_compile_visibly, given.model.model, build)
    loaded = Loaded(functools.partial(open_model, name), given.model.choose_backend, builder)
    weights = given.work.weights or "f32"
    return loaded, {"--weights": weights, "the model's digest": loaded.digest, **_code_settings(given.model)}


def _compile_visibly(
    name: str, build: Callable[[Opened[Any], Backend], _Model], opened: Opened[Any], backend: Backend
) -> _Model:
    with progress(f"Compiling {name}"):
        return build(opened, backend)


def _code_settings(options: ModelOptions) -> dict[str, Any]:
    return {"--backend": options.backend, "--target": options.target, "--precision": options.precision}


def _operators_digest(options: ModelOptions) -> str:
    """Of what they build, or where that is not known, of their source files."""
    sources = (Path(import_module(name).__file__ or "").read_bytes() for name in options.operators or ())
    return (options.read().custom_digest or hashlib.sha256(b"".join(sources)).hexdigest())[:16]


def _read_arrays(path: str, ports: Sequence[Port]) -> dict[str, Any]:
    return files.to_feeds(files.read_inputs([path]), ports)


def _read_metadata(options: ModelOptions) -> dict[str, str]:
    return dict(options.read().all_metadata())


_PROGRAM = ("shape", "input_tensor", "output_tensor", "signature", "trust_code", "operators")
_PICTURES = ("normalise", "resize", "channel_order", "mean", "scale", *(field.name for field in fields(AnswerOptions)))
_TEXTS = ("weights", "max_tokens", "prompt", "prompt_name")
_TENSORS = Kind("a model of tensors", (*_PROGRAM, *_PICTURES, "keep_batch_axis"), _list_tensors, _tensors)
_TEXT_CLASSIFIER = Kind(
    "a classifier of texts", ("max_tokens", "labels", "top", "threshold"), _list_texts, _classifying, "text"
)
_KINDS: dict[str | None, Kind] = {
    "embedder": Kind("an embedder", (*_TEXTS, "pooling", "dimensions", "normalize"), _list_texts, _embedding, "text"),
    "reranker": Kind("a reranker", (*_TEXTS, "query"), _list_texts, _reranking, "text"),
    "transcriber": Kind(
        "a transcriber", ("weights", "prompt", "language", "task"), _list_sounds, _transcribing, has_long_items=True
    ),
}

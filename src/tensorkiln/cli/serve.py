"""`tensorkiln serve`."""

from __future__ import annotations

import functools
import ipaddress
import math
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from tensorkiln.cli import language_options
from tensorkiln.cli.language_options import Context, KvCacheBytes, MaxTokens, Pooling, Weights
from tensorkiln.cli.options import ModelOptions, expanded
from tensorkiln.cli.terminal import show, show_warning
from tensorkiln.errors import Error
from tensorkiln.ir.printer import printable
from tensorkiln.model.loading import Options
from tensorkiln.system.limits import machine_memory
from tensorkiln.system.packages import require_packages
from tensorkiln.tasks.kinds import Kind, kind_of
from tensorkiln.tasks.text.folders import names_folder

if TYPE_CHECKING:
    from tensorkiln.tools.serve.batching import Batching
    from tensorkiln.tools.serve.metrics import Metrics
    from tensorkiln.tools.serve.v1 import Served

_TOKEN_VARIABLE = "TENSORKILN_TOKEN"
_MOST_DEFAULT_BYTES = 1 << 30
_CACHED_CONTEXTS = 4
_PACKAGES = ("prometheus_client", "starlette", "uvicorn", "httptools", "python_multipart")
_FRIGATE_OPTIONS = {"frigate", "max_upload_bytes", "allow_remote"}


def serve(
    options: ModelOptions,
    invocation: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help="Models' files, or hf://owner/repo/file. --frigate needs none."),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8000,
    token: Annotated[
        str | None, typer.Option(metavar="TEXT", help=f"Require this bearer token; by default, ${_TOKEN_VARIABLE}.")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, metavar="N", help="Answer 503 while a model has this many requests pending.")
    ] = 256,
    max_body_bytes: Annotated[int, typer.Option(min=1, metavar="N", help="Answer 413 to a larger body.")] = 64 << 20,
    max_memory: Annotated[
        int | None,
        typer.Option(min=2, metavar="N", help="Answer 503 while requests and answers hold this many bytes."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Answer 504 to a run that takes longer; 0 for no limit.")
    ] = 60,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="How long accepted requests may delay a shutdown.")
    ] = 8,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Answer to this name too, as behind a proxy; * for any.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let the web pages of this origin in; * for any.")
    ] = None,
    max_batch: Annotated[
        int, typer.Option(min=1, metavar="N", help="Join requests up to this many rows; 1 joins none.")
    ] = 32,
    workers: Annotated[int, typer.Option(min=1, metavar="N", help="How many runs of a model go on at once.")] = 1,
    weights: Weights = None,
    context: Context = None,
    kv_cache_bytes: KvCacheBytes = None,
    max_tokens: MaxTokens = None,
    pooling: Pooling = None,
    max_audio_seconds: Annotated[
        int, typer.Option(min=0, metavar="N", help="Answer 413 to a longer sound; 0 for no limit.")
    ] = 4 * 3600,
    frigate: Annotated[
        str | None,
        typer.Option(metavar="ENDPOINT", help="Be Frigate's detector instead, as at ipc:///tmp/cache/zmq_detector."),
    ] = None,
    max_upload_bytes: Annotated[
        int, typer.Option(min=1, max=1 << 40, metavar="N", help="Refuse a larger model from Frigate.")
    ] = 512 << 20,
    allow_remote: Annotated[
        bool, typer.Option("--allow-remote", help="Let --frigate listen where other machines can reach it.")
    ] = False,
) -> None:
    """Serve models over HTTP, by the Open Inference Protocol v2. Each is named by its file's stem.

    A language model, given as for `generate`, answers OpenAI's /v1/chat/completions and /v1/completions.
    An embedder answers /v1/embeddings, a reranker /v1/rerank, and Whisper /v1/audio/transcriptions.

    With --frigate, it detects objects for Frigate's ZMQ plugin, with MODEL or else with what Frigate uploads.
    """
    _refuse_unused(invocation, is_for_frigate=frigate is not None)
    if frigate is not None:
        _serve_frigate(frigate, models or [], options, max_upload_bytes, allow_remote)
        return
    if not models:
        raise typer.BadParameter("give at least one, or --frigate", param_hint="MODEL")
    require_packages("serving", "tensorkiln[serve]", *_PACKAGES)
    from tensorkiln.tools.serve.access import Access
    from tensorkiln.tools.serve.listening import close_or_exit, listen, serve_until_stopped, url_of
    from tensorkiln.tools.serve.runner import Runner
    from tensorkiln.tools.serve.service import Service
    from tensorkiln.tools.serve.v1 import v1_routes
    from tensorkiln.tools.serve.v2 import v2_routes

    paths, token = _by_name(models), _chosen_token(token)
    with listen(host, port) as listener, ExitStack() as stack:
        is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        hosts = [host, *(allow_host or ())] if allow_host or (is_loopback and token is None) else None
        service = Service(
            Access(token, hosts, allow_origin or ()),
            most_pending=max_queue,
            most_body_bytes=max_body_bytes,
            most_bytes=max_memory or min(_MOST_DEFAULT_BYTES, machine_memory() // 8),
        )
        if token is None and not is_loopback:
            warnings.warn(f"there is no token, so anyone who can reach {host} can run the models", stacklevel=1)
        kinds, seconds = {name: kind_of(path) for name, path in paths.items()}, timeout or math.inf
        tasks = _TaskOptions(
            weights, context, kv_cache_bytes, max_tokens, pooling, max_batch, seconds, max_audio_seconds or math.inf
        )
        tasks.check(set(kinds.values()))
        runners, served = [], []
        for name, path in paths.items():
            own = replace(options, model=path)
            if kind := kinds[name]:
                served.append(stack.enter_context(closing(tasks.load(name, kind, own, service.metrics))))
                continue
            model, batching = own.load(), _plan_batching(name, own, max_batch)
            runner = Runner(name, model, batching, service.metrics, workers, seconds)
            runners.append(stack.enter_context(closing(runner)))

        announce = functools.partial(_show_now, f"Serving on {url_of(listener)}")
        routes = v2_routes(service, runners) + v1_routes(service, served)
        serve_until_stopped(service.application(routes), listener, announce, shutdown_timeout)
        close_or_exit(stack.close)


def _refuse_unused(invocation: typer.Context, *, is_for_frigate: bool) -> None:
    shared = {"models", *(field.name for field in fields(ModelOptions))}
    for name in sorted(invocation.params.keys() - shared):
        source = invocation.get_parameter_source(name)
        if source and source.name == "COMMANDLINE" and (name in _FRIGATE_OPTIONS) != is_for_frigate:
            problem = "it does not apply to --frigate" if is_for_frigate else "it applies only to --frigate"
            raise typer.BadParameter(problem, param_hint=f"--{name.replace('_', '-')}")


def _serve_frigate(address: str, models: list[str], given: ModelOptions, most_bytes: int, allow_remote: bool) -> None:
    require_packages("serving Frigate", "tensorkiln[serve]", "zmq", *_PACKAGES)
    from tensorkiln.tools.serve.frigate.endpoint import Endpoint
    from tensorkiln.tools.serve.frigate.log import Log
    from tensorkiln.tools.serve.frigate.server import serve_frigate

    if len(models) > 1:
        raise typer.BadParameter("--frigate takes one, or none", param_hint="MODEL")
    if not (endpoint := Endpoint.parse(address)).is_local:
        risk = f"anyone who can reach {address} can {'run the model' if models else 'upload models and run them'}"
        if not allow_remote:
            raise Error(f"{risk}, as Frigate sends no password: give --allow-remote, or use ipc:// or 127.0.0.1")
        show_warning(risk)
    given.choose_backend()  # a bad option is not left for Frigate's first handshake to find
    options = Options.of(given.keywords())
    serve_frigate(endpoint, models[0] if models else None, options, most_bytes, Log(_show_now, show_warning))


def _show_now(text: str) -> None:
    show(text)
    sys.stdout.flush()


@dataclass(frozen=True)
class _TaskOptions:
    weights: str | None
    context: int | None
    kv_cache_bytes: int | None
    max_tokens: int | None
    pooling: str | None
    max_batch: int
    timeout: float
    max_audio_seconds: float

    def check(self, kinds: set[Kind | None]) -> None:
        uses = {
            "weights": get_args(Kind),
            "context": ("language_model",),
            "kv_cache_bytes": ("language_model",),
            "max_tokens": ("embedder", "reranker"),
            "pooling": ("embedder",),
        }
        for option, takers in uses.items():
            if getattr(self, option) is not None and kinds.isdisjoint(takers):
                nouns = " or ".join(f"{kind.replace('_', ' ')}s" for kind in takers)
                raise Error(f"--{option.replace('_', '-')} applies to {nouns}, and none is given")

    def load(self, name: str, kind: Kind, options: ModelOptions, metrics: Metrics) -> Served[Any]:
        """A kind's module is imported after its model is loaded, which finds the packages that it needs."""
        if kind == "language_model":
            model = language_options.load_visibly(
                options, self.weights, self.context, self.kv_cache_bytes, _CACHED_CONTEXTS
            )
            from tensorkiln.tools.serve.chat import ServedLanguageModel

            use = "chat at /v1/chat/completions" if model.has_chat_template else "text at /v1/completions"
            show(f"{name}: {use}, with a context of {model.context} tokens")
            return ServedLanguageModel(name, model, metrics)
        if kind == "embedder":
            embedder = language_options.load_embedder_visibly(options, self.weights, self.max_tokens, self.pooling)
            from tensorkiln.tools.serve.embeddings import ServedEmbedder

            show(f"{name}: vectors of {embedder.width} at /v1/embeddings, from up to {embedder.max_tokens} tokens")
            return ServedEmbedder(name, embedder, metrics, self.max_batch, self.timeout)
        if kind == "reranker":
            reranker = language_options.load_reranker_visibly(options, self.weights, self.max_tokens)
            from tensorkiln.tools.serve.embeddings import ServedReranker

            show(f"{name}: scores at /v1/rerank, from up to {reranker.max_tokens} tokens")
            return ServedReranker(name, reranker, metrics, self.max_batch, self.timeout)
        transcriber = language_options.load_transcriber_visibly(options, self.weights)
        from tensorkiln.tools.serve.audio import ServedTranscriber

        show(f"{name}: transcripts at /v1/audio/transcriptions")
        return ServedTranscriber(name, transcriber, metrics, self.timeout, self.max_audio_seconds)


def _by_name(paths: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for path in paths:
        if (name := printable(_name_of(path))) in named:
            raise Error(f"{named[name]} and {path} would both be named {name!r}: rename one, or link to it")
        named[name] = path
    return named


def _name_of(path: str) -> str:
    """A dot in the name of a language model's folder, as in Qwen2.5, starts no suffix."""
    if not names_folder(path):
        return Path(os.path.abspath(path)).stem
    return Path(os.path.abspath(path)).name if os.path.isdir(path) else path.removeprefix("hf://").rstrip("/")


def _chosen_token(given: str | None) -> str | None:
    """An empty one is most often a variable that was never set, and must not leave the server open."""
    token = os.environ.get(_TOKEN_VARIABLE) if given is None else given
    if token is not None and not token.strip():
        raise Error(f"the token is empty: give one, or leave out both --token and {_TOKEN_VARIABLE}")
    return token and token.strip()


def _plan_batching(name: str, options: ModelOptions, most_rows: int) -> Batching | None:
    from tensorkiln.tools.serve.batching import Batching
    from tensorkiln.tools.serve.rows import NotBatchableError

    try:
        if most_rows == 1:
            raise NotBatchableError("--max-batch is 1")
        batching = Batching(options.read(), most_rows)
    except NotBatchableError as error:
        show(f"{name}: requests run one by one, as {error}")
        return None
    show(f"{name}: concurrent requests are batched")
    return batching


command = expanded(serve, "options", functools.partial(ModelOptions, ""))

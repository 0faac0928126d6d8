"""`tensorkiln serve`."""

from __future__ import annotations

import ipaddress
import math
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli.language_options import Context, KvCacheBytes, Weights, load_visibly
from tensorkiln.cli.options import ModelOptions, with_model_options
from tensorkiln.cli.terminal import show
from tensorkiln.errors import Error
from tensorkiln.ir.printer import printable
from tensorkiln.system.limits import machine_memory
from tensorkiln.system.packages import require_packages
from tensorkiln.tasks.text.folders import names_folder

if TYPE_CHECKING:
    from tensorkiln.tools.serve.batching import Batching

_TOKEN_VARIABLE = "TENSORKILN_TOKEN"
_MOST_DEFAULT_BYTES = 1 << 30
_CACHED_CONTEXTS = 4


def serve(
    options: ModelOptions,
    more: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help="More models.")] = None,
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
) -> None:
    """Serve models over HTTP, by the Open Inference Protocol v2. Each is named by its file's stem.

    A language model, given as for `generate`, answers OpenAI's /v1/chat/completions and /v1/completions.
    """
    require_packages("serving", "tensorkiln[serve]", "prometheus_client", "starlette", "uvicorn", "httptools")
    from tensorkiln.tasks.kinds import kind_of
    from tensorkiln.tools.serve.access import Access
    from tensorkiln.tools.serve.chat import chat_routes
    from tensorkiln.tools.serve.listening import close_or_exit, listen, serve_until_stopped, url_of
    from tensorkiln.tools.serve.replier import Replier
    from tensorkiln.tools.serve.runner import Runner
    from tensorkiln.tools.serve.service import Service
    from tensorkiln.tools.serve.v2 import v2_routes

    paths, token = _by_name([options.model, *(more or ())]), _chosen_token(token)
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
        language_models = {name for name, path in paths.items() if kind_of(path) == "language_model"}
        if not language_models and (weights, context, kv_cache_bytes) != (None, None, None):
            raise Error("--kv-cache-bytes, --weights and --context apply to language models, and none is given")
        runners, repliers = [], []
        for name, path in paths.items():
            own = replace(options, model=path)
            if name in language_models:
                loaded = load_visibly(own, weights, context, kv_cache_bytes, _CACHED_CONTEXTS)
                use = "chat at /v1/chat/completions" if loaded.has_chat_template else "text at /v1/completions"
                show(f"{name}: {use}, with a context of {loaded.context} tokens")
                repliers.append(stack.enter_context(closing(Replier(name, loaded, service.metrics))))
                continue
            model, batching = own.load(), _plan_batching(name, own, max_batch)
            runner = Runner(name, model, batching, service.metrics, workers, timeout or math.inf)
            runners.append(stack.enter_context(closing(runner)))

        def announce() -> None:
            show(f"Serving on {url_of(listener)}")
            sys.stdout.flush()

        routes = v2_routes(service, runners) + chat_routes(service, repliers)
        serve_until_stopped(service.application(routes), listener, announce, shutdown_timeout)
        close_or_exit(stack.close)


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


command = with_model_options(serve)

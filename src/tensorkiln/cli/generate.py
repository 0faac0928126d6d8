"""`tensorkiln generate`."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.cli.language_options import UNSHARED as UNSHARED
from tensorkiln.cli.language_options import Context, KvCacheBytes, Weights, load_visibly
from tensorkiln.cli.options import AsJson, ModelOptions
from tensorkiln.cli.terminal import show_error, show_json, show_piece
from tensorkiln.errors import InputError
from tensorkiln.tasks.text import ContextError

if TYPE_CHECKING:
    from tensorkiln.tasks.text.replies import Logprob, Reply


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def generate(
    options: ModelOptions,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Or - to read it from standard input. Without one, a chat.")
    ] = None,
    max_tokens: Annotated[int | None, _option("N", "End a reply after this many tokens.")] = None,
    temperature: Annotated[float | None, _option("T", "0 takes the likeliest token. By default, the model's.")] = None,
    top_k: Annotated[int | None, _option("K", "Sample among the K likeliest tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, _option("P", "Sample among the likeliest tokens that sum to P.")] = None,
    min_p: Annotated[
        float | None, _option("P", "Sample among the tokens at least P times as likely as the first.")
    ] = None,
    repetition_penalty: Annotated[float | None, _option("R", "Above 1, discourages tokens already seen.")] = None,
    presence_penalty: Annotated[float | None, _option("X", "Taken from the logit of each token said.")] = None,
    frequency_penalty: Annotated[float | None, _option("X", "Taken from it for each time that it was said.")] = None,
    logit_bias: Annotated[str | None, _option("JSON", 'Added to tokens\' logits, as in {"504": -100}.')] = None,
    seed: Annotated[int | None, _option("N", "Make sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, _option("TEXT", "End a reply at this text or special token. Repeatable.")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", metavar="N", help="Write so many replies.")] = None,
    logprobs: Annotated[int | None, _option("N", "With --json: each token's logprob, and the N likeliest.")] = None,
    schema: Annotated[str | None, _option("JSON", "A JSON schema for the reply, or its file.")] = None,
    tools: Annotated[str | None, _option("JSON", "A list of tools in OpenAI's form, or its file.")] = None,
    tool_choice: Annotated[str | None, _option("NAME", "auto, required, none, or the tool to call.")] = None,
    parallel_tool_calls: Annotated[bool, typer.Option(help="Let a reply hold several calls.")] = True,
    chat_template_kwargs: Annotated[str | None, _option("JSON", "More variables for the chat template.")] = None,
    speculate: Annotated[bool, typer.Option(help="Guess tokens from the text so far. The reply is the same.")] = True,
    system: Annotated[str | None, _option("TEXT", "The system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    weights: Weights = None,
    context: Context = None,
    kv_cache_bytes: KvCacheBytes = None,
    as_json: AsJson = False,
) -> None:
    """Generate text with a language model: a reply to one prompt, or a chat.

    MODEL is a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct, the folder of a checkpoint or an ONNX export, or
    a GGUF or .kiln file. In a chat each line is a message: /clear starts afresh, Ctrl-C interrupts a reply, and Ctrl-D
    ends.
    """
    for name, is_given in {"--raw": raw, "--json": as_json, "--n": n is not None, "--tools": tools}.items():
        if prompt is None and is_given:
            raise typer.BadParameter("it needs a prompt", param_hint=name)
    if logprobs is not None and not as_json:
        raise typer.BadParameter("it needs --json", param_hint="--logprobs")
    if raw and system is not None:
        raise typer.BadParameter("a raw prompt has no system message", param_hint="--system")
    if prompt in (None, "-"):
        _prepare_input()
    documents = {
        "logit_bias": _document(logit_bias, "--logit-bias"),
        "tools": _document(tools, "--tools"),
        "chat_template_kwargs": _document(chat_template_kwargs, "--chat-template-kwargs"),
        "response_format": schema and {"type": "json_schema", "json_schema": {"schema": _document(schema, "--schema")}},
    }
    is_named = tool_choice not in (None, "auto", "required", "none")
    loaded = load_visibly(options, weights, context, kv_cache_bytes)
    ask: Callable[..., Any] = functools.partial(
        loaded.generate,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        logprobs=logprobs is not None,
        top_logprobs=logprobs,
        tool_choice={"type": "function", "function": {"name": tool_choice}} if is_named else tool_choice,
        parallel_tool_calls=parallel_tool_calls,
        speculate=speculate,
        seed=seed,
        stop=stop or (),
        raw=raw,
        **documents,
    )
    opening = [] if system is None else [{"role": "system", "content": system}]
    warnings.filterwarnings("always", "the reply is cut short")
    if prompt is None:
        if not loaded.has_chat_template:
            raise InputError(
                f"{options.model} has no chat template, so it cannot chat: give a prompt for it to continue"
            )
        _chat(ask, opening)
        return
    text = sys.stdin.read().removeprefix("\N{BYTE ORDER MARK}") if prompt == "-" else prompt
    replies = ask([*opening, {"role": "user", "content": text}] if opening else text, n=1 if n is None else n)
    if as_json:
        reports = list(map(_report, replies))
        show_json(reports[0] if n is None else {"choices": reports})
    for reply in () if as_json else replies:
        _stream(reply)


def _document(text: str | None, option: str) -> Any:
    """JSON, or the name of a file of it."""
    try:
        return text and json.loads(text if text.lstrip().startswith(("{", "[")) else Path(text).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{option} is neither JSON nor a file of it: {error}") from None


def _report(reply: Reply) -> dict[str, Any]:
    def entry(each: Logprob) -> dict[str, Any]:
        return {"token": each.token, "text": each.text, "logprob": each.logprob}

    report = {"text": "".join(reply), "tokens": reply.tokens, "finish_reason": reply.finish_reason}
    times = {"prompt_seconds": reply.prompt_seconds, "decode_seconds": reply.decode_seconds}
    logprobs = [entry(each) | {"top": list(map(entry, each.top))} for each in reply.logprobs]
    more = {"reasoning": reply.reasoning, "tool_calls": reply.message.get("tool_calls"), "logprobs": logprobs}
    return {**report, "prompt_tokens": reply.prompt_tokens, **times, **{name: x for name, x in more.items() if x}}


def _prepare_input() -> None:
    """Bytes that are not text then reach the model's check of its prompt, in any locale."""
    if not sys.stdin:
        raise InputError("standard input is closed: give the prompt as an argument")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")


def _stream(reply: Reply) -> None:
    """Reasoning goes to standard error. A warning waits for the end of the line."""
    is_reasoning = False
    with contextlib.closing(reply), warnings.catch_warnings(record=True) as held:
        for step in reply.steps():
            is_reasoning |= bool(step.sections.reasoning)
            is_over = is_reasoning and bool(step.sections.text or step.finish_reason)
            show_piece(step.sections.reasoning + "\n" * is_over, sys.stderr)
            show_piece(step.sections.text)
            is_reasoning &= not is_over
    calls = [f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}' for call in reply.tool_calls]
    show_piece("\n".join(["", *calls] if reply.text else calls) + "\n")
    for warning in held:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    fresh, count = reply.prompt_tokens - reply.cached_tokens, len(reply.tokens)
    cached = f" after {reply.cached_tokens} cached" if reply.cached_tokens else ""
    pace = f", {(count - 1) / reply.decode_seconds:.1f} tokens/s" if count > 1 else ""
    end = "; ended by --max-tokens" if reply.finish_reason == "length" else ""
    read = f"prompt: {fresh} tokens{cached}, {fresh / reply.prompt_seconds:.1f} tokens/s"
    print(f"{read}; reply: {count} tokens{pace}{end}", file=sys.stderr)


def _chat(ask: Callable[[Any], Reply], opening: list[dict[str, Any]]) -> None:
    ask([*opening, {"role": "user", "content": "?"}])  # computes nothing, but refuses bad options before anyone types
    messages = opening
    for line in _lines():
        if line.strip() == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            reply = ask(asked)
        except ContextError as error:
            if not sys.stdin.isatty():
                raise
            show_error(f"{error}. /clear starts afresh")
            continue
        try:
            _stream(reply)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            show_piece("\n")
        messages = [*asked, reply.message]


def _lines() -> Iterator[str]:
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` its editing keys and history)
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if is_interactive else "")).strip():
                yield line
    if is_interactive:
        show_piece("\n")

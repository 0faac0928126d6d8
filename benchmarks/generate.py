"""Measures text generation beside llama.cpp, and prints the figures as Markdown.

docs/performance.md says how to get llama.cpp's programs and the files. Linux only.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from measuring import in_new_process, peak_megabytes, show_table

import tensorkiln

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "Why is the sky blue? Explain it at length.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell me a story about a lighthouse keeper.",
    "List the planets of the solar system, with three facts about each.",
)
SHORT, MIDDLE, LONG, REPLY, WINDOW = 16, 256, 4096, 64, 512
CONTEXT = LONG + 1 + REPLY
ENDLESS = {"logit_bias": {0: -100, 2: -100}, "temperature": 0}
"""SmolLM2's end tokens are banned."""


def run_program(*command: object) -> tuple[str, float, float]:
    """What it prints, its seconds, and its peak of resident megabytes."""
    began, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.DEVNULL, stdout=pipe, stderr=subprocess.STDOUT
    ) as child:
        printed = child.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(child.pid, 0)
    assert not status, printed
    return printed, time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def memory_bandwidth(threads: int) -> float:
    """Bytes a second, at best, that the threads read from a gigabyte."""
    parts, seconds = np.array_split(np.ones(1 << 28, np.int32), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - began)
    return sum(part.nbytes for part in parts) / min(seconds)


def our_rates(file: Path, threads: int) -> tuple[list[float], float, float]:
    """Prompts of 256 and 4,096 and replies after 16 and 4,096; the peak of memory; the KV cache's bytes a token."""
    model, random = tensorkiln.load_language_model(file, threads=threads, context=CONTEXT), np.random.default_rng(0)

    def timed(length: int, count: int) -> tuple[float, float]:
        prompt, began = random.integers(100, 40_000, length).tolist(), time.perf_counter()
        next(steps := model.generate(prompt, raw=True, max_tokens=1 + count, speculate=False, **ENDLESS).steps())
        first = time.perf_counter()
        assert len(list(steps)) == count
        return length / (first - began), count / (time.perf_counter() - first)

    timed(SHORT, 1)
    short, middle = (np.median([timed(*case) for _ in range(3)], 0) for case in ((SHORT, REPLY), (MIDDLE, 0)))
    long = timed(LONG, REPLY)
    peak = peak_megabytes()
    return [middle[0], long[0], short[1], long[1]], peak, model._scheduler.decoder.bytes_for(model._model, LONG) / LONG


def llama_rates(options: argparse.Namespace, file: Path) -> tuple[list[float], float]:
    """The long prompt is read once more to time the reply after it."""
    rates, peaks = [], []
    for prompt, reply, depth, repeats in (
        (MIDDLE, 0, 0, 3),
        (LONG, 0, 0, 1),
        (0, REPLY, SHORT, 3),
        (0, REPLY, LONG, 1),
    ):
        sizes = "-p", prompt, "-n", reply, "-d", depth, "-r", repeats, *(["--no-warmup"] if repeats == 1 else [])
        printed, _, peak = run_program(
            options.llama / "llama-bench", "-m", file, "-t", options.threads, "-o", "jsonl", *sizes
        )
        rates.append(statistics.median(json.loads(printed[printed.index("{") :])["samples_ts"]))
        peaks.append(peak)
    return rates, peaks[1]


def speed(options: argparse.Namespace) -> None:
    """Tokens a second, peak memory, and the time from a second start to one token. The engines take turns."""
    bandwidth = in_new_process(memory_bandwidth, options.threads)  # a program's peak of memory starts at its parent's
    print(f"{options.threads} threads read {bandwidth / 1e9:.1f} GB/s from memory\n")

    def rows() -> Iterable[list[str]]:
        for file in options.files:
            own = sys.executable, "-m", "tensorkiln", "generate", file, "hi", "--raw", "--max-tokens", 1
            peer = options.llama / "llama-completion", "-m", file, "-p", "hi", "-n", 1, "-no-cnv", "-c", 512
            starts = [
                min(run_program(*each, "--threads", options.threads)[1] for _ in range(3)) for each in (own, peer)
            ]
            (ours, peak, token_bytes), (theirs, their_peak) = (
                in_new_process(our_rates, file, options.threads),
                llama_rates(options, file),
            )
            cells = [f"{a:,.4g} / {b:,.4g} = {a / b:.2f}" for a, b in zip(ours, theirs, strict=True)]
            for place, length in ((2, SHORT), (3, LONG)):
                cells[place] += f"; {ours[place] * (file.stat().st_size + length * token_bytes) / bandwidth:.0%}"
            yield [file.stem, *cells, f"{peak:,.0f} / {their_peak:,.0f}", f"{starts[0]:.2f} / {starts[1]:.2f}"]

    prompts, replies = (f"Prompt of {n:,}" for n in (MIDDLE, LONG)), (f"Reply after {n:,}" for n in (SHORT, LONG))
    show_table(("File", *prompts, *replies, "Peak MB", "Start, s"), rows())


def our_perplexity(source: str | Path, weights: str | None, options: argparse.Namespace) -> float:
    """As llama.cpp's: over the second halves of the text's first windows."""
    model = tensorkiln.load_language_model(source, weights, threads=options.threads)
    tokens, logprobs = model._vocabulary.encode(options.text.read_text("utf-8")[: 6 * WINDOW * options.windows]), []
    for start in range(0, options.windows * WINDOW, WINDOW):
        reply = model.generate(tokens[start : start + WINDOW], raw=True, prompt_logprobs=True, max_tokens=0)
        "".join(reply)
        logprobs += [each.logprob for each in reply.prompt_logprobs[WINDOW // 2 :]]
    return math.exp(-statistics.fmean(logprobs))


def perplexity(options: argparse.Namespace) -> None:
    """Of each file in both engines, and of the checkpoint in each of our own modes."""

    def rows() -> Iterable[list[str]]:
        for file in options.files:
            sizes = "-c", WINDOW, "--chunks", options.windows, "-t", options.threads
            printed, *_ = run_program(options.llama / "llama-perplexity", "-m", file, "-f", options.text, *sizes)
            theirs = float(re.findall(r"PPL = ([\d.]+)", printed)[0])
            yield [file.stem, f"{in_new_process(our_perplexity, file, None, options):.2f}", f"{theirs:.2f}"]
        for mode in options.modes:
            yield [mode, f"{in_new_process(our_perplexity, options.checkpoint, mode, options):.2f}", ""]

    show_table(("Weights", "tensorkiln", "llama.cpp"), rows())


def chats(options: argparse.Namespace) -> None:
    """Tokens a second of one chat and of four, each on a thread, and of copying a text."""
    model = tensorkiln.load_language_model(options.checkpoint, "int8", threads=options.threads)

    def rate(questions: Sequence[str], **more: Any) -> float:
        def count(question: str) -> int:
            return len(list(model.generate(question, max_tokens=2 * REPLY, **ENDLESS, **more).steps()))

        with ThreadPoolExecutor(len(questions)) as pool:
            began = time.perf_counter()
            return sum(pool.map(count, questions)) / (time.perf_counter() - began)

    copying = [f"Repeat this text exactly:\n\n{' '.join(QUESTIONS * 2)}"]
    cases = {
        "one chat": lambda: statistics.harmonic_mean([rate([question]) for question in QUESTIONS]),
        "four chats": lambda: rate(QUESTIONS),
        "one chat, no speculation": lambda: statistics.harmonic_mean(
            [rate([each], speculate=False) for each in QUESTIONS]
        ),
        "copying": lambda: rate(copying),
        "copying, no speculation": lambda: rate(copying, speculate=False),
    }
    rates = np.median([[case() for case in cases.values()] for _ in range(3)], 0)
    show_table(("Work", "Tokens a second"), ((name, f"{each:,.0f}") for name, each in zip(cases, rates, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    own = {}
    for part in (speed, perplexity, chats):
        own[part] = parts.add_parser(part.__name__, help=part.__doc__)
        own[part].set_defaults(part=part)
        own[part].add_argument("--threads", type=int, default=2)
        own[part].add_argument("--checkpoint", default=CHECKPOINT)
    own[perplexity].add_argument("text", type=Path)
    own[perplexity].add_argument("--windows", type=int, default=16)
    own[perplexity].add_argument("--modes", nargs="*", default=["f32", "int8", "int4"])
    for part in (speed, perplexity):
        own[part].add_argument("llama", type=Path, help="the folder of llama.cpp's programs")
        own[part].add_argument("files", type=Path, nargs="*", help="GGUF files of SmolLM2")
    options = parser.parse_args()
    options.part(options)


if __name__ == "__main__":
    main()

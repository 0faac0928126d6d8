"""`tensorkiln embed`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tensorkiln.cli import files
from tensorkiln.cli.language_options import UNSHARED as UNSHARED
from tensorkiln.cli.language_options import MaxTokens, Pooling, Weights, load_embedder_visibly
from tensorkiln.cli.options import ModelOptions
from tensorkiln.cli.texts import open_texts
from tensorkiln.errors import Error
from tensorkiln.ir.types import Array
from tensorkiln.system.atomic import replacing
from tensorkiln.tasks.progress import reporting


def embed(
    options: ModelOptions,
    file: Annotated[
        str | None,
        typer.Argument(metavar="[FILE]", help="A text on each line, or a table. By default, standard input."),
    ] = None,
    text: Annotated[list[str] | None, typer.Option(metavar="WORDS", help="In place of a file. Repeatable.")] = None,
    column: Annotated[
        str | None, typer.Option(metavar="NAME", help="That of the texts, in a CSV, TSV, JSON Lines or Parquet file.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a .npy or .jsonl file instead.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Goes before each text.")] = None,
    prompt_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the model's own prompts, such as query.")
    ] = None,
    dimensions: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep so many, if the model was trained for that.")
    ] = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Give unit vectors if the model does not.")] = False,
    max_tokens: MaxTokens = None,
    pooling: Pooling = None,
    weights: Weights = None,
) -> None:
    """Turn each line or row into a vector, and print them in order as JSON Lines.

    MODEL is a hub name such as sentence-transformers/all-MiniLM-L6-v2, the folder of a checkpoint or an ONNX export,
    or a .kiln file. A blank line gets a vector too.
    """
    if text and (file, column) != (None, None):
        raise typer.BadParameter("it takes the place of FILE and --column", param_hint="--text")
    if not text and file is None and sys.stdin and sys.stdin.isatty():
        raise typer.BadParameter("give a file, --text, or lines on standard input", param_hint="FILE")
    path = files.STANDARD_INPUT if file is None else file
    if output:
        files.check_destination(output, [*files.model_files(options.model), path], (".npy", ".jsonl"))
    with nullcontext((text, len(text))) if text else open_texts(path, column) as (texts, total):
        model = load_embedder_visibly(options, weights, max_tokens, pooling)
        with reporting(None if output or not sys.stdout.isatty() else False, "texts", total) as report:
            vectors = model.stream(
                texts,
                prompt=prompt,
                prompt_name=prompt_name,
                dimensions=dimensions,
                normalize=normalize,
                progress=report,
            )
            if not output:
                sys.stdout.writelines(_json_lines(vectors))
                return
            with replacing(output) as written:
                if output.suffix.lower() == ".npy":
                    files.write_rows(written, vectors, dimensions or model.width)
                else:
                    written.writelines(line.encode() for line in _json_lines(vectors))


def _json_lines(vectors: Iterable[Array]) -> Iterator[str]:
    """Nine digits tell every float32 apart."""
    for index, vector in enumerate(vectors):
        if not np.isfinite(vector).all():
            raise Error(f"the vector of text {index} holds NaNs or infinities, which JSON cannot")
        numbers = ", ".join(["%.9g"] * len(vector)) % tuple(vector.tolist())
        yield f'{{"index": {index}, "embedding": [{numbers}]}}\n'

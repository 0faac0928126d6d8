"""`tensorkiln convert`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import files
from tensorkiln.cli.language_options import Pooling, Weights
from tensorkiln.cli.options import AsJson, InputFiles, ModelOptions
from tensorkiln.cli.terminal import progress, show, show_json
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.source import locate
from tensorkiln.model.feeds import accept_feeds
from tensorkiln.model.loading import check_code_options
from tensorkiln.tasks.embedding import open_encoder
from tensorkiln.tasks.kinds import Kind, kind_of, noun_of
from tensorkiln.tasks.opened import Described, Opened
from tensorkiln.tasks.speech import open_transcriber
from tensorkiln.tasks.text import open_language_model
from tensorkiln.tasks.text.folders import names_folder

UNSHARED = ("backend", "target", "trust_code")


def convert(
    options: ModelOptions,
    inputs: InputFiles = None,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.kiln", help="Write the model here.")],
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", metavar="NAME", help="Add machine code for avx2, neon, host or the like. Repeatable."),
    ] = None,
    weights: Weights = None,
    pooling: Pooling = None,
    as_json: AsJson = False,
) -> None:
    """Save a model as one .kiln file, which loads on any CPU.

    Inputs are needed only with --target, as the example for a model whose structure depends on its inputs.
    A checkpoint's folder or hub name, or a GGUF file, is saved with its tokenizer, as the language model, embedder,
    reranker or transcriber that it is. With --pooling it is an embedder.
    """
    from tensorkiln.backends.cpu.backend import CpuBackend  # loads LLVM
    from tensorkiln.backends.cpu.isa.target import foreign_target
    from tensorkiln.model.saving import save_program

    check_code_options(options.threads, options.precision)
    names = list(dict.fromkeys(targets or ()))
    backends = [CpuBackend(foreign_target(name), options.threads, options.precision) for name in names]
    if kind := _task_of(options.model, weights, pooling):
        if (
            inputs
            or names
            or options.shape
            or options.input_tensor
            or options.output_tensor
            or options.signature
            or options.operators
        ):
            raise UnsupportedError(
                f"{noun_of(kind)} is saved without inputs, targets, shapes, operators or chosen tensors"
            )
        files.check_destination(output, [options.model], [".kiln"])
        save = functools.partial(_open_task(kind, options.model, weights, pooling).save, output)
    else:
        given = files.read_inputs(inputs)
        files.check_destination(output, [str(locate(options.model)), *(item.path for item in given)], [".kiln"])
        program = options.read()
        examples = accept_feeds(program.inputs, files.to_feeds(given, program.inputs)) if given else None
        save = functools.partial(save_program, program, output, backends, examples)
    with progress(f"Writing {output}"):
        save()
    size = output.stat().st_size
    if as_json:
        code = [
            {"target": name, "threads": backend.threads, **backend.needs()}
            for name, backend in zip(names, backends, strict=True)
        ]
        show_json({"path": str(output), "bytes": size, "code": code})
    else:
        code_text = f", with machine code for {', '.join(names)}" if names else ""
        show(f"{output}: {size / 1e6:,.2f} MB" + (f", {noun_of(kind)}" if kind else code_text))


def _task_of(name: str, weights: str | None, pooling: str | None) -> Kind | None:
    """None for a file whose program is saved as it is."""
    if pooling is not None:
        return "embedder"
    if name.endswith(".gguf"):
        return "language_model"
    return kind_of(name) or "language_model" if weights is not None or names_folder(name) else None


def _open_task(kind: Kind, name: str, weights: str | None, pooling: str | None) -> Opened[Described]:
    if kind == "language_model":
        return open_language_model(name, weights)
    return open_transcriber(name, weights) if kind == "transcriber" else open_encoder(kind, name, weights, pooling)

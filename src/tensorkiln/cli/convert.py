"""`tensorkiln convert`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import files
from tensorkiln.cli.language_options import Weights
from tensorkiln.cli.options import AsJson, InputFiles, ModelOptions
from tensorkiln.cli.terminal import progress, show, show_json
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.source import locate
from tensorkiln.model.feeds import accept_feeds
from tensorkiln.model.loading import check_code_options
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
    as_json: AsJson = False,
) -> None:
    """Save a model as one .kiln file, which loads on any CPU.

    Inputs are needed only with --target, as the example for a model whose structure depends on its inputs.
    A language model's folder, hub name or GGUF file is saved with its tokenizer, for `generate` and `serve`.
    """
    from tensorkiln.backends.cpu.backend import CpuBackend  # loads LLVM
    from tensorkiln.backends.cpu.isa.target import foreign_target
    from tensorkiln.model.saving import save_program

    check_code_options(options.threads, options.precision)
    names = list(dict.fromkeys(targets or ()))
    backends = [CpuBackend(foreign_target(name), options.threads, options.precision) for name in names]
    if weights is not None or names_folder(options.model) or options.model.endswith(".gguf"):
        if inputs or names or options.shape or options.output_tensor or options.signature or options.operators:
            raise UnsupportedError(
                "a language model is saved without inputs, targets, shapes, operators or chosen tensors"
            )
        files.check_destination(output, [options.model], [".kiln"])
        save = functools.partial(open_language_model(options.model, weights).save, output)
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
        show(f"{output}: {size / 1e6:,.2f} MB" + (f", with machine code for {', '.join(names)}" if names else ""))

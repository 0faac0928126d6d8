"""`tensorkiln run`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tensorkiln.cli import files
from tensorkiln.cli.options import AsJson, InputFiles, ModelOptions
from tensorkiln.cli.summaries import content_text, summarise_array, type_text
from tensorkiln.cli.terminal import progress, show_json, show_table
from tensorkiln.errors import Error
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import Array


def run(
    options: ModelOptions,
    inputs: InputFiles = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Write the outputs here, by name.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model once, and print a summary of each output."""
    given = files.read_inputs(inputs)
    if output:
        files.check_destination(output, [options.model, *(item.path for item in given)])
    model = options.load()
    with progress(f"Running {options.model}"):
        arrays = _flattened(model.run(files.to_feeds(given, model.inputs)), model.outputs)
    if output:
        files.write_outputs(output, arrays)
    summaries = [summarise_array(name, array) for name, array in arrays.items()]
    if as_json:
        show_json({"outputs": summaries, "fallbacks": model.fallbacks})
    else:
        show_table([(summary["name"], type_text(summary), content_text(summary)) for summary in summaries])


def _flattened(results: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Array]:
    """A sequence becomes its elements, `name[0]`, `name[1]` and so on; an empty optional becomes nothing."""
    arrays = {name: result for name, result in results.items() if not isinstance(result, list | dict | None)}
    for name, port in {port.name: port for port in ports}.items():
        for position, element in _elements(results[name], port):
            if arrays.setdefault(f"{name}[{position}]", element) is not element:
                raise Error(f"an element of the sequence {name!r} and another output are both '{name}[{position}]'")
    return arrays


def _elements(result: Any, port: Port) -> Iterable[tuple[Any, Array]]:
    """Maps give an array for each key, with an element for each map."""
    maps: list[Any] = [result] if isinstance(result, dict) else result if isinstance(result, list) else []
    if not maps or not isinstance(maps[0], dict):
        return enumerate(maps)
    return [(key, np.array([item[key] for item in maps], port.dtype)) for key in maps[0]]

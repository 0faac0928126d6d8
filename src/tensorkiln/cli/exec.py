"""`tensorkiln exec`."""

from typing import Annotated

import typer

from tensorkiln.compat._launch import launch

SETTINGS = {"allow_interspersed_args": False}
"""What follows the program is its own, also without `--`."""


def command(
    program: Annotated[str, typer.Argument(metavar="PROGRAM", help="A .py file, python, or any other command.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARG", help="The program's arguments.")] = None,
) -> None:
    """Runs a Python program with tensorkiln in the place of onnxruntime, ai_edge_litert and tflite_runtime."""
    launch(program, arguments or [])

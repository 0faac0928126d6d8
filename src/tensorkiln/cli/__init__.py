"""The `tensorkiln` command. Private: each command is a module here."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import tensorkiln
from tensorkiln.cli import batch, cache, demo, devices, exec, serve
from tensorkiln.cli.options import with_model_options
from tensorkiln.cli.terminal import show_error, show_warning

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
_TASKS = ("generate", "embed", "transcribe")
for _name in ("run", "inspect", "bench", "profile", "verify", "convert", "export", "quantize", "finetune", *_TASKS):
    _module = vars(importlib.import_module(f"{__name__}.{_name}"))
    app.command()(with_model_options(_module[_name], without=_module.get("UNSHARED", ())))
for _command in (batch.command, serve.command, cache.cache, devices.devices, demo.demo):
    app.command()(_command)
app.command("exec", context_settings=exec.SETTINGS)(exec.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorkiln {tensorkiln.__version__}")
        raise typer.Exit


@app.callback()
def _tensorkiln(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compiles neural networks to machine code for this computer, and runs them."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 for a bad model, input or output, or with 2 for a bad command line. `verify` adds more."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            app(arguments, prog_name="tensorkiln")
    except (tensorkiln.Error, OSError) as error:
        show_error(str(error))
        sys.exit(1)
    except MemoryError as error:
        show_error(f"out of memory. {error}")
        sys.exit(1)

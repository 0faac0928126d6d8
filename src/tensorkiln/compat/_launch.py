"""Starts a program in which the other runtimes' modules are ours."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from tensorkiln.compat._startup.sitecustomize import children
from tensorkiln.errors import Error, UnsupportedError


def _command(program: str) -> list[str]:
    """A script that the system cannot start gets our own Python."""
    if program.endswith(".py") and os.path.isfile(program):
        path = os.path.join(os.curdir, program)
        if os.name != "nt" and os.access(path, os.X_OK) and children.interpreter_line(path):
            return [program if os.path.dirname(program) else path]
        return [sys.executable, program]
    if not shutil.which(program):
        problem = "is neither executable nor a .py file" if os.path.exists(program) else "is not found"
        raise Error(f"the program {program!r} {problem}")
    return [program]


def launch(program: str, arguments: Sequence[str]) -> NoReturn:
    """This process becomes the program. On Windows it waits for it, and ends with its status."""
    command = [*_command(program), *arguments]
    if option := children.deafening_option(children.python_arguments(command[0], command[1:]) or ()):
        raise UnsupportedError(
            f"{program} starts Python with {option}, which keeps tensorkiln out: "
            "run it without that option, as `python SCRIPT` if it is in the script's first line"
        )
    if os.pathsep in children.FOLDER:
        raise UnsupportedError(f"PYTHONPATH cannot hold {children.FOLDER}: install tensorkiln under another path")
    environment = os.environ | {"PYTHONPATH": children.led(os.environ.get("PYTHONPATH", ""))}
    if sys.platform == "win32":
        with subprocess.Popen(command, env=environment) as process:
            for number in (signal.SIGINT, signal.SIGBREAK):  # the console sends them to the program too
                signal.signal(number, signal.SIG_IGN)
        sys.exit(process.returncode)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which the program would inherit
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)

"""Whether a Python that is about to start will run this package, and how to see to it."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` would slow every start
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

_STARTS = ("subprocess.Popen", "os.exec", "os.posix_spawn")
_EVENTS = frozenset((*_STARTS, "os.putenv", "os.unsetenv"))
_said: set[str] = set()


def warn(message: str) -> None:
    """Once, and not through `warnings`, which programs silence."""
    if message not in _said and sys.stderr:
        _said.add(message)
        print(f"tensorkiln exec: warning: {message}", file=sys.stderr, flush=True)


def leads(search_path: str) -> bool:
    """Whether ours is the first `sitecustomize` in this PYTHONPATH."""
    for folder in search_path.split(os.pathsep):
        if any(os.path.exists(os.path.join(folder, name)) for name in ("sitecustomize", "sitecustomize.py")):
            return folder == FOLDER
    return False


def led(search_path: str) -> str:
    """This PYTHONPATH, with our folder first. An empty entry would stand for the working folder."""
    return os.pathsep.join([FOLDER, search_path]) if search_path else FOLDER


def interpreter_line(script: str) -> list[str]:
    """The words after a file's `#!`."""
    try:
        if not os.path.isfile(script):
            return []
        with open(script, "rb") as file:
            line = file.readline(4096)
    except OSError:
        return []
    return [os.fsdecode(word) for word in line[2:].split()] if line.startswith(b"#!") else []


def _is_python(program: str) -> bool:
    import re

    return bool(re.fullmatch(r"(python|pypy)[0-9.]*[dtw]?(\.exe)?", os.path.basename(program).lower()))


def python_arguments(program: str, arguments: Sequence[str], search: str | None = None) -> Sequence[str] | None:
    """What Python gets from this command or from its script's first line. None if it is not known to be Python."""
    import shutil

    if _is_python(program):
        return arguments
    words = interpreter_line(shutil.which(program, path=search) or "")
    return next((words[place + 1 :] for place, word in enumerate(words) if _is_python(word)), None)


def deafening_option(arguments: Sequence[str]) -> str | None:
    """The option by which Python would skip PYTHONPATH or `sitecustomize`."""
    words = iter(arguments)
    for word in words:
        if word in ("-", "--") or not word.startswith("-"):
            break
        if word == "--check-hash-based-pycs":
            next(words, None)
        for place, letter in enumerate("" if word.startswith("--") else word[1:], 2):
            if letter in "EIS":
                return f"-{letter}"
            if letter in "cm":
                return None
            if letter in "WX":
                if place == len(word):
                    next(words, None)
                break
    return None


def watch(event: str, details: tuple[Any, ...]) -> None:
    """An audit hook. Whatever it raised would fail the program's own call."""
    if event not in _EVENTS:
        return
    try:
        if event in _STARTS:
            _see_to_child(details[0], details[1], details[-1], can_change=event == "subprocess.Popen")
        elif os.fsdecode(details[0]) == "PYTHONPATH" and not (details[1:] and leads(os.fsdecode(details[1]))):
            warn("the program replaces PYTHONPATH, so processes that it starts may run on the installed runtime")
    except (TypeError, ValueError, AttributeError, IndexError):
        return  # the call itself reports its bad arguments


def _see_to_child(program: Any, command: Any, given: Mapping[Any, Any] | None, *, can_change: bool) -> None:
    """Only `subprocess` reads the environment after it has announced the start."""
    if isinstance(command, str):  # Windows has joined it
        import shlex

        command = [word.strip('"') for word in shlex.split(command, posix=False)]
    words = [os.fsdecode(word) for word in command]
    environment: Any = os.environ if given is None else given
    program = os.fsdecode(program or words[0])
    arguments = python_arguments(program, words[1:], os.pathsep.join(os.get_exec_path(environment)))
    if arguments is None:
        return
    key = next((key for key in environment if os.fsdecode(key) == "PYTHONPATH"), "PYTHONPATH")
    search_path, name = os.fsdecode(environment.get(key, "")), os.path.basename(program)
    if option := deafening_option(arguments):
        warn(f"{name} is started with {option}, so it would run models on the installed runtime")
    elif leads(search_path):
        return
    elif can_change and hasattr(environment, "__setitem__"):
        environment[key] = os.fsencode(led(search_path)) if isinstance(key, bytes) else led(search_path)
    else:
        warn(f"{name} is started with another PYTHONPATH, so it would run models on the installed runtime")

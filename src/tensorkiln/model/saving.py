"""Writes a model as a .kiln file."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from tensorkiln.backends import Backend
from tensorkiln.errors import Error, UnsupportedError
from tensorkiln.formats.kiln.writer import write_program
from tensorkiln.formats.source import Source
from tensorkiln.ir.program import Program
from tensorkiln.model.stores import compiler_fingerprint, write_variant
from tensorkiln.passes.specialise import Specialised, compile_program
from tensorkiln.storage.container import MAGIC, Container, Writer
from tensorkiln.system.atomic import replacing
from tensorkiln.system.destinations import check_suffix


def write_model(
    file: BinaryIO, program: Program, backends: Sequence[Backend] = (), examples: Sequence[Any] | None = None
) -> dict[str, Any]:
    """With the machine code of each of the `backends`: for the `examples`, if the structure depends on the inputs.

    Returns the file's index.
    """
    writer = Writer(file)
    program.check_source()
    try:
        writer.index["program"] = write_program(writer, program)
        writer.index["code"] = [_write_code(writer, program, backend, examples) for backend in backends]
    finally:
        program.release_source()
    program.check_source()
    writer.finish()
    return writer.index


def program_bytes(program: Program) -> bytes:
    write_model(file := io.BytesIO(), program)
    return file.getvalue()


def save_program(
    program: Program,
    path: str | os.PathLike[str],
    backends: Sequence[Backend] = (),
    examples: Sequence[Any] | None = None,
) -> None:
    destination = Path(os.path.realpath(path) if os.path.islink(path) else path)
    with replacing(destination) as file:
        if destination.exists() and (reason := _reason_to_spare(destination, program)):
            raise Error(f"cannot write {os.fsdecode(path)}: {reason}")
        index = write_model(file, program, backends, examples)
        if _is_source(destination, program) and not _has_index(destination, index):
            raise Error(f"cannot write {os.fsdecode(path)}: the model was loaded from it, and is only a part of it")


def checked_destination(name: str | os.PathLike[str], protected: Sequence[Path], suffixes: Sequence[str]) -> Path:
    path, shown = Path(os.path.realpath(name)), os.fsdecode(name)
    if not path.parent.is_dir():
        raise Error(f"cannot write {shown}: there is no folder {Path(name).parent}")
    if any(path == other or (path.exists() and other.exists() and path.samefile(other)) for other in protected):
        raise Error(f"will not write over {shown}: it is the source model, or the other output")
    # A link may lead to a part of the model: its external weights, or its copy in the hub's cache.
    if path.exists() and (not path.is_file() or (os.path.islink(name) and path.suffix.lower() not in suffixes)):
        raise Error(f"will not write over {shown}: it is not a {suffixes[0]} file")
    check_suffix(Path(name), suffixes)
    return path


def _is_source(path: Path, program: Program) -> bool:
    return path.exists() and any(source.includes(path) for source in program.sources)


def _has_index(path: Path, index: dict[str, Any]) -> bool:
    return json.dumps(Container(Source(path).data, str(path)).index) == json.dumps(index)


def _reason_to_spare(path: Path, program: Program) -> str | None:
    if not path.is_file():
        return "it is not a regular file"
    with path.open("rb") as file:
        if MAGIC.startswith(file.read(len(MAGIC))):
            return None
    if _is_source(path, program):
        return "the model was loaded from it"
    return None if path.suffix == ".kiln" else "it exists, and is not a .kiln file"


def _write_code(writer: Writer, program: Program, backend: Backend, examples: Sequence[Any] | None) -> dict[str, Any]:
    def write(specialised: Specialised) -> dict[str, Any]:
        compiled = backend.build(specialised.graph, program.release_source)
        if not (codes := backend.code_format) or codes.stored_bytes(compiled) is None:
            reason = ", ".join(sorted(compiled.fallbacks)) or "strings or sequences"
            raise UnsupportedError(f"this model needs Python for {reason}: save it without a target")
        code, ports = codes.write_code(writer, compiled), (program.inputs, specialised.outputs)
        variant = write_variant(writer, code, specialised.states, ports, program.signature)
        return {"compiler": compiler_fingerprint(), "needs": codes.needs(), "variant": variant}

    return compile_program(program, write, examples)

"""Reads model files into programs."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.mnn import is_mnn
from tensorkiln.formats.source import Source
from tensorkiln.formats.tensorflow import is_tensorflow
from tensorkiln.formats.tflite import IDENTIFIERS
from tensorkiln.formats.torch import is_archive
from tensorkiln.ir.program import Program
from tensorkiln.storage.container import is_container
from tensorkiln.system.faults import contained

GGUF_MAGIC = b"GGUF"


@dataclass(frozen=True)
class Format:
    name: str
    recognises: Callable[[Source], bool]
    read: str
    """Its reader, which is imported with its schema only when it is needed. It takes the source."""
    has_signatures: bool = False
    """The reader then also takes the name of one, or None."""


FORMATS = (
    Format(".pt2", is_archive, "torch.reader:read_archive", True),
    Format(
        "nnpackage",
        lambda source: bool(source.folder) or bytes(source.data[:4]) == b"PK\3\4",
        "nnpackage:read_package",
        True,
    ),
    Format(".kiln", lambda source: is_container(source.data), "kiln.reader:read_kiln"),
    Format("TFLite", lambda source: bytes(source.data[4:8]) in IDENTIFIERS, "tflite.reader:read_source", True),
    Format("MNN", lambda source: is_mnn(source.data), "mnn.reader:read_mnn"),
    Format("TensorFlow", is_tensorflow, "tensorflow.reader:read_tensorflow"),
    Format("ONNX", lambda source: True, "onnx.reader:read_onnx"),  # it has no mark of its own
)


def format_of(source: Source) -> Format:
    """By the content."""
    if source.data[: len(GGUF_MAGIC)] == GGUF_MAGIC:
        raise UnsupportedError(f"{source.name} is a GGUF file: `load_language_model`, `generate` and `serve` read it")
    return next(each for each in FORMATS if each.recognises(source))


@contained("reading the model")
def read(source: Source, signature: str | None = None) -> Program:
    found = format_of(source)
    reader = pkgutil.resolve_name(f"{__name__}.{found.read}")
    program: Program = reader(source, signature) if found.has_signatures else reader(source)
    if signature is not None and not found.has_signatures:
        raise ModelError(f"signature= names {signature!r}, but {found.name} files have no signatures")
    if not program.sources:
        program.sources, program.release_source = [source], source.release_pages
    return program

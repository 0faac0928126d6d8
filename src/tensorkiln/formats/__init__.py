"""Reads model files into programs. Private."""

from tensorkiln.formats.source import Source
from tensorkiln.ir.program import Program


def read(source: Source) -> Program:
    """The format is told from the content."""
    from tensorkiln.formats.onnx.reader import read_onnx  # imports `onnx`, which other formats do without

    program = read_onnx(source)
    program.check_source, program.release_source = source.check_unchanged, source.release_pages
    return program

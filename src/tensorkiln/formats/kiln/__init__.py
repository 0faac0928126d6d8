"""The portable part of a .kiln file: a program of unresolved operators. docs/kiln.md has the format.

Every later release must read what this one writes. A node is therefore stored as its `facts`, which outside
standards fix, and the format that it came from restores it.
"""

from tensorkiln.formats.kiln.reader import read_program
from tensorkiln.formats.kiln.writer import write_program

__all__ = ["read_program", "write_program"]

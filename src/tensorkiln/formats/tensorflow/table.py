"""The table of TensorFlow importers.

An importer's signature is its operator's: inputs are positional, and attributes are keywords, with TensorFlow's
defaults. An attribute that is not in the signature, or whose value is not in its `Literal`, is a gap, unless it cannot
change the result. The keyword `output_count` is filled in by the reader.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.formats.importer import Function, Importer, import_modules

OWN = "tensorkiln."
"""Starts the names of operators that only the reader makes."""
_IMPLIED = """
    T N U SrcT TI Ta Tb Taxis Tblock_shape Tcond Tcrops Tdim Tidx Tin Tindex Tindices Tk Tlen Tmultiples Tnumsegments
    Tpaddings Tparams Tperm Treal Tshape T_threshold Index shape_type
"""
_HINTS = "use_cudnn_on_gpu grad_a grad_b grad_x grad_y validate_indices"
_HARMLESS = frozenset(_IMPLIED.split() + _HINTS.split())


@dataclass(frozen=True)
class TensorflowImporter(Importer):
    results: str = ""
    """The names of its results, by which functions refer to them, if it has several."""
    count: str = ""
    """The attribute that tells the length of its one list of results."""
    ignores: str = ""
    """The attributes that do not change its results."""
    has_byproducts: bool = False
    """Only its first result is an output of a graph that ends in it."""

    def heeds(self, attribute: str) -> bool:
        is_harmless = attribute.startswith("_") or attribute in _HARMLESS or attribute in self.ignores.split()
        return attribute in self.signature.parameters or not is_harmless


_importers: dict[str, TensorflowImporter] = {}


def imports(names: str, **traits: Any) -> Callable[[Function], Function]:
    """Registers an importer for the operators that `names` lists."""

    def register(function: Function) -> Function:
        _importers.update(dict.fromkeys(names.split(), TensorflowImporter(function, **traits)))
        return function

    return register


@functools.cache
def importers() -> Mapping[str, TensorflowImporter]:
    import_modules("tensorkiln.formats.tensorflow.operators")
    return _importers

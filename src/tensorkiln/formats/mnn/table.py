"""The table of MNN's importers.

An importer's keywords have the names of `schema.py`. A field that it lacks is a gap, unless the field has its default
or is among those that it `ignores`. More keywords may be asked for: `layout` is that of its first operand, `own_layout`
is the one that the node declares, `count` is the number of its results, and `framework` is where the model came from.

MNN holds truth values as int32. Names in lower case are no operators of MNN's: the reader adds them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tensorkiln.formats.importer import Function, Importer, checked, import_modules
from tensorkiln.ops.roles import UNCLAMPED, Role, Weighted
from tensorkiln.ops.unresolved import Unresolved

KIND = "mnn"
Layout = Literal["NCHW", "NHWC", "NC4HW4"]
"""NC4HW4 has the axes of NCHW, and differs only in MNN's memory."""
Integers = tuple[int, ...]


@dataclass(frozen=True)
class MnnImporter(Importer):
    role: Role | None = None
    stored: tuple[str, ...] = ()
    """The fields whose numbers become its further operands, where the node has only one input."""
    ignores: tuple[str, ...] = ()
    mixes: bool = False
    """Its result has the layout of the first operand that is no constant."""


_importers: dict[str, MnnImporter] = {}


def imports(names: str, **traits: Any) -> Callable[[Function], Function]:
    """Registers an importer for the operators that `names` lists."""

    def register(function: Function) -> Function:
        _importers.update(dict.fromkeys(names.split(), MnnImporter(function, **traits)))
        return function

    return register


@functools.cache
def importers() -> Mapping[str, MnnImporter]:
    import_modules("tensorkiln.formats.mnn.operators")
    return _importers


def _role(role: Role | None, attributes: Mapping[str, Any]) -> Role | None:
    if not isinstance(role, Weighted):
        return role
    if attributes.get("transpose_a"):
        return None
    if attributes.get("transpose_b"):
        role = replace(role, channel_axis=role.depth_axis, depth_axis=role.channel_axis)
    clamp = (0, 6) if attributes.get("relu6") else (0, UNCLAMPED[1]) if attributes.get("relu") else UNCLAMPED
    return replace(role, clamp=clamp, data_axis=-1 if attributes.get("layout") == "NHWC" else role.data_axis)


def unresolved(
    name: str, attributes: Mapping[str, Any], given: tuple[bool, ...], gaps: Sequence[str] = ()
) -> Unresolved:
    facts = {"kind": KIND, "operator": name, "attributes": attributes}
    if not (importer := importers().get(name)):
        return Unresolved(name, tuple, given, attributes, tuple(gaps or ["the operator"]), facts)
    if not (gaps := (*gaps, *importer.gaps(attributes))):
        importer.check_call(given, attributes)
    return Unresolved(name, importer, given, attributes, tuple(gaps), facts, _role(importer.role, attributes))


def restore(facts: Mapping[str, Any], given: tuple[bool, ...], _output_count: int) -> Unresolved:
    return unresolved(checked(facts["operator"], str), checked(facts["attributes"], dict), given)

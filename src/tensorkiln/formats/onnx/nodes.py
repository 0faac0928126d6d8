"""An ONNX node, from a source file or a saved model, checked against its importer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from tensorkiln.formats.importer import checked
from tensorkiln.formats.onnx.roles import role_of
from tensorkiln.formats.onnx.table import NEWEST_OPSETS, OnnxImporter, find_importer
from tensorkiln.ops.unresolved import CustomCall, Unresolved

KIND = "onnx"
_HINTS = ("consumed_inputs", "output_sequence")
"""Attributes of the first opsets, which only told a runtime what memory it could save."""
_BOUND_TO_A_MACHINE = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


def is_too_new(domain: str, opset: int) -> bool:
    return opset > NEWEST_OPSETS.get(domain, opset)


def usable_importer(domain: str, name: str, opset: int) -> OnnxImporter | None:
    return None if is_too_new(domain, opset) else find_importer(domain, name, opset)


def _missing(custom: CustomCall, opset: int) -> str:
    if custom.domain in _BOUND_TO_A_MACHINE:
        return (
            f"an operator of {custom.domain}, whose layout is that of the machine for which ONNX Runtime optimised "
            "this file; use the original file"
        )
    return custom.gap(f"the operator (domain {custom.domain}, opset {opset})")


def unresolved(
    domain: str, name: str, opset: int, attributes: Mapping[str, Any], given: tuple[bool, ...], output_count: int
) -> Unresolved:
    facts = {"kind": KIND, "domain": domain, "operator": name, "opset": opset, "attributes": attributes}
    importer = usable_importer(domain, name, opset)
    custom, role = CustomCall(domain or "ai.onnx", name, functools.partial(dict, attributes)), None
    if importer and not domain:
        attributes = {key: attribute for key, attribute in attributes.items() if key not in _HINTS}
    gaps = importer.gaps(attributes) if importer else [_missing(custom, opset)]
    if importer and not gaps:
        extras = {"opset": opset, "output_count": output_count}
        if name == "QLinearSoftmax":  # it has an attribute of that name
            del extras["opset"]
        attributes = {**attributes, **{key: extras[key] for key in extras if key in importer.signature.parameters}}
        importer.check_call(given, attributes)
        role = role_of(domain, name, attributes)
    return Unresolved(name, importer or tuple, given, attributes, tuple(gaps), facts, role, custom)


def restore(facts: Mapping[str, Any], given: tuple[bool, ...], output_count: int) -> Unresolved:
    attributes = checked(facts["attributes"], dict)
    for name, attribute in attributes.items():
        if attribute is None or (isinstance(attribute, tuple) and len(set(map(type, attribute))) > 1):
            raise TypeError(f"the attribute {name!r} is not of one type")
    domain, name, opset = checked(facts["domain"], str), checked(facts["operator"], str), checked(facts["opset"], int)
    return unresolved(domain, name, opset, attributes, given, output_count)

"""A TensorFlow node, from a source file or a saved model, checked against its importer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkiln.formats.importer import checked
from tensorkiln.formats.tensorflow.table import importers
from tensorkiln.ops.roles import Role, Weighted
from tensorkiln.ops.unresolved import Unresolved

KIND = "tensorflow"
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), Weighted("stored", -2, -1)),
    **dict.fromkeys(("Gather", "GatherV2"), Weighted("stored", 0, -1, weights_at=0)),
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "MaxPool", "Pad"), "selects"),
    "PadV2": "pads",
}


def _role(name: str, attributes: Mapping[str, Any]) -> Role | None:
    if name in ("Conv2D", "Conv3D", "DepthwiseConv2dNative"):
        return Weighted("convolution", -1, -2, data_axis=1 if attributes.get("data_format", "")[:2] == "NC" else -1)
    if name in ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"):
        left, right = (
            attributes.get(key) for key in (("transpose_a", "transpose_b") if name == "MatMul" else ("adj_x", "adj_y"))
        )
        return Weighted("stored" if left else "product", *((-2, -1) if right else (-1, -2)))
    return _ROLES.get(name)


def refused(name: str, operand_count: int, *gaps: str) -> Unresolved:
    """It has no facts, since a program with a gap is never saved."""
    return Unresolved(name, tuple, (True,) * operand_count, {}, gaps)


def unresolved(name: str, attributes: Mapping[str, Any], operand_count: int, output_count: int) -> Unresolved:
    if not (importer := importers().get(name)):
        return refused(name, operand_count, "the operator")
    facts, given = {"kind": KIND, "operator": name, "attributes": attributes}, (True,) * operand_count
    if gaps := importer.gaps(attributes):
        return Unresolved(name, tuple, given, attributes, tuple(gaps), facts)
    if "output_count" in importer.signature.parameters:
        attributes = {**attributes, "output_count": output_count}
    importer.check_call(given, attributes)
    return Unresolved(name, importer, given, attributes, (), facts, _role(name, attributes))


def restore(facts: Mapping[str, Any], given: tuple[bool, ...], output_count: int) -> Unresolved:
    return unresolved(checked(facts["operator"], str), checked(facts["attributes"], dict), len(given), output_count)

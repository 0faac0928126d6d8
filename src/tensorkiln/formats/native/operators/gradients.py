"""Differentiation."""

from tensorkiln.formats.native.table import entry
from tensorkiln.ir.graph import Value
from tensorkiln.passes.differentiation import gradients_of_call
from tensorkiln.passes.specialise import Subgraph


@entry()
def gradient(*operands: Value, body: Subgraph) -> list[Value]:
    """Of the sum of the body's result, for each operand."""
    return gradients_of_call(body, operands, len(operands))

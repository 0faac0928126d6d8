"""The gradient of a part of the graph."""

from tensorkiln.formats.onnx.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.passes.differentiation import gradients_of_call
from tensorkiln.passes.specialise import Subgraph


@imports("Gradient", domain="ai.onnx.preview.training")
def gradient(*operands: Value, xs: tuple[str, ...], y: str, zs: tuple[str, ...] = (), body: Subgraph) -> list[Value]:
    """The reader makes the `body` of the nodes that lead from the tensors `xs` and `zs` to `y`."""
    return gradients_of_call(body, operands, len(xs))

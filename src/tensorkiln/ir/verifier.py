"""Checks the invariants that passes must keep."""

from collections.abc import Iterable

from tensorkiln.errors import Error
from tensorkiln.ir.graph import Graph, Node
from tensorkiln.ir.operator import Requirements
from tensorkiln.ir.symbols import Symbol, symbols_in
from tensorkiln.ir.types import TensorType, Type


class InvalidGraphError(Error):
    """A fault of the compiler, not of the model."""


def compatible(left: Type, right: Type) -> bool:
    """Sizes that a check makes equal may be spelled differently, so only constants are compared."""
    if not isinstance(left, TensorType) or not isinstance(right, TensorType):
        return left == right
    if left.dtype != right.dtype or left.rank != right.rank:
        return False
    pairs = zip(left.shape, right.shape, strict=True)
    return all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def verify(graph: Graph, outer_symbols: Iterable[Symbol] = ()) -> None:
    shapes = [value.type.shape for value in graph.inputs if isinstance(value.type, TensorType)]
    bound = {*outer_symbols, *symbols_in(size for shape in shapes for size in shape)}
    defined = set(graph.inputs)
    for node in [*graph, graph.end]:
        for value in node.inputs:
            _expect(value.constant is not None or value in defined, node, "uses {} before it is defined", value)
            _expect(node in value.users, node, "is not among the users of {}", value)
        if node is graph.end:
            break
        _expect(node.symbols_used() <= bound, node, "uses a size before it is bound")
        try:
            inferred = node.operator.infer([value.type for value in node.inputs], Requirements())
        except Error as error:
            raise InvalidGraphError(f"{node.operator.name} from {node.describe()}: {error}") from error
        _expect(len(inferred) == len(node.outputs), node, "has the wrong number of results")
        for type, value in zip(inferred, node.outputs, strict=True):
            _expect(compatible(type, value.type), node, "gives {}, not {}", type, value.type)
        defined.update(node.outputs)
        bound.update(node.operator.binds)
        for subgraph in node.operator.subgraphs:
            verify(subgraph, bound)


def _expect(condition: bool, node: Node, complaint: str, *shown: object) -> None:
    if not condition:
        raise InvalidGraphError(f"{node.operator.name} from {node.describe()} {complaint.format(*shown)}")

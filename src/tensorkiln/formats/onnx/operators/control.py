"""Branches and loops."""

from tensorkiln import compose
from tensorkiln.compose.control import Step
from tensorkiln.compose.specialise import Subgraph
from tensorkiln.formats.onnx.table import imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import LARGEST_EXTENT, Size
from tensorkiln.ir.types import BOOL, INT64


@imports("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    return compose.branch(compose.size(condition), then_branch, else_branch)


@imports("Loop")
def loop(limit: Value | None = None, condition: Value | None = None, *initial: Value, body: Subgraph) -> list[Value]:
    def step(index: Size, carried: list[Value]) -> Step:
        counter_rank, flag_rank = (len(port.shape or ()) for port in body.parameters[:2])
        counter, flag = compose.full((1,) * counter_rank, index, INT64), compose.full((1,) * flag_rank, True, BOOL)
        going, *results = body(counter, flag, *carried)
        return going, results[: len(initial)], results[len(initial) :]

    count = LARGEST_EXTENT if limit is None else compose.size(limit)
    return compose.loop(count if condition is None else count * compose.size(condition), initial, step)

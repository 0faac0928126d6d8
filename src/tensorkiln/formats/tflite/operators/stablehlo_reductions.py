"""StableHLO's reductions and sorting, whose subgraph says how two elements combine or compare."""

from typing import Literal

from tensorkiln import builder
from tensorkiln.builder.loops import Step
from tensorkiln.composites import indexing, selection, windows
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.operators.stablehlo import Integers, dilated, placed
from tensorkiln.formats.tflite.table import imports
from tensorkiln.ir import symbols
from tensorkiln.ir.graph import Value
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import BOOL, is_float
from tensorkiln.ops.reduction import Combiner
from tensorkiln.ops.unresolved import operator_of
from tensorkiln.ops.windows import Window
from tensorkiln.passes.specialise import Subgraph

_COMBINERS: dict[str, Combiner] = {
    "ADD": "add",
    "MUL": "multiply",
    "MULTIPLY": "multiply",
    "MINIMUM": "minimum",
    "MAXIMUM": "maximum",
    "ALL": "minimum",
    "ANY": "maximum",
    "LOGICAL_AND": "minimum",
    "LOGICAL_OR": "maximum",
}
_RISES = {"LT": True, "LESS": True, "GT": False, "GREATER": False}


def _sole_operator(body: Subgraph) -> tuple[str, list[int]]:
    """The name of the operator that gives a subgraph's one result from its parameters, and their positions."""
    graph = body.closure.graph
    node = graph.outputs[0].producer if len(graph.outputs) == 1 else None
    if node is None or not set(node.inputs) <= set(graph.inputs):
        return "", []
    options = operator_of(node).facts.get("options", {})
    name = str(options.get("comparison_direction", operator_of(node).name))
    if options.get("fused_activation_function", "NONE") != "NONE":
        return "", []
    name = name.removeprefix("STABLEHLO_").removeprefix("COMPARISON_DIRECTION_")
    if name in ("AND", "OR") and operator_of(node).facts["results"][0]["dtype"] == "bool":
        name = f"LOGICAL_{name}"
    return name, list(map(graph.inputs.index, node.inputs))


def combiner_of(body: Subgraph) -> Combiner | Literal["replace"] | None:
    graph, (name, operands) = body.closure.graph, _sole_operator(body)
    if len(graph.inputs) != 2:
        return None
    if list(graph.outputs) == graph.inputs[1:]:
        return "replace"
    return _COMBINERS.get(name) if sorted(operands) == [0, 1] else None


def _for_type(combiner: Combiner, x: Value) -> Combiner:
    return combiner if x.dtype != BOOL else "maximum" if combiner in ("add", "maximum") else "minimum"


@imports("STABLEHLO_REDUCE")
def reduce(*operands: Value, dimensions: Integers = (), body_subgraph: Subgraph) -> list[Value]:
    """The tensors are followed by a first value for each. An unknown body meets one slice after another."""
    tensors, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    if (combiner := combiner_of(body_subgraph)) and combiner != "replace":
        [x], [first] = tensors, initial
        combiner = _for_type(combiner, x)
        return [builder.elementwise(combiner, builder.reduce(combiner, x, dimensions, keep=False), first)]
    axes, shape = builder.axes_of(tensors[0], dimensions), tensors[0].shape
    rest = [axis for axis in range(len(shape)) if axis not in axes]
    count, kept = symbols.product(shape[axis] for axis in axes), tuple(shape[axis] for axis in rest)
    slices = [builder.reshape(builder.transpose(x, [*axes, *rest]), (count, *kept)) for x in tensors]

    def step(index: Size, carried: list[Value]) -> Step:
        results = body_subgraph(*carried, *(builder.pick(x, 0, index) for x in slices))
        return None, [builder.reshape(builder.expand(x, kept), kept) for x in results], []

    return builder.loop(count, [builder.full(kept, x) for x in initial], step)


def _reduced_windows(
    x: Value, initial: Value, combiner: Combiner, taps: Integers, strides: Integers, dilations: Integers
) -> Value:
    if not len(taps) == len(strides) == len(dilations) == x.rank or min(taps + strides + dilations, default=1) < 1:
        raise ModelError(f"windows of {taps} with strides {strides} and dilations {dilations} do not fit {x.type}")
    combiner, moving = _for_type(combiner, x), [axis for axis in range(x.rank) if (taps[axis], strides[axis]) != (1, 1)]
    own_taps, own_strides, own_dilations = (tuple(each[axis] for axis in moving) for each in (taps, strides, dilations))
    window = Window(own_taps, own_strides, own_dilations, (0,) * len(moving), (0,) * len(moving))
    still = [axis for axis in range(x.rank) if axis not in moving]
    order, outer = [*still[:1], *moving, *still[1:]], tuple(x.shape[axis] for axis in still[:1])
    spatial, inner = (tuple(x.shape[axis] for axis in axes) for axes in (moving, still[1:]))
    counts = tuple(symbols.maximum(count, 0) for count in window.positions(spatial))
    x = builder.reshape(builder.transpose(x, order), (symbols.product(outer), *spatial, symbols.product(inner)))
    if 0 in counts:
        x = builder.full((*outer, *counts, *inner), initial)
    elif moving and combiner in ("add", "maximum") and is_float(x.dtype):
        x = (windows.sum_pool if combiner == "add" else windows.max_pool)(x, window)
    elif moving:
        met = builder.gather(x, windows.tap_positions(window, spatial), 1)
        x = builder.reduce(combiner, met, range(1 + len(moving), 1 + 2 * len(moving)))
    result = placed(builder.reshape(x, (*outer, *counts, *inner)), order)
    return builder.elementwise(combiner, result, builder.reshape(initial, ()))


@imports("STABLEHLO_REDUCE_WINDOW")
def reduce_windows(
    x: Value,
    initial: Value,
    *,
    window_dimensions: Integers = (),
    window_strides: Integers = (),
    base_dilations: Integers = (),
    window_dilations: Integers = (),
    padding: Integers = (),
    body_subgraph: Subgraph,
) -> Value:
    if (combiner := combiner_of(body_subgraph)) is None or combiner == "replace":
        raise UnsupportedError("a reduction that is not a sum, a product, a minimum or a maximum")
    ones = (1,) * x.rank
    x = dilated(x, base_dilations or ones, padding or (0, 0) * x.rank, initial)
    return _reduced_windows(x, initial, combiner, window_dimensions, window_strides or ones, window_dilations or ones)


@imports("REDUCE_WINDOW")
def reduce_unpadded_windows(
    x: Value,
    initial: Value,
    taps: Value,
    strides: Value,
    dilations: Value,
    *,
    reduce_function: Literal["ADD", "MUL", "MINIMUM", "MAXIMUM", "ALL", "ANY"],
) -> Value:
    return _reduced_windows(x, initial, _COMBINERS[reduce_function], *map(builder.fixed, (taps, strides, dilations)))


@imports("STABLEHLO_SORT", ignores=("is_stable",))
def sort(*tensors: Value, dimension: int = 0, comparator_subgraph: Subgraph) -> list[Value]:
    """The comparator takes two elements of each tensor."""
    name, operands = _sole_operator(comparator_subgraph)
    if name not in _RISES or len(operands) != 2 or operands[0] ^ operands[1] != 1:
        raise UnsupportedError("an order that is not one comparison of two elements of one tensor")
    keys, rises = tensors[operands[0] // 2], _RISES[name] == (operands[0] < operands[1])
    _, order = selection.top_k(keys, keys.shape[dimension], dimension, largest=not rises)
    return [builder.gather(x, indexing.element_positions(x, order, dimension)) for x in tensors]

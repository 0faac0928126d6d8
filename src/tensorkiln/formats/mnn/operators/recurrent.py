"""Recurrent layers, as ONNX's become: sequences are [time, batch, inputs], and states have directions."""

from collections.abc import Callable, Sequence

from tensorkiln import builder
from tensorkiln.composites import recurrent
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.mnn.table import imports
from tensorkiln.ir.graph import Value

_GRU_WEIGHTS = 5  # for each direction


def _layer(
    directions: Sequence[tuple[recurrent.Cell, Value]], initial: Sequence[Value | None], units: int
) -> list[Value]:
    """Each direction has its cell and its projected input. The second runs backwards."""
    outputs, states = [], []
    for state in filter(None, initial):
        builder.active().equal(state.shape[0], len(directions), "the directions of a state and of the weights")
    for at, (cell, projected) in enumerate(directions):
        first = [builder.pick(x, 0, at) if x else builder.full((projected.shape[1], units), 0.0) for x in initial]
        output, last = recurrent.run_cell(cell, projected, first, reverse=at == 1)
        outputs.append(output)
        states.append(last)
    return [builder.stack(outputs, 1), *(builder.stack(each, 0) for each in zip(*states, strict=True))]


def _directions(
    cell: Callable[[Value], recurrent.Cell], x: Value, weights: Value, recurrence: Value, bias: Value
) -> list[tuple[recurrent.Cell, Value]]:
    def matrix(stacked: Value, at: int) -> Value:
        return builder.transpose(builder.pick(stacked, 0, at), (1, 0))

    if (count := builder.fixed(weights.shape[0])[0]) not in (1, 2):
        raise UnsupportedError(f"{count} directions")
    bias = builder.reshape(bias, (count, -1))
    builder.active().equal(recurrence.shape[0], count, "the directions of the weights")
    return [
        (cell(matrix(recurrence, at)), recurrent.affine(x, matrix(weights, at), builder.pick(bias, 0, at)))
        for at in range(count)
    ]


@imports("LSTM")
def lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value,
    hidden: Value | None = None,
    memory: Value | None = None,
    *,
    output_count: int,
) -> list[Value]:
    return _layer(_directions(recurrent.LstmCell, x, weights, recurrence, bias), [hidden, memory], output_count)


@imports("RNN")
def rnn(
    x: Value, weights: Value, recurrence: Value, bias: Value, hidden: Value | None = None, *, output_count: int
) -> list[Value]:
    return _layer(_directions(recurrent.PlainCell, x, weights, recurrence, bias), [hidden], output_count)


@imports("RNNSequenceGRU")
def gru(
    x: Value, *operands: Value, is_bidirectional: bool, linear_before_reset: bool, keep_all_outputs: bool
) -> list[Value]:
    """A direction has the gates' weights and bias, the candidate's, and a recurrent bias.

    The weights' rows are those for the input, and then those for the state.
    """
    count, directions = 1 + is_bidirectional, list[tuple[recurrent.Cell, Value]]()
    if len(operands) - count * _GRU_WEIGHTS not in (0, 1):
        raise UnsupportedError("weights that are not its inputs")
    for at in range(count):
        gates, gate_bias, candidate, candidate_bias, recurrent_bias = operands[at * _GRU_WEIGHTS :][:_GRU_WEIGHTS]
        [units] = builder.fixed(candidate.shape[1])
        weights, recurrence = builder.split(builder.concat([gates, candidate], 1), 0, (x.shape[2], units))
        early, late = builder.split(builder.reshape(recurrent_bias, (-1,)), 0, (2 * units, units))
        gate_bias, candidate_bias = (builder.reshape(y, (-1,)) for y in (gate_bias, candidate_bias))
        bias = builder.concat([gate_bias + early, candidate_bias if linear_before_reset else candidate_bias + late], 0)
        directions.append(
            (recurrent.GruCell(recurrence, linear_before_reset, late), recurrent.affine(x, weights, bias))
        )
    outputs, last = _layer(directions, operands[count * _GRU_WEIGHTS :] or [None], units)
    return [outputs, last] if keep_all_outputs else [builder.unsqueeze(last, 0), last]

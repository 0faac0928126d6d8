"""The operators that ONNX Runtime's dynamic quantiser writes: integer weights, and float results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tensorkiln import builder
from tensorkiln.composites.quantization import integer_matmul, quantize_dynamically
from tensorkiln.composites.recurrent import Cell
from tensorkiln.errors import ModelError
from tensorkiln.formats.onnx.operators import microsoft_attention
from tensorkiln.formats.onnx.operators.microsoft_fused import embed_layer_normalization
from tensorkiln.formats.onnx.operators.microsoft_quantized import real
from tensorkiln.formats.onnx.operators.recurrent import Options, Recurrence, lstm_cells
from tensorkiln.formats.onnx.table import MICROSOFT, imports
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import FLOAT32


@imports("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    steps = builder.cast(integer_matmul(a, b, a_zero_point, b_zero_point), FLOAT32)
    a_step, b_step = (builder.reshape(x, ()) if x.tensor.count == 1 else x for x in (a_scale, b_scale))
    result = steps * (builder.widened(a_step) * builder.widened(b_step))
    return builder.narrowed(result if bias is None else result + builder.widened(bias), a_scale.dtype)


@imports("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero_point = quantize_dynamically(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


def _coarsened(x: Value) -> Value:
    return builder.dequantize(*quantize_dynamically(x))


@dataclass(frozen=True)
class _CoarseCell:
    """Recalls its hidden state in 256 steps."""

    cell: Cell

    def __call__(self, projected: Value, states: Sequence[Value]) -> list[Value]:
        return self.cell(projected, [_coarsened(states[0]), *states[1:]])


@imports("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    weights_scale: Value,
    weights_zero_point: Value,
    recurrence_scale: Value,
    recurrence_zero_point: Value,
    *,
    options: Options,
    input_forget: Literal[0, 1] = 0,
) -> list[Value]:
    """The weights are LSTM's, transposed, with a scale for each direction or for each of its columns."""

    def restored(codes: Value, *parameters: Value) -> Value:
        aligned = (builder.reshape(parameter, (codes.shape[0], 1, -1)) for parameter in parameters)
        return builder.transpose(builder.dequantize(codes, *aligned), (0, 2, 1))

    weights = restored(weights, weights_scale, weights_zero_point)
    recurrence = restored(recurrence, recurrence_scale, recurrence_zero_point)
    layer = Recurrence(4, weights, recurrence, bias, options)
    cells = [(_CoarseCell(cell), summed) for cell, summed in lstm_cells(layer, peepholes, input_forget)]
    return layer.run(_coarsened(x), cells, lengths, [initial_h, initial_c], 0)


@imports("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero_point: Value | None = None,
    weights_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    options: microsoft_attention.Options,
    do_rotary: Literal[0, 1] = 0,
    past_present_share_buffer: Literal[0] = 0,
    output_count: int,
) -> list[Value]:
    zero_point = weights_zero_point or builder.tensor(0, weights.dtype)
    data = real(x, builder.widened(x_scale), x_zero_point)
    weights = builder.dequantize(weights, builder.widened(weights_scale), zero_point)
    results = microsoft_attention.attention(
        data, weights, bias, mask, past, options=options, do_rotary=do_rotary, output_count=output_count
    )
    return [builder.narrowed(result, bias.dtype) for result in results]


@imports("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    words_scale: Value,
    positions_scale: Value,
    segments_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    words_zero_point: Value,
    positions_zero_point: Value,
    segments_zero_point: Value | None,
    gamma_zero_point: Value,
    beta_zero_point: Value,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    if segments and not segments_scale:
        raise ModelError("the segments' embedding has no scale")
    rows = real(builder.gather(words, builder.reshape(input_ids, (-1,))), words_scale, words_zero_point)
    return embed_layer_normalization(
        builder.reshape(builder.iota(input_ids.tensor.count), input_ids.shape),
        segment_ids,
        rows,  # the vocabulary stays in bytes: only the rows in use become floats
        real(positions, positions_scale, positions_zero_point),
        segments and segments_scale and real(segments, segments_scale, segments_zero_point),
        real(gamma, gamma_scale, gamma_zero_point),
        real(beta, beta_scale, beta_zero_point),
        mask,
        epsilon=epsilon,
    )[:2]

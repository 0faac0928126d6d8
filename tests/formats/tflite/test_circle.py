import numpy as np
import pytest
from support.paths import DATA
from support.tflite_models import (
    Operator,
    Subgraph,
    Tensor,
    assert_gives,
    assert_like_onert,
    floats,
    integers,
    make_model,
    result,
    schema,
    single_operator,
)

import tensorkiln


def operator(name, *inputs, shape=None, **options):
    shape = np.shape(inputs[0]) if shape is None else shape
    return single_operator(name, *inputs, outputs=result(shape=shape), is_circle=True, **options)


@pytest.mark.parametrize(
    ("shape", "axes", "parameters"),
    [((2, 4, 5, 3), (1, 2), (3,)), ((2, 4, 5, 3), (1, 2), (1,)), ((2, 3, 5), 2, (3, 1))],
)
def test_instance_norm(shape, axes, parameters):
    x, gamma, beta = floats(*shape), floats(*parameters), floats(*parameters, seed=1)
    expected = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.01) * gamma + beta
    options = schema("InstanceNormOptions", epsilon=0.01, fused_activation_function="RELU")
    assert_gives(*operator("INSTANCE_NORM", x, gamma.ravel(), beta.ravel(), options=options), [expected.clip(0)])


@pytest.mark.parametrize("shape", [(2, 3, 8), (1, 2, 3, 8)])
def test_rms_norm(shape):
    assert_like_onert(*operator("RMS_NORM", floats(*shape), floats(8), options=schema("RmsNormOptions", epsilon=0.01)))


def test_rope():
    x, sines, cosines = floats(1, 3, 1, 8), floats(1, 1, 1, 8), floats(1, 1, 1, 8, seed=1)
    assert_like_onert(*operator("ROPE", x, sines, cosines, fed=3, options=schema("RoPEOptions")))
    with pytest.raises(tensorkiln.UnsupportedError, match="GPT_J"):
        tensorkiln.load(operator("ROPE", x, sines, cosines, options=schema("RoPEOptions", mode="GPT_J"))[0])


@pytest.mark.parametrize("sequences", [False, True])
def test_gru(sequences):
    x, weights, recurrence, initial = floats(5, 2, 3), floats(12, 3), floats(12, 4), floats(2, 4)
    bias, recurrence_bias = (floats(12), floats(12, seed=1)) if sequences else (None, None)
    states = [initial]
    for row in x:
        given = np.split(row @ weights.T + (bias if sequences else 0), 3, 1)
        recalled = np.split(states[-1] @ recurrence.T + (recurrence_bias if sequences else 0), 3, 1)
        update, reset = (1 / (1 + np.exp(-given[gate] - recalled[gate])) for gate in (0, 1))
        states.append(update * states[-1] + (1 - update) * np.tanh(given[2] + reset * recalled[2]))
    options = schema("GRUOptions", return_sequences=sequences)
    model = operator("GRU", x, weights, bias, recurrence, recurrence_bias, initial, options=options)
    assert_gives(*model, [np.stack(states[1 if sequences else -1 :])])


@pytest.mark.parametrize(("type_name", "lowest", "zero_point"), [("INT4", -8, 0), ("UINT4", 0, 8)])
def test_weights_of_four_bits(type_name, lowest, zero_point):
    codes, scales, x = np.arange(35).reshape(5, 7) * 3 % 16 + lowest, np.abs(floats(5)), floats(2, 7)
    nibbles = np.uint8(np.append(codes, 0) & 15)
    data = (nibbles[::2] | nibbles[1::2] << 4).tobytes()
    weights = Tensor(None, scales, zero_point, dtype=type_name, shape=codes.shape, data=data)
    model = operator("FULLY_CONNECTED", x, weights, None, options=schema("FullyConnectedOptions"))
    assert_gives(*model, [x @ np.float32((codes - zero_point) * scales[:, None]).T])


def ggml(name, rows, columns):
    """A tensor in blocks of 32, and the numbers that it stands for."""
    count = rows * columns // 32
    scale, second = (floats(count, 1, seed=seed).astype(np.float16) for seed in (0, 1))
    stored = integers(np.uint8, count, 16 if "Q4" in name else 32)
    levels = np.hstack([stored & 15, stored >> 4]) if "Q4" in name else stored.view(np.int8)
    numbers = (np.float32(levels) - 8 * (name == "Q4_0")) * scale + (second if name == "Q4_1" else 0)
    headers = [scale, second] if name.endswith("1") else [scale]
    data = np.hstack([*(header.view(np.uint8) for header in headers), stored]).tobytes()
    return Tensor(dtype=f"GGML_{name}", shape=(rows, columns), data=data), numbers.reshape(rows, columns)


def rounded(x):
    """To bytes, in blocks of 32."""
    steps = np.abs(blocks := x.reshape(-1, 32)).max(1, keepdims=True) / 127
    return (np.rint(blocks / steps) * steps).reshape(x.shape)


@pytest.mark.parametrize(("name", "rows"), [("Q4_0", 20000), ("Q4_1", 5), ("Q8_0", 5), ("Q8_1", 5)])
def test_ggml_weights(name, rows):
    (weights, numbers), x = ggml(name, rows, 64), floats(2, 64)
    model = operator("FULLY_CONNECTED", x, weights, None, options=schema("FullyConnectedOptions"))
    assert_gives(*model, [rounded(x) @ numbers.T])


@pytest.mark.parametrize("name", ["Q4_1", "Q8_0"])
def test_ggml_tables(name):
    (table, numbers), rows = ggml(name, 6, 64), np.int32([4, 0, 5])
    for axis in (0, -1):
        model = operator("GATHER", table, rows, fed=[1], options=schema("GatherOptions", axis=axis))
        assert_gives(*model, [numbers.take(rows, axis)], 0)
    assert_gives(*operator("EMBEDDING_LOOKUP", rows, table), [numbers[rows]], 0)


def test_ggml_constants_are_floats_elsewhere():
    (constant, numbers), x, total = ggml("Q4_0", 2, 64), Tensor(floats(2, 64)), result()
    subgraph = Subgraph([Operator("ADD", [x, constant], [total], schema("AddOptions"))], [x], [total, constant])
    assert_gives(*make_model(subgraph, is_circle=True), [floats(2, 64) + numbers, numbers])


def test_ggml_weights_are_saved_packed(tmp_path):
    (weights, numbers), x = ggml("Q4_0", 1000, 64), floats(2, 64)
    model, feeds = operator("FULLY_CONNECTED", x, weights, None, options=schema("FullyConnectedOptions"))
    tensorkiln.load(model, backend="reference").save(path := tmp_path / "model.kiln")
    assert path.stat().st_size < numbers.size
    assert_gives(path.read_bytes(), feeds, [rounded(x) @ numbers.T])


def test_ggml_weights_that_were_saved_decoded_still_open():
    numbers, x, rows = ggml("Q4_0", 6, 64)[1], floats(2, 64), np.int32([4, 0, 5])
    data = (DATA / "version1_ggml.kiln").read_bytes()
    names = [port.name for port in tensorkiln.load(data, backend="reference").inputs]
    assert_gives(data, dict(zip(names, (x, rows), strict=True)), [x @ numbers.T, numbers[rows], numbers[rows]])


def test_ggml_weights_are_like_onert():
    """onert rounds the scales of the product's other operand to 16 bits."""
    weights, _ = ggml("Q4_0", 6, 64)
    rows = np.int32([4, 0, 5])
    assert_like_onert(*operator("GATHER", weights, rows, fed=[1], shape=(3, 64), options=schema("GatherOptions")))
    options = schema("FullyConnectedOptions")
    assert_like_onert(*operator("FULLY_CONNECTED", floats(1, 64), weights, None, shape=(1, 6), options=options), 0.002)


def test_a_ggml_buffer_of_the_wrong_size():
    weights, _ = ggml("Q4_0", 2, 64)
    weights.data = weights.data[:-1]
    with pytest.raises(tensorkiln.ModelError, match="bytes"):
        tensorkiln.load(operator("FULLY_CONNECTED", floats(1, 64), weights, options=schema("FullyConnectedOptions"))[0])

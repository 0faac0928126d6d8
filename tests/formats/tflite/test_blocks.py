"""Weights that are quantised in blocks, and Circle's MX types."""

import flatbuffers
import ml_dtypes
import numpy as np
import pytest
from support.onnx_models import assert_saved_gives
from support.peers import litert
from support.tflite_models import (
    Operator,
    Subgraph,
    Tensor,
    floats,
    integers,
    make_model,
    model_object,
    pack,
    result,
    schema,
    single_operator,
)

import tensorkiln

BITS = {"INT4": 4, "UINT4": 4, "INT8": 8}


def _with_block_shape(model, block_shape):
    schema_py_generated = pytest.importorskip("ai_edge_litert.schema_py_generated")
    unpacked, builder = schema_py_generated.ModelT.InitFromPackedBuf(model, 0), flatbuffers.Builder()
    for tensor in unpacked.subgraphs[0].tensors:
        if tensor.quantization:
            tensor.quantization.details.blockShape = block_shape
    builder.Finish(unpacked.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def blockwise(name, x, type_name="INT4", block=(1, 32), *, has_zeros=False, is_circle=False, options=None, **fields):
    """(model, feeds, the real weights). The weights, of 8 by 64, are the second operand but for GATHER."""
    codes = integers(np.int8, 8, 64) >> (8 - BITS[type_name]) & (15 if type_name == "UINT4" else -1)
    counts = [-(-size // each) for size, each in zip(codes.shape, block, strict=True)]
    scales, zeros = np.float16(abs(floats(*counts))), integers(np.int32, *counts, within=3 * has_zeros)
    nibbles = np.uint8(codes.ravel() & 15)
    data = codes.tobytes() if type_name == "INT8" else (nibbles[::2] | nibbles[1::2] << 4).tobytes()
    weights, fed, output = Tensor(dtype=type_name, shape=codes.shape, data=data, name="weights"), Tensor(x), result()
    operands = {"GATHER": [weights, fed], "FULLY_CONNECTED": [fed, weights, None]}.get(name, [fed, weights])
    model = model_object(
        Subgraph([Operator(name, operands, [output], options, (Tensor(scales), Tensor(zeros)))], [fed], [output])
    )
    [operator], tensors = model.subgraphs[0].operators, model.subgraphs[0].tensors
    places, operator.intermediates = operator.intermediates, None
    details = {"scales": places[0], "zero_points": places[1] if has_zeros else -1, "block_size": block[1]} | fields
    parameters = schema(
        "QuantizationParameters", details_type=2 + is_circle, details=schema("BlockwiseQuantization", **details)
    )
    next(each for each in tensors if each.name == "weights").quantization = parameters
    scales, zeros = (each.repeat(block[0], 0).repeat(block[1], 1)[:8, :64] for each in (scales, zeros))
    return pack(model, is_circle=is_circle), {"input0": x}, np.float32(codes - zeros) * scales


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"zero_points": 0},
        {"is_circle": True},
        {"type_name": "UINT4", "has_zeros": True, "is_circle": True},
        {"type_name": "INT8", "block": (1, 8), "has_zeros": True},
        {"block": (1, 24)},
    ],
)
def test_products_and_embeddings(form):
    x, rows = floats(3, 64), np.int32([7, 0, 7])
    *model, weights = blockwise("FULLY_CONNECTED", x, options=schema("FullyConnectedOptions"), **form)
    assert_saved_gives(*model, [x @ weights.T], compiled=not form)
    for name in ("EMBEDDING_LOOKUP", "GATHER"):
        assert_saved_gives(*blockwise(name, rows, **form)[:2], [weights[rows]], 0)
    assert_saved_gives(*blockwise("ADD", x[:1], **form)[:2], [x[:1] + weights])


def test_embeddings_are_litert_s():
    model, feeds, _ = blockwise("EMBEDDING_LOOKUP", np.int32([7, 0, 7]))
    assert_saved_gives(model, feeds, litert(model)(feeds))


def test_blocks_across_rows():
    model, feeds, weights = blockwise("GATHER", np.int32([5, 2]), block=(4, 16))
    assert_saved_gives(_with_block_shape(model, [4, 16]), feeds, [weights[[5, 2]]])


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"block_size": 16}, "16 scales for 32 blocks"), ({"block_size": 0}, "do not fit"), ({"scales": 99}, "tensor 99")],
)
def test_blocks_that_do_not_fit(fields, message):
    with pytest.raises(tensorkiln.ModelError, match=message):
        tensorkiln.load(blockwise("GATHER", np.int32([0]), **fields)[0])


@pytest.mark.parametrize(("type_name", "axis"), [("MXFP4", -1), ("MXINT8", -2)])
def test_microscaled_activations(type_name, axis):
    x = floats(40, 40) * np.exp2(integers(np.int8, 40, 1, within=9), dtype=np.float32)
    x[3], parts = 0, []
    for block in np.split(x, [32], axis):
        scale = np.exp2(np.floor(np.log2(abs(block).max(axis, keepdims=True).clip(1e-30))) - (2 if axis == -1 else 6))
        levels = (
            (block / scale).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
            if axis == -1
            else np.rint(block / scale).clip(-127, 127)
        )
        parts.append(levels.astype(np.float32) * scale)
    parameters = schema("QuantizationParameters", details_type=2, details=schema("MXQuantization", axis=axis))
    fed, stored, output = (
        Tensor(x),
        Tensor(dtype=type_name, shape=x.shape, fields={"quantization": parameters}),
        result(),
    )
    steps = [Operator("QUANTIZE", [fed], [stored]), Operator("DEQUANTIZE", [stored], [output])]
    assert_saved_gives(*make_model(Subgraph(steps, [fed], [output]), is_circle=True), [np.concatenate(parts, axis)], 0)


@pytest.mark.parametrize(
    ("name", "operand", "message"),
    [
        ("ADD", Tensor(dtype="MXINT8", shape=(32,), data=bytes(32)), "stored tensors of the type MXINT8"),
        ("BCQ_GATHER", np.int32([1]), "without its BCQ option"),
    ],
)
def test_what_circle_does_not_define(name, operand, message):
    with pytest.raises(tensorkiln.UnsupportedError, match=message):
        tensorkiln.load(single_operator(name, floats(32), operand, is_circle=True)[0])

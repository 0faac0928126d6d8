"""Writes TensorFlow graphs without TensorFlow."""

import io
import struct
import wave
from typing import NamedTuple

import numpy as np

_TYPES = {"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "object": 7, "complex64": 8}
_TYPES |= {"int64": 9, "bool": 10, "float16": 19, "resource": 20, "variant": 21, "uint64": 23}


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def field(number, content):
    if isinstance(content, float):
        return _varint(number << 3 | 5) + struct.pack("<f", content)
    if isinstance(content, int):
        return _varint(number << 3) + _varint(content)
    content = content.encode(errors="surrogateescape") if isinstance(content, str) else bytes(content)
    return _varint(number << 3 | 2) + _varint(len(content)) + content


class Encoded(NamedTuple):
    """An attribute's value, as one field."""

    number: int
    content: bytes | int


def dtype(name):
    return Encoded(6, _TYPES[name])


def shape(*sizes):
    return Encoded(7, b"".join(field(2, field(1, size)) for size in sizes))


def named_function(name):
    return Encoded(10, field(1, name))


def tensor(type_name, sizes, elements):
    """`elements` are its further fields."""
    return Encoded(8, field(1, _TYPES[type_name]) + field(2, shape(*sizes).content) + elements)


def attribute(content):
    """Bytes are one that is encoded already."""
    match content:
        case bytes() | memoryview():
            return content
        case Encoded():
            return field(*content)
        case np.ndarray():
            return attribute(tensor(content.dtype.name, content.shape, field(4, content.tobytes())))
        case list() | tuple():
            return field(1, b"".join(map(attribute, content)))
    return field({str: 2, int: 3, float: 4, bool: 5}[type(content)], content)


def node(name, operator, /, *inputs, **attributes):
    entries = (field(5, field(1, key) + field(2, attribute(content))) for key, content in attributes.items())
    return b"".join([field(1, name), field(2, operator), *(field(3, x) for x in inputs), *entries])


def constant(name, content, type_name="float32"):
    return node(name, "Const", value=np.asarray(content, type_name), dtype=dtype(type_name))


def placeholder(name, *sizes, type_name="float32"):
    return node(name, "Placeholder", dtype=dtype(type_name), shape=shape(*sizes))


def function(name, parameters, results, *nodes):
    """`results` maps each one's name to its tensor."""
    sides = ((2, parameters), (3, results))
    signature = field(1, name) + b"".join(field(side, field(1, x)) for side, names in sides for x in names)
    returned = (field(4, field(1, key) + field(2, x)) for key, x in results.items())
    return b"".join([field(1, signature), *(field(3, each) for each in nodes), *returned])


def graph(*nodes, functions=(), version=1000):
    library = b"".join(field(1, each) for each in functions)
    return b"".join([*(field(1, each) for each in nodes), field(2, library), field(4, field(1, version))])


def wav_file(samples, rate=8000, width=2):
    with io.BytesIO() as file:
        with wave.open(file, "wb") as writer:
            writer.setparams((samples.shape[1], width, rate, 0, "NONE", ""))
            writer.writeframes(samples.astype("<i2").tobytes())
        return file.getvalue()


def floats(*sizes):
    return np.random.default_rng(sum(sizes)).normal(size=sizes).astype(np.float32)


WEIGHTS = floats(3, 3)


def convolutional():
    ones = [1, 1, 1, 1]
    nodes = [
        placeholder("x", -1, 6, 6, 3),
        constant("filter", floats(3, 3, 3, 8)),
        node("conv", "Conv2D", "x", "filter", strides=ones, padding="SAME", T=dtype("float32"), use_cudnn_on_gpu=True),
        constant("moments", abs(floats(8)) + 1),
        node("norm", "FusedBatchNormV3", "conv", *["moments"] * 4, is_training=False, epsilon=0.5),
        node("relu", "Relu6", "norm"),
        constant("depthwise/filter", floats(2, 2, 8, 2)),
        node("depthwise", "DepthwiseConv2dNative", "relu", "depthwise/filter", strides=[1, 2, 2, 1], padding="VALID"),
        node("pool", "MaxPool", "depthwise", ksize=[1, 2, 2, 1], strides=ones, padding="VALID", data_format="NHWC"),
        constant("size", [3, 3], "int32"),
        node("resized", "ResizeBilinear", "pool", "size", half_pixel_centers=True),
        constant("axes", [1, 2], "int32"),
        node("mean", "Mean", "resized", "axes", keep_dims=False),
        constant("weights", floats(5, 16)),
        node("logits", "MatMul", "mean", "weights", transpose_b=True),
        constant("k", 2, "int32"),
        node("best", "TopKV2", "logits", "k"),
    ]
    return graph(*nodes), {"x": floats(2, 6, 6, 3)}


def _loop_variable(name, first, following):
    return [
        node(f"{name}/enter", "Enter", first, frame_name="loop"),
        node(f"{name}/merge", "Merge", f"{name}/enter", f"{name}/next"),
        node(f"{name}/switch", "Switch", f"{name}/merge", "goes_on"),
        node(name, "Identity", f"{name}/switch:1"),
        node(f"{name}/next", "NextIteration", following),
        node(f"{name}/exit", "Exit", f"{name}/switch"),
    ]


def _counting():
    return [
        placeholder("x", -1, 3),
        placeholder("n", type_name="int32"),
        constant("zero", 0, "int32"),
        constant("w", WEIGHTS),
    ]


def cyclic():
    """`states` stacks `y` after each of `n` turns: `y @ WEIGHTS` in the first, and `tanh(y)` in the others."""
    nodes = [
        *_counting(),
        node("array", "TensorArrayV3", "n", dtype=dtype("float32")),
        *(node(f"in/{x}", "Enter", x, frame_name="loop", is_constant=True) for x in ("n", "w", "array")),
        *_loop_variable("i", "zero", "counted"),
        *_loop_variable("y", "x", "changed"),
        *_loop_variable("flow", "array:1", "written"),
        node("less", "Less", "i/merge", "in/n"),
        node("goes_on", "LoopCond", "less"),
        node("one", "Const", "^i", value=np.array(1, np.int32)),
        node("counted", "AddV2", "i", "one"),
        node("is_first", "Less", "i", "one"),
        *(node(f"if/{x}", "Switch", x, "is_first") for x in ("y", "in/w")),
        node("product", "MatMul", "if/y:1", "if/in/w:1"),
        node("tanh", "Tanh", "if/y"),
        node("changed", "Merge", "product", "tanh"),
        node("written", "TensorArrayWriteV3", "in/array", "i", "changed", "flow"),
        constant("step", 1, "int32"),
        node("all", "Range", "zero", "n", "step"),
        node("states", "TensorArrayGatherV3", "array", "all", "flow/exit"),
    ]
    return graph(*nodes), {"x": floats(2, 3), "n": np.array(3, np.int32)}


def functional():
    """What `cyclic` computes, in functions."""
    variables = ("i", "y", "list", "n", "w")
    test = function("test", variables, {"goes_on": "less:z:0"}, node("less", "Less", "i", "n"))
    first = function("first", ("y", "w"), {"z": "product:product:0"}, node("product", "MatMul", "y", "w"))
    pair = function("pair", ("y",), {"same": "y", "tanh": "tanh:y:0"}, node("tanh", "Tanh", "y"))
    later = function("later", ("y", "w"), {"z": "call:tanh:0"}, node("call", "pair", "y"))
    turn = function(
        "turn",
        variables,
        dict(zip(variables, ("counted:z:0", "changed:output:0", "written:output_handle:0", "n", "w"), strict=True)),
        constant("one", 1, "int32"),
        node("counted", "AddV2", "i", "one:output:0"),
        node("changed", "If", "i", "y", "w", then_branch=named_function("later"), else_branch=named_function("first")),
        node("written", "TensorListSetItem", "list", "i", "changed:output:0"),
    )
    nodes = [
        *_counting(),
        constant("unknown", -1, "int32"),
        node("list", "TensorListReserve", "unknown", "n", element_dtype=dtype("float32")),
        node("loop", "While", "zero", "x", "list", "n", "w", cond=named_function("test"), body=named_function("turn")),
        node("states", "TensorListStack", "loop:2", "unknown"),
    ]
    return graph(*nodes, functions=(test, first, pair, later, turn)), cyclic()[1]


def listening():
    nodes = [
        placeholder("wav", type_name="object"),
        node("sound", "DecodeWav", "wav", desired_channels=1, desired_samples=200),
        node("power", "AudioSpectrogram", "sound", window_size=60, stride=40, magnitude_squared=True),
        node("mfcc", "Mfcc", "power", "sound:1", filterbank_channel_count=6, dct_coefficient_count=4),
        constant("weights", floats(4, 3)),
        node("logits", "BatchMatMulV2", "mfcc", "weights"),
        node("rounded", "FakeQuantWithMinMaxArgs", "logits", min=-20.0, max=30.0),
    ]
    return graph(*nodes), {"wav": np.array(wav_file(floats(180, 2) * 3000), object)}


MAKERS = (convolutional, cyclic, functional, listening)

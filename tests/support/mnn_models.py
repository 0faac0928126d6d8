"""Writes MNN files, from tables that are dicts with the field names of the declared schema."""

import flatbuffers
import numpy as np

from tensorkiln.formats.mnn.flatbuffer import Unpacker, enumeration, fields
from tensorkiln.formats.mnn.schema import ENUMERATIONS, WIDE_ENUMERATIONS

_SCALARS = {"b1": "Bool", "i1": "Int8", "u1": "Uint8", "i4": "Int32", "u4": "Uint32", "f4": "Float32"}
_DTYPES = {"float32": "FLOAT", "int32": "INT32", "uint8": "UINT8", "int8": "INT8", "float16": "HALF"}


def _code(name, member):
    codes = {known: code for code, known in enumeration(name).items()}
    return codes[member] if member in codes else int(member.removeprefix("number "))


def _object(builder, content, type):
    if type == "str":
        return builder.CreateString(content)
    if not type.startswith("["):
        return _table(builder, content, type)
    if type[2].isdigit():
        return builder.CreateNumpyVector(np.asarray(content, type[1:-1]).ravel())
    items = [_object(builder, item, type[1:-1]) for item in content]
    builder.StartVector(4, len(items), 4)
    for item in reversed(items):
        builder.PrependUOffsetTRelative(item)
    return builder.EndVector()


def _table(builder, table, kind):
    slots = []
    for at, field in enumerate(fields(kind)):
        if not field or (content := table.get(field.name)) is None:
            continue
        type = enumeration("union")[table["kind"]] if field.type == "union" else field.type
        if type in _SCALARS:
            slots.append((_SCALARS[type], at, content))
        elif type in ENUMERATIONS:
            slots.append(("Int32" if type in WIDE_ENUMERATIONS else "Int8", at, _code(type, content)))
        elif isinstance(content, dict) or len(content):
            slots.append(("UOffsetTRelative", at, _object(builder, content, type)))
    builder.StartObject(len(fields(kind)))
    for type, at, content in slots:
        getattr(builder, f"Prepend{type}Slot")(at, content, 0 if type == "UOffsetTRelative" else None)
    return builder.EndObject()


def pack(net):
    builder = flatbuffers.Builder()
    builder.Finish(_table(builder, net, "Net"))
    return bytes(builder.Output())


def unpack(data):
    """With lists for tuples."""

    def plain(item):
        if isinstance(item, dict):
            return {name: plain(each) for name, each in item.items()}
        return list(map(plain, item)) if isinstance(item, tuple) else item

    return plain(Unpacker(memoryview(data)).root())


def blob(array, layout="NCHW"):
    array = np.asarray(
        array, {"f": "f4", "i": "i4"}[np.asarray(array).dtype.kind] if not hasattr(array, "dtype") else None
    )
    content = {"uint8": array.ravel().view("u1")} if array.dtype == "f2" else {array.dtype.name: array.ravel()}
    return {"dims": array.shape, "dtype": _DTYPES[array.dtype.name], "layout": layout, **content}


class Net:
    """A graph or a subgraph. Tensors are their indices."""

    def __init__(self, source="ONNX"):
        self.source, self.nodes, self.names, self.descriptions, self.subgraphs, self.feeds = source, [], [], [], [], {}

    def add(self, operator, inputs=(), table="NONE", /, *, count=1, names=(), **parameters):
        """Inputs that are not indices become constants."""
        inputs = [x if isinstance(x, int) else self.constant(x) for x in inputs]
        outputs = list(range(len(self.names), len(self.names) + count))
        self.names += names or [f"t{index}" for index in outputs]
        node = {"type": operator, "inputs": inputs, "outputs": outputs, "name": self.names[-1]}
        node |= {"kind": _code("union", table), "parameters": None if table == "NONE" else parameters}
        self.nodes.append(node | {"layout": "NHWC" if self.source in ("TENSORFLOW", "TFLITE") else "NCHW"})
        return outputs[0] if count == 1 else outputs

    def constant(self, array):
        return self.add("Const", (), "Blob", **blob(array))

    def input(self, name, array=None, layout="NCHW", dims=None):
        """The array is an example."""
        self.feeds[name] = array = np.zeros((), "f4") if array is None else array
        declared = {"dims": array.shape if dims is None else dims, "dtype": _DTYPES[array.dtype.name], "layout": layout}
        return self.add("Input", (), "Input", names=[name], **declared)

    def convert(self, x, destination):
        return self.add("ConvertTensor", [x], "TensorConvertInfo", destination=destination)

    def binary(self, function, a, b, **more):
        return self.add("BinaryOp", [a, b], "BinaryOp", function=function, **more)

    def conv(self, x, shape, operator="Convolution", common=(), **parameters):
        """`shape` is that of the weights of a plain convolution."""
        window = {"output_count": shape[0], "kernel_y": shape[2], "kernel_x": shape[3], **dict(common)}
        return self.add(operator, [x], "Convolution2D", common=window, **parameters)

    def describe(self, x, scale, zero=0, lowest=-127):
        self.descriptions.append(
            {"index": x, "quantization": {"scale": scale, "zero": zero, "min": lowest, "type": "INT8"}}
        )
        return x

    def _table(self):
        return {"nodes": self.nodes, "tensors": self.names, "descriptions": self.descriptions}

    def include(self, name, inner, *outputs):
        inputs = [node["outputs"][0] for node in inner.nodes if node["type"] == "Input"]
        self.subgraphs.append(inner._table() | {"name": name, "inputs": inputs, "outputs": outputs})
        return name

    def file(self, *outputs, **more):
        named = {"output_names": [self.names[x] for x in outputs], "source": self.source, "subgraphs": self.subgraphs}
        return pack(self._table() | named | more)


def _bits(numbers, width):
    return np.packbits(np.unpackbits(np.asarray(numbers, "u1").reshape(-1, 1), 1)[:, 8 - width :]).tobytes()


def _with_table(codes):
    table, places = np.unique(codes.astype("i1"), return_inverse=True)
    return bytes([len(table) % 256]) + table.tobytes() + _bits(places, max((len(table) - 1).bit_length(), 1))


def compressed(codes, alpha, *, sparse=False, **more):
    """Weights in the format IDST. A sparse tensor has no more than 255 zeros in a row."""
    stream = bytes([2]) + np.array([len(codes), codes[0].size], "u2").tobytes()
    if sparse:
        positions = np.flatnonzero(codes)
        stream += np.uint32(len(positions)).tobytes() + bytes([8]) + _bits(np.diff(positions, prepend=0), 8)
    stream += _with_table(codes.ravel()[positions] if sparse else codes)
    return {"type": 1 + sparse, "buffer": np.frombuffer(stream, "u1"), "alpha": alpha, "factor": 1.0, **more}

"""Seeded damage to model files of every format: to their bytes, and to their structure under valid framing."""

import copy
import dataclasses
import functools
import io
import json
import struct
import zipfile
import zlib

import numpy as np
import onnx
from circle_schema import circle
from onnx import helper, numpy_helper

from support import mnn_models, tensorflow_graphs
from support.tflite_models import pack
from tensorkiln.formats.mnn import is_mnn
from tensorkiln.formats.tensorflow import flow, messages, table

_SMALL_INTEGERS = (-3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 9, 17)
_LARGE_INTEGERS = (127, 255, 1000, 65536, 2**24, 2**31 - 1, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63))
_FLOATS = (0.0, -0.0, -1.0, 0.5, 3.0, 1e-30, 1e-45, 1e4, 1e9, 3e38, -3e38, np.inf, -np.inf, np.nan)
_TEXTS = ("", "{}", "{0.x}", '%s"\n', "../x", "\0", "窯")
_STRANGERS = (None, True, -1, 2**70, 0.5, "x", [], [0], [[]], {}, {"array": 0}, {"map": {}})
_DTYPES = "bool int8 uint8 int16 int32 int64 uint64 float16 float32 float64 complex64"
_SMALL_BYTES = 256
_KILN_FIELDS = struct.Struct("<8sIIQQ")
_KILN_HEADER_BYTES = _KILN_FIELDS.size + 4


def format_of(data):
    marks = {b"TFL3": "tflite", b"CIR0": "circle"}
    if data[:4] == b"GGUF":
        return "gguf"
    if data[:1] == b"\x0a":
        return "tensorflow"
    if data[:2] == b"PK" and b"archive_format" in data[-4096:]:
        return "pt2"
    if data[4:8] not in marks and is_mnn(memoryview(data)):
        return "mnn"
    return "kiln" if data[1:5] == b"KILN" else "nnpackage" if data[:2] == b"PK" else marks.get(data[4:8], "onnx")


def damaged(data, random, structure=0.75):
    """`random` is a `random.Random`, and `structure` the share of damage that leaves the framing valid."""
    kind = format_of(data)
    if random.random() >= structure:
        changed = _with_changed_bytes(data, random)
        return _resealed(changed) if kind == "kiln" and len(changed) == len(data) and random.random() < 0.8 else changed
    restructure = {
        "tensorflow": _tensorflow,
        "mnn": _mnn,
        "onnx": _onnx,
        "kiln": _kiln,
        "nnpackage": _package,
        "pt2": _exported,
        "gguf": _gguf,
    }.get(kind, _flatbuffer)
    while True:
        try:
            return restructure(data, random)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error):
            continue  # the format cannot hold that change


def zipped(members):
    with io.BytesIO() as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
        return file.getvalue()


# Bytes


@functools.lru_cache(64)
def _structural_places(data):
    """The offsets that are not within large weights."""
    is_structure, weights = np.ones(len(data), bool), []
    match format_of(data):
        case "onnx":
            weights = [tensor.raw_data for tensor in onnx.ModelProto.FromString(data).graph.initializer]
        case "tflite" | "circle":
            weights = [bytes(item.data) for item in _unpacked(data).buffers if item.data is not None]
        case "gguf":
            weights = [tensor.data for tensor in _gguf_parts(data)[1].values()]
        case "kiln":
            places = [array["data"] for array in _kiln_index(data)[1]["program"]["arrays"] if "data" in array]
            weights = [data[start : start + length] for start, length in places]
    for weight in weights:
        if len(weight) > _SMALL_BYTES:
            is_structure[(start := data.find(weight)) : start + len(weight)] = False
    return np.flatnonzero(is_structure)


def _with_changed_bytes(data, random):
    if random.random() < 0.15:
        return data[: random.randrange(len(data))]
    changed, places = bytearray(data), _structural_places(data) if random.random() < 0.95 else range(len(data))
    for _ in range(random.choice((1, 1, 2, 4, 8, 16, 32))):
        at = int(places[random.randrange(len(places))])
        choices = changed[at] ^ 1 << random.randrange(8), random.randrange(256), random.choice((0, 1, 127, 128, 255))
        changed[at] = random.choice([choice for choice in choices if choice != changed[at]])
    return bytes(changed)


# Plain values


def _integer(random, near):
    return random.choice(
        random.choice((_SMALL_INTEGERS, _SMALL_INTEGERS, _LARGE_INTEGERS, (near - 1, near + 1, -near)))
    )


def _scalar(content, random, peers=()):
    """`peers` are what the same field holds elsewhere in the file."""
    if isinstance(content, bool):
        return not content
    if peers and random.random() < (0.85 if isinstance(content, str | bytes) else 0.2):
        return random.choice(peers)
    if isinstance(content, str | bytes):
        text = random.choice(_TEXTS)
        return text if isinstance(content, str) else text.encode()
    return random.choice(_FLOATS) if isinstance(content, float) else _integer(random, content)


def _change_list(items, random, fresh):
    """Drops, repeats or swaps items. Protobuf's lists of messages allow no more than this."""
    choice = random.randrange(4) if len(items) else 0
    at = random.randrange(len(items) or 1)
    if choice == 0:
        items.insert(at, copy.deepcopy(random.choice(items)) if len(items) else fresh)
    elif choice == 1:
        del items[at:]
    else:
        item = copy.deepcopy(items[at])
        del items[at]
        if choice == 2:
            items.insert(random.randrange(len(items) + 1), item)


def changed_array(array, random):
    """With other elements, another shape or another type."""
    choice, shape = random.randrange(5), list(array.shape)
    with np.errstate(all="ignore"):
        if choice < 2 and array.size and array.dtype.kind in "iuf":
            array, at = array.copy(), random.randrange(array.size)
            number = _scalar(array.flat[at].item(), random)
            array.flat[at] = np.array(number % 2**64 if array.dtype.kind in "iu" else number).astype(array.dtype)
            return array
        if choice == 2 and not array.dtype.hasobject:
            return array.astype(random.choice(_DTYPES.split()))
    if choice == 3 and shape:
        shape[random.randrange(len(shape))] = random.choice((0, 1, 2, 3, 5))
    else:
        _change_list(shape, random, random.choice((0, 1, 2)))
    return np.resize(array, shape) if array.size or not array.dtype.hasobject else np.full(shape, "", object)


def _change_tree(tree, random, strangers=()):
    """For lists, dicts and plain objects. Each kind of field is as likely as another, however often it occurs."""
    fields = {}

    def visit(holder, name):
        for key, content in enumerate(holder) if isinstance(holder, list) else holder.items():
            field = name + "[]" if isinstance(holder, list) else key
            if isinstance(content, np.ndarray) and content.nbytes <= _SMALL_BYTES and key != "data":
                content = holder[key] = content.tolist()
            if isinstance(content, list | dict) or hasattr(content, "__dict__"):
                visit(content if isinstance(content, list | dict) else vars(content), field)
            if isinstance(content, list | int | float | str | bytes) or strangers:
                fields.setdefault(field, []).append((holder, key))

    visit(tree, "")
    places = fields[random.choice(list(fields))]
    holder, key = random.choice(places)
    content = holder[key]
    if strangers and (content is None or isinstance(content, dict) or random.random() < 0.2):
        holder[key] = copy.deepcopy(random.choice(strangers))
    elif isinstance(content, list):
        _change_list(content, random, 1)
    else:
        peers = [other[at] for other, at in places if type(other[at]) is type(content)]
        holder[key] = _scalar(content, random, peers)


def _repeats(random):
    return range(random.choice((1, 1, 1, 2, 3)))


# Formats


def _messages(message):
    yield message
    for field, content in message.ListFields():
        if field.message_type:
            for item in content if field.is_repeated else [content]:
                yield from _messages(item)


def _onnx(data, random):
    model = onnx.ModelProto.FromString(data)
    for _ in _repeats(random):
        messages = list(_messages(model))
        kinds = [onnx.TensorProto] * 3 + [onnx.TypeProto] * 2 + [onnx.NodeProto] * 2 + [None] * 5
        kind = random.choice(kinds)
        match random.choice([message for message in messages if type(message) is kind] or [None]):
            case onnx.TensorProto() as tensor:
                array = changed_array(numpy_helper.to_array(tensor), random)
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
            case onnx.TypeProto() as declared:
                _change_type(declared.tensor_type, random)
            case onnx.NodeProto() as node:
                _set_attribute(node, random)
            case _:
                _change_field(messages, random)
    return model.SerializeToString()


def _change_type(declared, random):
    sizes = [dim.dim_value or 2 for dim in declared.shape.dim]
    array = changed_array(np.zeros([min(size, 300) for size in sizes[:4]], bool), random)
    if array.dtype != bool:
        declared.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    else:
        shape = [None if random.random() < 0.2 else size for size in array.shape]
        declared.shape.CopyFrom(helper.make_tensor_type_proto(1, shape).tensor_type.shape)


def _set_attribute(node, random):
    """Any that the operator's schema has."""
    known = (
        onnx.defs.get_schema(node.op_type, node.domain).attributes if onnx.defs.has(node.op_type, node.domain) else {}
    )
    name, described = random.choice(sorted(known.items()))
    kind = described.type.name
    example = {"INT": 1, "FLOAT": 1.0, "STRING": ""}[kind.removesuffix("S")]
    content = [_scalar(example, random) for _ in range(random.choice((1, 2, 2, 3, 4)))]
    others = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, content if kind.endswith("S") else content[0])])


def _change_field(messages, random):
    fields = {}
    for message in messages:
        for field, content in message.ListFields():
            fields.setdefault(field.name, []).append((message, field, content))
    places = fields[random.choice(list(fields))]
    message, field, content = random.choice(places)
    if field.message_type and not field.is_repeated:
        return message.ClearField(field.name)
    if field.message_type or (field.is_repeated and random.random() < 0.4):
        return _change_list(content, random, None)
    peers = [item for _, other, held in places for item in (held if other.is_repeated else [held])]
    if field.name == "op_type":
        peers = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
    if field.is_repeated:
        at = random.randrange(len(content))
        content[at] = _scalar(content[at], random, peers)
    else:
        setattr(message, field.name, _scalar(content, random, peers))


def _tensorflow(data, random):
    main, functions = messages.read_graph(messages.Message(memoryview(data)))
    bodies = {"": main, **{name: each.nodes for name, each in functions.items()}}
    for _ in _repeats(random):
        body, at = random.choice([(body, at) for body in bodies.values() for at in range(len(body))])
        body[at] = _changed_node(body[at], body, random)

    def encoded(body):
        write = tensorflow_graphs.node
        return [write(x.name, x.operator, *x.inputs, *(f"^{name}" for name in x.controls), **x.encoded) for x in body]

    library = [
        tensorflow_graphs.function(key, f.parameters, f.results, *encoded(f.nodes)) for key, f in functions.items()
    ]
    return tensorflow_graphs.graph(*encoded(main), functions=library)


def _changed_node(node, body, random):
    choice, importer = random.random(), table.importers().get(node.operator)
    if choice < 0.2:
        steering = (*flow.SWITCHES, *flow.ENTERS, *flow.EXITS, *flow.MERGES, *flow.NEXT_ITERATIONS, "While", "Case")
        return dataclasses.replace(
            node, operator=random.choice(random.choice((steering, *[sorted(table.importers())] * 3)))
        )
    if choice < 0.45:
        inputs, peers = list(node.inputs), [name for other in body for name in other.inputs]
        if inputs and random.random() < 0.7:
            inputs[random.randrange(len(inputs))] = random.choice(peers)
        else:
            _change_list(inputs, random, random.choice(peers))
        return dataclasses.replace(node, inputs=inputs)
    name = random.choice([*node.encoded, *(importer.signature.parameters if importer else ())])
    content = node.attribute(name) if name in node.encoded else random.choice((1, 1.0, True, "", (1, 1, 1, 1)))
    if isinstance(content, np.ndarray):
        content = changed_array(content, random)
    elif name == "dtype":
        content = random.choice(_DTYPES.split())
    else:
        _change_tree(holder := [list(content) if isinstance(content, tuple) else content], random)
        [content] = holder
    return dataclasses.replace(node, encoded={**node.encoded, name: tensorflow_graphs.attribute(content)})


def _unpacked(data):
    return circle.Model.ModelT.InitFromObj(circle.Model.Model.GetRootAs(data))


_TFLITE_DTYPES = {0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16", 9: "int8"}


def _flatbuffer(data, random):
    model = _unpacked(data)
    for _ in _repeats(random):
        subgraph, choice = random.choice(model.subgraphs), random.random()
        if choice < 0.4:
            _change_tensor(model, random.choice(subgraph.tensors), random)
        elif choice < 0.7:
            _change_tree([random.choice(subgraph.operators)], random)
        elif choice < 0.75:
            code = random.choice(model.operatorCodes)
            code.deprecatedBuiltinCode, code.builtinCode = 127, random.randrange(-8, 210)
        else:
            _change_tree([model], random)
    return pack(model, is_circle=format_of(data) == "circle")


def _change_tensor(model, tensor, random):
    buffer, dtype = model.buffers[tensor.buffer], _TFLITE_DTYPES[tensor.type]
    shape, is_constant = () if tensor.shape is None else tuple(tensor.shape), buffer.data is not None
    array = changed_array(buffer.data.view(dtype).reshape(shape) if is_constant else np.zeros(shape, dtype), random)
    tensor.type = list(_TFLITE_DTYPES)[list(_TFLITE_DTYPES.values()).index(array.dtype.name)]
    tensor.shape, tensor.shapeSignature = (
        list(array.shape),
        [random.choice((size,) * 5 + (-1,)) for size in array.shape],
    )
    if is_constant:
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)


def _mnn(data, random):
    net = mnn_models.unpack(data)
    for _ in _repeats(random):
        graph = random.choice([net, *net["subgraphs"]])
        _change_tree([random.choice(graph["nodes"]) if random.random() < 0.7 else net], random)
    with np.errstate(all="ignore"):
        return mnn_models.pack(net)


def _gguf_parts(data):
    from support.gguf_files import parts_of  # needs the extra `llm`

    return parts_of(data)


def _gguf(data, random):
    from support.gguf_files import OPTIONAL_KEYS, gguf_bytes

    (keys, tensors), offsets = _gguf_parts(data), {}
    for _ in _repeats(random):
        choice, name = random.random(), random.choice(list(tensors))
        if choice < 0.45:
            _change_tree(keys, random, random.choice(((), _STRANGERS)))
        elif choice < 0.7:
            key = random.choice(OPTIONAL_KEYS).format(keys["general.architecture"])
            keys[key] = _scalar(
                random.choice((1, 1, 1.0, 1.0, True, "")), random, ("yarn", "linear", "longrope")[: 3 * ("type" in key)]
            )
        elif choice < 0.8:
            _change_tree(shape := [list(tensors[name].shape)], random)
            tensors[name] = tensors[name]._replace(shape=shape[0])
        elif choice < 0.9:
            tensors[name] = tensors[name]._replace(type=random.randrange(44))
        elif choice < 0.95:
            offsets[name] = _integer(random, 33)
        else:
            tensors[random.choice(list(tensors)) + random.choice(("", "s"))] = tensors.pop(name)
    return gguf_bytes(keys, tensors, offsets)


def _kiln_index(data):
    start = _KILN_FIELDS.unpack_from(data)[3]
    return start, json.loads(data[start:])


def _resealed(data):
    magic, version, _, start, _ = _KILN_FIELDS.unpack_from(data)
    fields = _KILN_FIELDS.pack(magic, version, zlib.crc32(body := data[_KILN_HEADER_BYTES:]), start, len(data))
    return fields + zlib.crc32(fields).to_bytes(4, "little") + body


def _kiln(data, random):
    start, index = _kiln_index(data)
    for _ in _repeats(random):
        program = index["program"]
        _change_tree(
            [program] if random.random() < 0.4 else [random.choice(program["graph"]["nodes"])], random, _STRANGERS
        )
    return _resealed(data[:start] + json.dumps(index).encode())


def _package(data, random):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = random.choice(list(members))
    if name.endswith("MANIFEST"):
        _change_tree(manifest := [json.loads(members[name])], random, (*_STRANGERS, "0:0:0", "1:0:0", "0:0:1"))
        members[name] = json.dumps(manifest[0])
    else:
        members[name] = damaged(members[name], random)
    return zipped(members)


def _exported(data, random):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = random.choice([x for x in members if x.endswith("model.json" if random.random() < 0.85 else "config.json")])
    document = json.loads(members[name])
    for _ in _repeats(random):
        is_node = "graph_module" in document and random.random() < 0.6
        tree = random.choice(document["graph_module"]["graph"]["nodes"]) if is_node else document
        _change_tree([tree], random, _STRANGERS)
    return zipped(members | {name: json.dumps(document)})

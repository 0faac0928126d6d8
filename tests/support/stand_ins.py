"""Untrained models with the interfaces of those that clients would download."""

import json
import zipfile

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from support.tflite_models import Operator, Subgraph, Tensor, model_object, pack, result, schema


class _Network:
    def __init__(self):
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def add(self, operator, *inputs, **attributes):
        self.nodes.append(make_node(operator, inputs, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def weight(self, *shape):
        return self.constant(self.random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32))

    def convolve(self, x, depth, channels, stride=1):
        return self.add("Conv", x, self.weight(channels, depth, 3, 3), strides=[stride] * 2, pads=[1] * 4)

    def halve(self, x, depth, channels):
        return self.add("Relu", self.convolve(x, depth, channels, 2))

    def save(self, path, shape, outputs):
        described = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)
            for name, sizes in ({"input.1": shape} | outputs).items()
        ]
        graph = helper.make_graph(self.nodes, "stand-in", described[:1], described[1:], self.weights)
        path.write_bytes(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7).SerializeToString()
        )


def write_scrfd(path):
    """Scores, boxes and key points of two anchors, at three strides. Like the real one, it declares them for 640."""
    net = _Network()
    x = net.halve(net.halve("input.1", 3, 8), 8, 8)
    levels = {stride: (x := net.halve(x, 8, 8)) for stride in (8, 16, 32)}
    outputs = {}
    for width, last in ((1, "Sigmoid"), (4, "Softplus"), (10, "Identity")):
        for stride, level in levels.items():
            head = net.add("Transpose", net.convolve(level, 8, 2 * width), perm=[2, 3, 0, 1])
            rows = net.add("Reshape", head, net.constant(np.int64([-1, width])))
            outputs[net.add(last, rows)] = [2 * (640 // stride) ** 2, width]
    net.save(path, [1, 3, "?", "?"], outputs)


def write_arcface(path):
    net = _Network()
    x = net.halve(net.halve(net.halve(net.halve("input.1", 3, 8), 8, 8), 8, 8), 8, 8)
    embedding = net.add("Gemm", net.add("Flatten", x), net.weight(512, 8 * 7 * 7), transB=1)
    net.save(path, ["None", 3, 112, 112], {embedding: [1, 512]})


def write_u2net(path):
    net, shape = _Network(), [1, 1, 320, 320]
    coarse = net.convolve(net.halve(net.halve("input.1", 3, 8), 8, 8), 8, 1)
    nothing = net.constant(np.float32([]))
    fine = net.add("Resize", coarse, nothing, nothing, net.constant(np.int64(shape)), mode="linear")
    net.save(path, [1, 3, 320, 320], {net.add("Sigmoid", fine): shape})


def write_yolo_tflite(path):
    """25 boxes of three classes, with Ultralytics' metadata in a zip archive at the file's end."""
    weights = np.random.default_rng(0).normal(0, 0.03, (7, 32, 32, 3)).astype(np.float32)
    x, y = Tensor(np.zeros((1, 160, 160, 3), np.float32)), result(shape=(1, 7, 25))
    grid, rows, columns = result(), result(), result()
    options = schema("Conv2DOptions", stride_h=32, stride_w=32)
    operators = [
        Operator("CONV_2D", [x, Tensor(weights), Tensor(np.zeros(7, np.float32))], [grid], options),
        Operator("RESHAPE", [grid, Tensor(np.int32([1, 25, 7]))], [rows]),
        Operator("TRANSPOSE", [rows, Tensor(np.int32([0, 2, 1]))], [columns]),
        Operator("LOGISTIC", [columns], [y]),
    ]
    path.write_bytes(pack(model_object(Subgraph(operators, [x], [y]))))
    facts = {"task": "detect", "stride": 32, "batch": 1, "imgsz": [160, 160], "names": dict(enumerate("abc"))}
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("metadata.json", json.dumps(facts))

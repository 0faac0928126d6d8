"""Small models of every source format, as (model, feeds), for the tests of .kiln files."""

import ml_dtypes
import numpy as np
from onnx import AttributeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.helper import make_node

from support import onnx_models, tflite_models
from support.tflite_models import Operator, Subgraph, Tensor, floats, integers, result, schema, variable

X = floats(2, 3)
WEIGHTS = floats(3, 3)


def _graph(nodes, inputs, outputs):
    infos = ([ValueInfoProto(name=name) for name in names] for names in (inputs, outputs))
    return helper.make_graph(nodes, "inner", *infos)


def dense():
    nodes = [make_node("MatMul", ["x", "weights"], ["product"]), make_node("Relu", ["product"], ["y"])]
    return onnx_models.make_model(nodes, {"x": X}, ["y"], {"weights": WEIGHTS}, open_axes={"x": [0]}), {"x": X}


def onnx_control():
    """An If in a Loop, both of which capture values and constants, and every kind of attribute."""
    branch = make_node(
        "If",
        ["flag"],
        ["next"],
        then_branch=_graph([make_node("Gemm", ["carried", "weights"], ["a"], alpha=0.5, transB=1)], [], ["a"]),
        else_branch=_graph([make_node("Sub", ["carried", "shifted"], ["b"])], [], ["b"]),
    )
    body = _graph([branch], ["step", "going", "carried"], ["going", "next"])
    float_type = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    nodes = [
        make_node("Constant", [], ["shift"], value=numpy_helper.from_array(floats(3))),
        make_node("Add", ["x", "shift"], ["shifted"]),
        make_node("Loop", ["count", "", "x"], ["looped"], body=body),
        make_node("Constant", [], ["limits"], value_floats=[np.inf, 0.25, -np.inf]),
        make_node("Min", ["looped", "limits"], ["least"]),
        make_node("Einsum", ["least"], ["y"], equation="ij->ji"),
        make_node("Optional", [], ["nothing"], type=float_type),
        make_node("OptionalHasElement", ["nothing"], ["has"]),
    ]
    feeds = {"x": X, "count": np.array(3), "flag": np.array(True)}
    return onnx_models.make_model(nodes, feeds, ["y", "has"], {"weights": WEIGHTS}, open_axes={"x": [0]}), feeds


def onnx_function():
    """The function's Softmax is of opset 11, where it flattens, and the model's own is of opset 21."""
    leaky = make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(AttributeProto(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT))
    body = [leaky, make_node("Softmax", ["b"], ["c"], axis=0)]
    function = helper.make_function("own", "Block", ["a"], ["c"], body, [helper.make_opsetid("", 11)], ["slope"])
    nodes = [make_node("Block", ["x"], ["y"], domain="own", slope=0.3), make_node("Softmax", ["x"], ["z"], axis=0)]
    return onnx_models.make_model(nodes, {"x": X}, ["y", "z"], functions=[function]), {"x": X}


def onnx_strings():
    return onnx_models.single_node("StringConcat", np.array(["a", "ü"], object), np.array(["\n", "窯"], object))


def onnx_classifier():
    attributes = {"coefficients": floats(6).tolist(), "intercepts": [0.5, -1.0], "classlabels_strings": ["no", "yes"]}
    nodes = [
        make_node("LinearClassifier", ["x"], ["label", "scores"], domain="ai.onnx.ml", **attributes),
        make_node("ZipMap", ["scores"], ["maps"], domain="ai.onnx.ml", classlabels_strings=["no", "yes"]),
    ]
    return onnx_models.make_model(nodes, {"x": X}, ["label", "maps"]), {"x": X}


def onnx_narrow_types():
    constants = {
        "nibbles": np.array([-8, 7, -1], ml_dtypes.int4),
        "bytes": np.array([0.5, -3, 20], ml_dtypes.float8_e4m3fn),
        "halves": floats(3).astype(ml_dtypes.bfloat16),
        "empty": np.zeros((0, 3), np.float32),
    }
    nodes = [
        make_node("DequantizeLinear", ["nibbles", "x"], ["a"]),
        make_node("DequantizeLinear", ["bytes", "x"], ["b"]),
        make_node("Cast", ["halves"], ["c"], to=TensorProto.FLOAT),
    ]
    feeds = {"x": np.array(0.25, np.float32)}
    return onnx_models.make_model(nodes, feeds, ["a", "b", "c", "empty"], constants), feeds


def onnx_fed_axes():
    """Its structure depends on its inputs."""
    return onnx_models.single_node("ReduceSum", X, np.array([1]), fed=2, keepdims=0)


def tflite_mixture():
    """A layer quantised by channel, a recurrent cell, and a WHILE that adds to an initialised variable."""

    def handle():
        made = result("RESOURCE")
        return made, Operator("VAR_HANDLE", [], [made], schema("VarHandleOptions", container="", shared_name="total"))

    x, count = Tensor(integers(np.int8, 2, 3), 0.02, 3), Tensor(np.int32(2))
    weights = Tensor(integers(np.int8, 3, 3, within=127), [0.01, 0.02, 0.005])
    layer, real, hidden, total = result(np.int8, 0.05, -9, (2, 3)), result(), result(), result(shape=(3,))
    operands = [x, weights, Tensor(np.int32([50, -70, 900]), [2e-4, 4e-4, 1e-4])]
    cell = [real, floats(3, 3, scale=0.3), floats(3, 3, seed=1), floats(3), variable((2, 3))]
    (outer, make_outer), (inner, make_inner), (first, make_first) = handle(), handle(), handle()
    main = [
        Operator("CALL_ONCE", [], [], schema("CallOnceOptions", init_subgraph_index=3)),
        Operator(
            "FULLY_CONNECTED", operands, [layer], schema("FullyConnectedOptions", fused_activation_function="RELU")
        ),
        Operator("DEQUANTIZE", [layer], [real]),
        Operator("RNN", cell, [hidden], schema("RNNOptions", fused_activation_function="TANH")),
        Operator(
            "WHILE", [count], [result(np.int32)], schema("WhileOptions", cond_subgraph_index=1, body_subgraph_index=2)
        ),
        make_outer,
        Operator("READ_VARIABLE", [outer], [total]),
    ]
    left, going, before, after = result(np.int32), result(bool), result(np.int32), result(np.int32)
    old, new = result(shape=(3,)), result(shape=(3,))
    body = [
        Operator("SUB", [before, 1], [after]),
        make_inner,
        Operator("READ_VARIABLE", [inner], [old]),
        Operator("ADD", [old, [0.5, 1.0, -2.0]], [new]),
        Operator("ASSIGN_VARIABLE", [inner, new], []),
    ]
    return tflite_models.make_model(
        Subgraph(main, [x, count], [layer, hidden, total]),
        Subgraph([Operator("GREATER", [left, 0], [going])], [left], [going]),
        Subgraph(body, [before], [after]),
        Subgraph([make_first, Operator("ASSIGN_VARIABLE", [first, [1.0, 2.0, 3.0]], [])], [], []),
    )


def tflite_custom():
    options = np.int32([1, 2, 2]).tobytes()
    operands = floats(1, 2, 2, 3), floats(2, 2, 2, 3), floats(2)
    outputs = result(shape=(1, 4, 4, 2))
    return tflite_models.single_operator("Convolution2DTransposeBias", *operands, outputs=outputs, options=options)


def circle_norm():
    options = schema("RmsNormOptions", epsilon=0.01)
    return tflite_models.single_operator("RMS_NORM", floats(2, 3, 8), floats(8), options=options, is_circle=True)

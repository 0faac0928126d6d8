"""StableHLO's operators. LiteRT runs few of them, so NumPy answers for the others."""

import numpy as np
import pytest
from support.onnx_models import assert_saved_gives, single_node
from support.peers import run_litert, run_onnxruntime
from support.tflite_models import Operator, Subgraph, as_tensor, floats, integers, make_model, result, schema

import tensorkiln

X, Y = floats(4, 5, 6), floats(4, 5, 6, seed=1)


def model(name, inputs, expected, *subgraphs, fed=1, **options):
    """`expected` tells the results' types and shapes."""
    inputs, outputs = list(map(as_tensor, inputs)), [result(x.dtype, shape=x.shape) for x in expected]
    table = schema(f"{name.title().replace('_', '')}Options", **options) if options else None
    return make_model(Subgraph([Operator(name, inputs, outputs, table)], inputs[:fed], outputs), *subgraphs)


def body(name, dtype=np.float32):
    a, b, c = (result(dtype) for _ in range(3))
    return Subgraph([Operator(f"STABLEHLO_{name}", [a, b], [c])], [a, b], [c]) if name else Subgraph([], [a, b], [b])


def check(name, inputs, expected, *subgraphs, **options):
    assert_saved_gives(*model(f"STABLEHLO_{name}", inputs, expected, *subgraphs, **options), expected)


def check_with_litert(*arguments, compiled=False, **options):
    made = model(*arguments, **options)
    assert_saved_gives(*made, run_litert(*made), compiled=compiled)


@pytest.mark.parametrize(
    ("starts", "vector", "axes", "sizes", "collapsed", "offsets", "shape"),
    [
        ((3, 1), 1, [0], [1, 5, 6], [0], [1, 2], (3, 5, 6)),
        ((3, 2, 2), 2, [2, 0], [2, 3, 1], [2], [0, 2], (2, 3, 3, 2)),
        ((2, 3), 0, [1, 2], [4, 2, 3], [], [1, 2, 3], (3, 4, 2, 3)),
    ],
)
def test_gather(starts, vector, axes, sizes, collapsed, offsets, shape):
    options = {"offset_dims": offsets, "collapsed_slice_dims": collapsed, "start_index_map": axes, "slice_sizes": sizes}
    indices = np.abs(integers(np.int64, *starts, within=6))
    check_with_litert("STABLEHLO_GATHER", [X, indices], [floats(*shape)], fed=2, index_vector_dim=vector, **options)


@pytest.mark.parametrize(
    ("combine", "starts", "axes", "window", "inserted", "shape"),
    [
        ("ADD", (7, 1), [0], [1, 2], [0], (7, 5, 6)),
        ("", (3, 3), [0, 1, 2], [], [0, 1, 2], (3,)),
        ("MAXIMUM", (5, 2), [2, 0], [0, 2], [0], (3, 5, 2)),
        ("MULTIPLY", (5, 1), [1], [1, 2], [1], (5, 4, 6)),
    ],
)
def test_scatter(combine, starts, axes, window, inserted, shape):
    options = {"update_window_dims": window, "inserted_window_dims": inserted, "scatter_dims_to_operand_dims": axes}
    options |= {"index_vector_dim": 1, "update_computation_subgraph_index": 1, "compiled": combine == "ADD"}
    inputs = X, np.abs(integers(np.int32, *starts, within=5)), floats(*shape)
    check_with_litert("STABLEHLO_SCATTER", inputs, [X], body(combine), fed=3, **options)


def test_indices_without_an_axis_for_their_vectors():
    indices = np.int32([[0, 4], [2, 2], [3, 1]])
    options = {"offset_dims": [0, 3], "collapsed_slice_dims": [1], "start_index_map": [1], "slice_sizes": [4, 1, 6]}
    check("GATHER", [X, indices], [X[:, indices]], index_vector_dim=2, **options)


def test_negative_starts_are_clamped_or_left_out():
    starts, options = np.int32([[-1], [2]]), {"index_vector_dim": 1}
    taken = {"offset_dims": [1, 2], "collapsed_slice_dims": [0], "start_index_map": [0], "slice_sizes": [1, 5, 6]}
    check("GATHER", [X, starts], [X[[0, 2]]], **options, **taken)
    options |= {"update_window_dims": [1, 2], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    options["update_computation_subgraph_index"] = 1
    check("SCATTER", [X, starts, Y[:2]], [np.stack([X[0], X[1], Y[1], X[3]])], body(""), **options)
    with pytest.raises(tensorkiln.UnsupportedError, match="an update that is not"):
        check("SCATTER", [X, starts, Y[:2]], [X], body("SUBTRACT"), **options)


@pytest.mark.parametrize(("combine", "dtype"), [("ADD", np.float32), ("MAXIMUM", np.float32), ("MINIMUM", np.int32)])
def test_windows(combine, dtype):
    inputs = (X * 9).astype(dtype), dtype(1)
    options = {"window_dimensions": [1, 2, 3], "window_strides": [1, 2, 1], "window_dilations": [1, 1, 2]}
    dilated = {"base_dilations": [1, 2, 1], "padding": [0, 0, 1, -1, 2, 0], "body_subgraph_index": 1}
    check_with_litert("STABLEHLO_REDUCE_WINDOW", inputs, inputs[:1], body(combine, dtype), **options, **dilated)
    code = {"ADD": 1, "MINIMUM": 3, "MAXIMUM": 4}[combine]
    check_with_litert("REDUCE_WINDOW", [*inputs, *map(np.int64, options.values())], inputs[:1], reduce_function=code)


@pytest.mark.parametrize(("algorithm", "length", "dtype"), [(0, 2, np.uint32), (1, 3, np.uint64), (2, 2, np.int32)])
def test_random_bits(algorithm, length, dtype):
    state = np.uint64([2**63 + 12345, 2**32 - 2, 7][:length])
    check_with_litert("STABLEHLO_RNG_BIT_GENERATOR", [state], [state, np.zeros((3, 5), dtype)], algorithm=algorithm)


@pytest.mark.parametrize(("index", "factor"), [(0, 2), (1, 3), (2, 4), (-1, 4), (9, 4)])
def test_case(index, factor):
    def times(number):
        x, y = result(shape=X.shape), result(shape=X.shape)
        return Subgraph([Operator("MUL", [x, number], [y])], [x], [y])

    branches = map(times, (2.0, 3.0, 4.0))
    check("CASE", [np.int32(index), X], [X * factor], *branches, fed=2, branch_subgraph_indices=[1, 2, 3])


@pytest.mark.parametrize(
    ("name", "inputs", "expected", "options"),
    [
        ("ABS", [X], abs(X), {}),
        ("CBRT", [X], np.cbrt(X), {}),
        ("COSINE", [X], np.cos(X), {}),
        ("EXPONENTIAL", [X], np.exp(X), {}),
        ("FLOOR", [X], np.floor(X), {}),
        ("LOG", [X * X], np.log(X * X), {}),
        ("LOGISTIC", [X], 1 / (1 + np.exp(-X)), {}),
        ("NEGATE", [X], -X, {}),
        ("RSQRT", [X * X], 1 / abs(X), {}),
        ("TANH", [X], np.tanh(X), {}),
        ("DIVIDE", [[-7, 7], [2, 2]], np.int32([-3, 3]), {}),
        ("REMAINDER", [[-7, 7], [2, -2]], np.int32([-1, 1]), {}),
        ("POWER", [abs(X), Y], abs(X) ** Y, {}),
        ("SUBTRACT", [X, Y], X - Y, {}),
        ("OR", [[5, 8], [3, 8]], np.int32([7, 8]), {}),
        ("SELECT", [X > 0, X, Y], np.where(X > 0, X, Y), {}),
        ("CLAMP", [-0.5, X, 1.0], X.clip(-0.5, 1), {}),
        ("COMPARE", [X, Y], X > Y, {"comparison_direction": 3}),
        ("RESHAPE", [X], X.reshape(20, 6), {}),
        ("TRANSPOSE", [X], X.transpose(2, 0, 1), {"permutation": [2, 0, 1]}),
        ("CONCATENATE", [X, Y], np.concatenate([X, Y], 1), {"dimension": 1}),
        ("BROADCAST_IN_DIM", [X[0]], np.stack([X[0].T] * 2, 1), {"broadcast_dimensions": [2, 0]}),
        ("IOTA", [], np.int32([[0, 1, 2]] * 2), {"iota_dimension": 1}),
        ("SLICE", [X], X[1:3, ::2, :4], {"start_indices": [1, 0, 0], "limit_indices": [3, 5, 4], "strides": [1, 2, 1]}),
        ("DYNAMIC_SLICE", [X, 1, -1, 9], X[1:3, :2, 4:], {"slice_sizes": [2, 2, 2]}),
        ("DYNAMIC_UPDATE_SLICE", [[1, 2, 3], [8, 9], 2], np.int32([1, 8, 9]), {}),
        (
            "DOT_GENERAL",
            [X, Y],
            np.einsum("kbi,kbj->bij", X, Y),
            {
                "lhs_batching_dimensions": [1],
                "rhs_batching_dimensions": [1],
                "lhs_contracting_dimensions": [0],
                "rhs_contracting_dimensions": [0],
            },
        ),
    ],
)
def test_like_numpy(name, inputs, expected, options):
    check(name, inputs, [expected], **options)


def test_convolution():
    kernel = floats(5, 3, 2)
    expected = run_onnxruntime(*single_node("ConvTranspose", X, kernel, strides=[2], pads=[0, 1]))
    options = {"padding": [1, 0], "lhs_dilation": [2], "window_reversal": [True], "kernel_output_feature_dimension": 1}
    options |= {f"{part}_spatial_dimensions": [2] for part in ("input", "kernel", "output")}
    check("CONVOLUTION", [X, kernel], expected, input_feature_dimension=1, output_feature_dimension=1, **options)


def test_reduce():
    check("REDUCE", [X, 2.0], [X.sum((0, 2)) + 2], body("ADD"), dimensions=[0, 2], body_subgraph_index=1)
    a, i, b, j, best, place = (result(dtype) for dtype in (np.float32, np.int32) * 3)
    wins = result(np.bool_)
    steps = [
        Operator("GREATER", [b, a], [wins]),
        Operator("SELECT_V2", [wins, b, a], [best]),
        Operator("SELECT_V2", [wins, j, i], [place]),
    ]
    inputs, expected = [X, np.indices(X.shape, np.int32)[1], -np.inf, 0], [X.max(1), np.int32(X.argmax(1))]
    check(
        "REDUCE", inputs, expected, Subgraph(steps, [a, i, b, j], [best, place]), dimensions=[1], body_subgraph_index=1
    )


def test_sort():
    parameters, before = [result() for _ in range(4)], result(np.bool_)
    compare = Operator(
        "STABLEHLO_COMPARE", parameters[2:], [before], schema("StablehloCompareOptions", comparison_direction=3)
    )
    expected = [np.take_along_axis(x, np.argsort(-Y, 1), 1) for x in (X, Y)]
    check("SORT", [X, Y], expected, Subgraph([compare], parameters, [before]), dimension=1, comparator_subgraph_index=1)

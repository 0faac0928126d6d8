"""Builds small ONNX models, and compares tensorkiln's answers with ONNX Runtime's or with given ones."""

import tempfile
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tensorkiln
from support.peers import run_onnxruntime

BACKENDS = ["reference", "cpu"]


def value_info(name, array, open_axes=()):
    """`open_axes` are declared as symbols; "all" opens every axis."""
    opened = range(array.ndim) if open_axes == "all" else open_axes
    shape = [f"{name}_{axis}" if axis in opened else size for axis, size in enumerate(array.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def make_model(nodes, feeds, outputs, constants=None, opset=21, open_axes=None, functions=()):
    """The model's bytes. `open_axes` maps an input's name to its open axes."""
    graph = helper.make_graph(
        nodes,
        "test",
        [value_info(name, array, (open_axes or {}).get(name, ())) for name, array in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()],
    )
    versions = dict.fromkeys((node.domain for node in nodes), 1) | {"": opset}
    if "ai.onnx.ml" in versions:
        versions["ai.onnx.ml"] = 3
    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions).SerializeToString()


def single_node(operator, *inputs, fed=1, outputs=1, opset=21, open_axes=(), domain="", **attributes):
    """(model, feeds) for one node. The first `fed` inputs are fed, the rest are constants, and None is left out."""
    names = ["" if array is None else f"input{position}" for position, array in enumerate(inputs)]
    arrays = [(name, np.asarray(array)) for name, array in zip(names, inputs, strict=True)]
    feeds, constants = ({name: array for name, array in part if name} for part in (arrays[:fed], arrays[fed:]))
    results = [f"output{position}" for position in range(outputs)]
    node = helper.make_node(operator, names, results, name="only", domain=domain, **attributes)
    return make_model([node], feeds, results, constants, opset, dict.fromkeys(feeds, open_axes)), feeds


def assert_same(got, want, tolerance=1e-5):
    """Shape and type match; integers exactly, and floats within `tolerance` of the largest finite magnitude."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if "float" in want.dtype.name:
        got, want = got.astype(np.float64), want.astype(np.float64)
        scale = np.abs(want[np.isfinite(want)]).max(initial=1e-30)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(got, want)


def goes_through_the_cache(model):
    """True for half of all models, whose code is then written to an entry and run from there."""
    return not isinstance(model, bytes) or zlib.crc32(model) % 2 == 0


def assert_gives(model, feeds, expected, tolerance=1e-5):
    for backend in BACKENDS:
        results = tensorkiln.load(model, backend=backend, cache=goes_through_the_cache(model)).run(feeds)
        for got, want in zip(results.values(), expected, strict=True):
            assert_same(got, want, tolerance)


def assert_like_onnxruntime(model, feeds, tolerance=1e-5):
    assert_gives(model, feeds, run_onnxruntime(model, feeds), tolerance)


def assert_saved_gives(model, feeds, expected, tolerance=1e-5, *, compiled=False):
    """Through a .kiln file, and on the reference backend unless it is `compiled`."""
    backend = "cpu" if compiled else "reference"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tensorkiln.load(model, backend="reference").save(path := Path(folder, "model.kiln"))
        loaded = tensorkiln.load(path, backend=backend, cache=False)
        for got, want in zip(loaded.run(feeds).values(), expected, strict=True):
            assert_same(got, want, tolerance)
    return loaded


def assert_saved_like_onnxruntime(model, feeds, tolerance=1e-5, **options):
    return assert_saved_gives(model, feeds, run_onnxruntime(model, feeds), tolerance, **options)

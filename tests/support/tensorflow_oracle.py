"""Builds graphs with TensorFlow, and compares their answers with its own."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tensorkiln

v1 = tf.compat.v1


def assert_close(got, want, tolerance):
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind != "f":
        return np.testing.assert_array_equal(got, want)
    np.testing.assert_allclose(got, want, 0, tolerance * np.abs(want[np.isfinite(want)]).max(initial=0))


def check_graph(build, *runs, shapes=None, backend="reference", tolerance=2e-6):
    """`build` takes a placeholder for each array of a run, in a graph of TensorFlow 1."""
    with tf.Graph().as_default() as graph:
        declared = shapes or [np.shape(array) for array in runs[0]]
        inputs = [
            v1.placeholder(tf.as_dtype(np.asarray(x).dtype), shape) for x, shape in zip(runs[0], declared, strict=True)
        ]
        outputs = [tf.identity(x) for x in tf.nest.flatten(build(*inputs))]
    model = tensorkiln.load(
        graph.as_graph_def().SerializeToString(), outputs=[x.name for x in outputs], backend=backend
    )
    with v1.Session(graph=graph) as session:
        for arrays in runs:
            results = model.run({x.op.name: array for x, array in zip(inputs, arrays, strict=True)})
            for output, want in zip(outputs, session.run(outputs, dict(zip(inputs, arrays, strict=True))), strict=True):
                assert_close(results[output.name], want, tolerance)
    return model


def check_function(function, specs, *runs, lower=True, backend="cpu", tolerance=1e-5):
    """With `lower`, freezing turns While and If into TensorFlow 1's nodes."""
    concrete = tf.function(function).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=lower)
    model = tensorkiln.load(frozen.graph.as_graph_def().SerializeToString(), backend=backend)
    assert {port.name for port in model.outputs} == {x.op.name for x in frozen.outputs}
    assert not model.fallbacks
    for arrays in runs:
        results = model.run({x.op.name: array for x, array in zip(frozen.inputs, arrays, strict=True)})
        for output, want in zip(frozen.outputs, tf.nest.flatten(concrete(*map(tf.constant, arrays))), strict=True):
            assert_close(results[output.op.name], want.numpy(), tolerance)
    return model
